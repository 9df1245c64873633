//! What happens before memory goes, whichever call frees it: the hooks fire and its tickets end.

use std::ops::Range;

use crate::driver::pointer;
use crate::error::Result;
use crate::events::{self, Operation, Timer};
use crate::intercept::{self, contexts, hooks};
use crate::ipc::exports;
use crate::registry::{self, Buffer, Claim, Claimed, Kind, State};
use crate::trace;

/// For memory that is about to be released. Says whether it had been exported.
#[inline]
pub fn announce(buffer: Range<usize>) -> bool {
    let exported = fire_hooks(&buffer);
    exports::release(&buffer);
    exported
}

/// Whether any free could need announcing.
#[inline]
pub fn has_audience() -> bool {
    hooks::any() || exports::any()
}

/// Says whether the buffer is exported.
#[inline]
pub fn fire_hooks(buffer: &Range<usize>) -> bool {
    let exported = exports::is_exported(buffer);
    if hooks::any() {
        hooks::fire(buffer.clone(), exported);
    }
    exported
}

/// Wins the right to announce the free of the buffer that starts at `address`, if there is one of
/// a kind that this way of freeing `accepts`.
#[inline(always)]
pub fn claim(address: usize, accepts: fn(Kind) -> bool) -> Option<Claim> {
    let recorded = match intercept::is_active() {
        true => registry::claim_recorded(address, identity_if_needed(address)),
        false => Claimed::Unknown,
    };
    match recorded {
        Claimed::Won(claim) if accepts(claim.buffer.entry.kind) => Some(claim),
        Claimed::Won(claim) => {
            claim.settle(false);
            None
        }
        Claimed::Refused if !may_hide_another(address) => None,
        Claimed::Refused | Claimed::Unknown => claim_unrecorded(address, accepts),
    }
}

/// For a second free that races this one: see [`may_hide_another`].
#[inline(always)]
fn identity_if_needed(address: usize) -> u64 {
    match contexts::started_late() {
        true => pointer::buffer_id(address).ok().flatten().unwrap_or(0),
        false => 0,
    }
}

#[cold]
fn claim_unrecorded(address: usize, accepts: fn(Kind) -> bool) -> Option<Claim> {
    // A free that is never announced could deliver old data, so a passing fault gets a second try.
    let described = registry::describe(address).or_else(|_| registry::describe(address));
    let buffer = described.ok()??.buffer;
    let is_freeable = buffer.entry.range.start == address && accepts(buffer.entry.kind);
    is_freeable.then(|| registry::claim_described(buffer))?
}

/// An allocation that was under way as the interception began has no record, and may have been
/// given the address of a buffer whose free is not settled yet. Their identities tell them apart.
#[cold]
fn may_hide_another(address: usize) -> bool {
    contexts::started_late()
        && registry::find(address).is_none_or(|entry| {
            entry.state == State::Leaving && entry.kind.is_owned_device_memory()
        })
}

/// What `cuMemFree` and `cudaFree` can free.
#[inline]
pub fn is_freed_by_mem_free(kind: Kind) -> bool {
    matches!(
        kind,
        Kind::Plain | Kind::Managed | Kind::Pooled | Kind::Graph | Kind::Foreign
    )
}

/// Announces the program's free of a buffer, unless the memory is not its own.
#[inline]
pub fn announce_owned(buffer: &Buffer) -> bool {
    buffer.entry.kind.is_owned_device_memory() && announce(buffer.range())
}

#[inline]
pub fn trace_free(buffer: &Buffer) {
    if trace::is_on()
        && let Some(source) = events::source_of(buffer.entry.kind)
    {
        let (device, range) = (buffer.entry.location.device, &buffer.entry.range);
        Timer::UNTIMED.record(Operation::Free, source, device, range, range.len());
    }
}

/// Runs `call`, the real free of an announced buffer, which returns CUDA's code.
#[inline(always)]
pub fn complete(claim: Claim, call: impl FnOnce() -> i32) -> i32 {
    trace_free(&claim.buffer);
    if claim.buffer.entry.kind == Kind::Foreign {
        registry::imported::unmark(claim.buffer.range());
    }
    let code = call();
    claim.settle(code == 0);
    code
}

/// Runs `call` during a capture that should make it fail. The hooks are told only if it does not.
#[cold]
pub fn complete_against_capture(claim: Claim, call: impl FnOnce() -> i32) -> i32 {
    let code = call();
    if code == 0 {
        announce_owned(&claim.buffer);
        trace_free(&claim.buffer);
    }
    claim.settle(code == 0);
    code
}

/// For a `cudaFree` or `cuMemFree` that was called through gpumem. If the interception is active it
/// will see `call` and announce the free itself.
#[inline]
pub fn through_export(address: usize, call: impl FnOnce() -> i32) -> i32 {
    if address == 0 || intercept::looks_intact() || intercept::verify() {
        return call();
    }
    match claim(address, is_freed_by_mem_free) {
        Some(claim) => {
            announce_owned(&claim.buffer);
            complete(claim, call)
        }
        None => call(),
    }
}

/// Fires the hooks, late, for exported buffers in `range` that went without our seeing it.
pub fn notice_missed(range: &Range<usize>) -> Result<()> {
    for missed in exports::take_missed(range)? {
        hooks::fire(missed, true);
    }
    Ok(())
}
