//! The one free sequence. Every way of ending a buffer claims it and then calls [`run`].

use std::ops::Range;

use super::deferred::Ending;
use super::owner::{self, Freed, KeepOutcome};
use super::{budget, deferred, dma_bufs, free_hooks, sync_memops};
use crate::base::error::{Result, retry_once};
use crate::base::trace;
use crate::driver::pointer::{self, Location};
use crate::ipc::export::{self, PeerMappings, PeerUse};
use crate::patch::{self, Trust};
use crate::registry::events::{self, FreeDetail, Operation, Source, Timer};
use crate::registry::{self, Buffer, Claim, Claimed, Kind, Ownership, State};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum How {
    /// The program frees one buffer, and its owner may keep the memory.
    Free,
    /// A capture should make the driver refuse the free, so nobody is told unless it succeeds.
    LikelyRefused,
    /// The memory goes when a stream gets there.
    InStreamOrder,
    /// The memory goes whatever its owner would prefer, as it does in an unmap.
    Destroy,
    /// As `Destroy`, because the memory's context ends.
    WithContext,
    /// A cache gives back memory whose free hooks ran when the program freed it, and drops its
    /// own record. Traces showed the memory under this source.
    Evict(Option<Source>),
}

/// Runs the free hooks, ends the IPC handles, offers the memory to its owner and otherwise calls
/// `release`. If that fails, the buffers are live again. A warm caller lends its claim, since a
/// move would copy it.
#[inline(always)]
pub fn run<E>(
    mut claims: impl AsMut<[Claim]>,
    how: How,
    release: impl FnOnce() -> Result<(), E>,
) -> Result<(), E> {
    for claim in claims.as_mut() {
        if how == How::LikelyRefused {
            trace_end(claim, how);
        } else if notify(claim, how) == KeepOutcome::Kept {
            return Ok(());
        }
    }
    let outcome = events::time_frees(release);
    for claim in claims.as_mut() {
        if outcome.is_err() {
            claim.cancel();
            continue;
        }
        if how == How::LikelyRefused {
            let _ = notify(claim, how);
        }
        finish(claim, how);
    }
    outcome
}

/// Does all that must come before the memory goes.
#[inline(always)]
fn notify(claim: &mut Claim, how: How) -> KeepOutcome {
    let (kind, range) = (claim.buffer.entry.kind, claim.buffer.range());
    if kind == Kind::Foreign {
        registry::imported::unmark(range.clone());
    }
    let has_hooks = kind.is_owned_device_memory();
    if !has_hooks && kind != Kind::Pinned {
        return KeepOutcome::Declined;
    }
    let timer = Timer::start();
    if !matches!(how, How::Evict(_)) && has_hooks && free_hooks::any() {
        free_hooks::fire(range.clone(), export::is_exported(&range));
        // A hook may have handed the buffer to a peer.
        claim.refresh();
    }
    // A run is also claimed when it only grows, so its unmap ends the attribute.
    if kind != Kind::Vmm {
        sync_memops::end(&range);
    }
    if how == How::Free
        && let Some(Ownership { owner, slot }) = claim.buffer.ownership
        && let Some(owner) = owner::get(owner)
    {
        let freed = Freed { claim, slot, timer };
        let outcome = match export::revoke(range.start) == PeerUse::Unused && claim.is_reusable() {
            true => owner.keep(freed),
            false => owner.replace(freed),
        };
        if outcome == KeepOutcome::Kept {
            return KeepOutcome::Kept;
        }
    }
    dma_bufs::close(&range);
    let mut peers = export::release(&range);
    if kind == Kind::Malloc && claim.buffer.ownership.is_some() {
        peers = peers.max(deferred::earlier_mappings(range.start));
    }
    if how != How::LikelyRefused {
        trace_end(claim, how);
    }
    let outcome = match how {
        _ if peers == PeerMappings::None => KeepOutcome::Declined,
        How::Free => deferred::keep(&claim.buffer, peers, Ending::WaitingFree),
        How::InStreamOrder => deferred::keep(&claim.buffer, peers, Ending::OrderedFree),
        How::Evict(_) => deferred::keep(&claim.buffer, peers, Ending::Eviction),
        _ => KeepOutcome::Declined,
    };
    if outcome == KeepOutcome::Kept {
        events::end_frees_untimed();
    }
    outcome
}

#[inline(always)]
fn finish(claim: &Claim, how: How) {
    let Buffer {
        entry, ownership, ..
    } = &claim.buffer;
    // Without the interception a block is exported as the program's own VMM memory would be.
    if matches!(entry.kind, Kind::Vmm | Kind::Nccl) {
        export::release_unmapped(&entry.range);
    }
    if let Some(ownership) = ownership.filter(|_| !matches!(how, How::Evict(_)))
        && let Some(owner) = owner::get(ownership.owner)
    {
        owner.forget(ownership.slot);
    }
    // Such memory goes later and with no call, so only the driver can say whether it is still there.
    if how == How::InStreamOrder && matches!(entry.kind, Kind::Malloc | Kind::Managed) {
        claim.leave_to_driver();
    } else {
        claim.complete();
    }
}

/// A range that was claimed with no location is left to its claimant to trace.
#[inline(always)]
fn trace_end(claim: &Claim, how: How) {
    let entry = &claim.buffer.entry;
    let (operation, source) = match how {
        How::Evict(source) => (Operation::Release, source),
        _ => (Operation::Free, entry.kind.trace_source()),
    };
    if trace::wants_events()
        && entry.location != Location::UNREGISTERED
        && let Some(source) = source
    {
        let (device, range) = (entry.location.device, &entry.range);
        let is_on_host = entry.kind == Kind::Pinned;
        let could_keep =
            || claim.is_reusable() && budget::could_hold(device, is_on_host, range.len());
        let detail = match how {
            How::WithContext => FreeDetail::WithContext,
            How::Free if !could_keep() => FreeDetail::NotReusable,
            _ => FreeDetail::Ordinary,
        };
        events::begin_free(operation, source, device, range, detail);
    }
}

/// Drops the records of a buffer that went unseen. Its export stays for [`notice_missed`].
pub fn forget(claim: &Claim) {
    trace_end(claim, How::Destroy);
    events::end_frees_untimed();
    disown(claim);
}

/// Drops the owner's record and the registry's. The memory is left to whoever has it.
pub fn disown(claim: &Claim) {
    finish(claim, How::Destroy);
}

/// Whether anybody but the registry and an owner would hear of a free.
#[inline]
pub fn has_listeners() -> bool {
    free_hooks::any() || export::any() || dma_bufs::is_in_use() || trace::is_on()
}

/// As [`has_listeners`], for the buffer at `address` if it has no record.
#[inline]
pub fn is_heard_of(address: usize) -> bool {
    free_hooks::any()
        || trace::is_on()
        || export::is_exported(&(address..address.saturating_add(1)))
}

/// Wins the right to free the buffer that starts at `address`, if this way of freeing `accepts`
/// its kind.
#[inline(always)]
pub fn claim(address: usize, accepts: fn(Kind) -> bool) -> Option<Claim> {
    let recorded = match patch::trusts(Trust::MEMORY) {
        true => registry::claim_recorded(address, driver_id_if_needed(address)),
        false => Claimed::Unknown,
    };
    claim_from(recorded, address, accepts, describe)
}

#[inline(always)]
pub(super) fn claim_from(
    recorded: Claimed,
    address: usize,
    accepts: fn(Kind) -> bool,
    describe: impl FnOnce(usize) -> Option<Buffer>,
) -> Option<Claim> {
    match recorded {
        Claimed::Won(claim) if accepts(claim.buffer.entry.kind) => Some(claim),
        Claimed::Won(claim) => {
            claim.cancel();
            None
        }
        Claimed::Refused if !may_hide_another(address) => None,
        Claimed::Refused | Claimed::Unknown => describe(address)
            .filter(|buffer| buffer.entry.range.start == address && accepts(buffer.entry.kind))
            .and_then(registry::claim_described),
    }
}

#[cold]
fn describe(address: usize) -> Option<Buffer> {
    if address == 0 {
        return None;
    }
    // A free that nobody hears of could deliver old data, so a passing fault gets a second try.
    Some(retry_once(|| registry::describe(address)).ok()??.buffer)
}

/// A second free that races this one needs the id: see [`may_hide_another`].
#[inline(always)]
fn driver_id_if_needed(address: usize) -> u64 {
    match patch::has_missed_calls() {
        true => pointer::buffer_id(address).ok().flatten().unwrap_or(0),
        false => 0,
    }
}

/// An allocation that was under way as the interception began has no record, and may have been
/// given the address of a buffer whose free is not complete. The driver's ids tell them apart.
#[cold]
fn may_hide_another(address: usize) -> bool {
    patch::has_missed_calls()
        && registry::find(address).is_none_or(|entry| {
            entry.state == State::Freeing && entry.kind.is_owned_device_memory()
        })
}

/// Serves a `cudaFree` or `cuMemFree` that was called through gpumem's own symbols. If the
/// interception works, it sees `release` and runs the sequence itself.
#[inline]
pub fn unless_intercepted<E>(
    address: usize,
    release: impl FnOnce() -> Result<(), E>,
) -> Result<(), E> {
    if patch::trusts(Trust::MEMORY) {
        return release();
    }
    match claim(address, Kind::is_freed_by_mem_free) {
        Some(claim) => run([claim], How::Destroy, release),
        None => release(),
    }
}

/// Runs the free hooks, late, for exported buffers in `range` that went unseen.
pub fn notice_missed(range: &Range<usize>) -> Result<()> {
    for missed in export::take_missed(range)? {
        free_hooks::fire(missed, true);
    }
    Ok(())
}
