//! Puts off the driver's free of a `cudaMalloc` buffer while a peer maps it.
//!
//! The driver would give a small buffer's bytes to the next allocation, under the peer's mapping. The device
//! gets none of the memory back before the peer lets go, so waiting for that costs nothing. A peer whose GPU is never
//! idle never lets go, so the cache may take such a block again, where the driver would have reused its place.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};

use super::owner::{self, KeepOutcome, Memory, Registration, Store};
use super::upkeep::WORKER;
use super::{pressure, release};
use crate::base::sync::{Mutex, Rank, soon};
use crate::base::worker::Next;
use crate::driver::PAGE;
use crate::driver::{Context, Device, pointer};
use crate::ipc::export::{self, PeerMappings};
use crate::order::fence::{self, Epoch};
use crate::order::{captures, contexts};
use crate::registry::{self, Buffer, Kind, State};

/// A peer whose GPU is not busy closes an idle mapping well within this time.
const CLOSE_TIME: Duration = Duration::from_millis(100);

struct DeferredFree {
    buffer: Buffer,
    context: Context,
    /// The program's own work from before this moment may still use the buffer.
    freed_at: Option<Epoch>,
    /// The time until which an allocation waits for the peers' idle mappings to close.
    expected_by: Option<Instant>,
    /// Whether this was a cache's block, and nothing can touch it any more.
    is_reusable: bool,
}

static DEFERRED: Mutex<Vec<DeferredFree>> = Mutex::new(Rank::DeferredFrees, Vec::new());
static MAY_TAKE_BACK: AtomicBool = AtomicBool::new(true);
/// The bases of the blocks that were taken back, and have not been released since.
static TAKEN_BACK: Mutex<BTreeSet<usize>> = Mutex::new(Rank::Leaf, BTreeSet::new());
static OWNER: Registration = Registration::new(&DeferredFrees, None);

/// What has ended the buffer.
#[derive(PartialEq, Eq)]
pub enum Ending {
    /// The program's call must wait for the GPU, as `cudaFree` does.
    WaitingFree,
    /// The program's call is in stream order, and returns at once.
    OrderedFree,
    /// gpumem releases the memory by itself. A new buffer at its addresses would make the peer close
    /// the old mapping, and so wait for its GPU where stock does not.
    Eviction,
}

/// Takes over a buffer whose export has just ended under a peer's mapping, if the peer needs that.
#[cold]
pub fn keep(buffer: &Buffer, peers: PeerMappings, ending: Ending) -> KeepOutcome {
    // In a shared page even an idle mapping makes the peer's driver refuse the next buffer there.
    let shares_page = !buffer.range().len().is_multiple_of(PAGE);
    let is_needed = peers == PeerMappings::InUse || shares_page || ending == Ending::Eviction;
    let is_possible = buffer.entry.kind == Kind::Malloc && is_needed && WORKER.is_running();
    // After a late start, a record can name a green context, whose wait would not cover the others.
    let owner = || pointer::attributes(buffer.range().start).ok()??.context;
    let Some(context) = buffer.context.filter(|_| is_possible).and_then(|_| owner()) else {
        return KeepOutcome::Declined;
    };
    let prepare = |alive| contexts::own_stream(&alive, context);
    if !matches!(contexts::keep_alive().map(prepare), Some(Ok(_))) {
        return KeepOutcome::Declined;
    }
    let wait = || {
        let _entered = context.enter()?;
        Context::synchronize_current()
    };
    let freed_at = match (ending == Ending::WaitingFree).then(|| captures::while_none(wait)) {
        Some(Some(Ok(()))) => None,
        // A cache evicts a block only after its work has ended.
        _ if fence::is_possible() && ending == Ending::Eviction => None,
        Some(None) | None if fence::is_possible() => Some(fence::now()),
        _ => return KeepOutcome::Declined,
    };
    let (mut buffer, device) = (buffer.clone(), buffer.entry.location.device);
    let earlier = buffer.ownership.replace(OWNER.ownership(0));
    buffer.entry.state = State::Cached;
    // Without this record, a second free of the buffer would succeed.
    if registry::insert(&buffer).is_err() {
        return KeepOutcome::Declined;
    }
    if let Some(earlier) = earlier.filter(|_| ending != Ending::Eviction)
        && let Some(owner) = owner::get(earlier.owner)
    {
        owner.forget(earlier.slot);
    }
    let has_no_user = peers == PeerMappings::Idle && freed_at.is_none();
    DEFERRED.lock().push(DeferredFree {
        is_reusable: has_no_user && earlier.is_some() && !buffer.is_exposed,
        buffer,
        context,
        freed_at,
        expected_by: (peers == PeerMappings::Idle).then(|| Instant::now() + CLOSE_TIME),
    });
    WORKER.request();
    pressure::let_neighbours_ask(device);
    KeepOutcome::Kept
}

/// Ends [`take_back`]. Call this before UCX gets a handle: it knows a buffer by the driver's id alone, and would
/// go on using the mapping that it had before the block's release.
pub fn stop_taking_back() {
    MAY_TAKE_BACK.store(false, SeqCst);
}

/// Cancels the free of a block of `context` whose recorded size `fits`, and gives the block's base. The peer
/// can open the block's next handle without closing anything, since the driver counts opens of the same memory.
pub fn take_back(context: Context, fits: impl Fn(usize) -> bool) -> Option<usize> {
    if !MAY_TAKE_BACK.load(SeqCst) {
        return None;
    }
    let mut deferred = soon(|| DEFERRED.try_lock())?;
    let is_chosen = |free: &DeferredFree| {
        free.is_reusable && free.context == context && fits(free.buffer.range().len())
    };
    let position = deferred.iter().rposition(is_chosen)?;
    let base = deferred.swap_remove(position).buffer.range().start;
    TAKEN_BACK.lock().insert(base);
    Some(base)
}

/// Gives what peers may still map of a cache's block from before it was taken back. Call this at its release.
#[cold]
pub fn earlier_mappings(base: usize) -> PeerMappings {
    match TAKEN_BACK.lock().remove(&base) {
        true => PeerMappings::Idle,
        false => PeerMappings::None,
    }
}

fn free_unmapped() -> Next {
    if DEFERRED.lock().is_empty() {
        return Next::WhenRequested;
    }
    let Some(alive) = contexts::keep_alive() else {
        return Next::Poll;
    };
    let mut deferred = DEFERRED.lock();
    let still_mapped = export::still_mapped();
    deferred.retain(|free| {
        let base = free.buffer.range().start;
        let has_passed = |freed_at| fence::has_passed(&alive, free.context, freed_at) == Ok(true);
        // The fence moves first, since the later its event is recorded, the more unrelated work it covers.
        if !free.freed_at.is_none_or(has_passed) || still_mapped.contains(&base) {
            return true;
        }
        let claim = registry::claim_range(free.buffer.clone());
        let outcome = release::free_without_waiting(&alive, free.context, base);
        // The next run tries again, unless a reset that went unseen has taken the memory.
        let stays = outcome.is_err() && pointer::buffer_id(base) != Ok(None);
        match stays {
            true => claim.mark_cached(),
            false => claim.complete(),
        }
        stays
    });
    match deferred.is_empty() {
        true => Next::WhenRequested,
        false => Next::Poll,
    }
}

struct DeferredFrees;

/// Peers decide when this memory comes back, so the store promises none of its bytes.
impl Store for DeferredFrees {
    fn shrink(&self, _: Memory, _: usize) {}

    fn give_way(&self, _: Device) {
        let is_expected = |free: &DeferredFree| free.expected_by > Some(Instant::now());
        while free_unmapped() != Next::WhenRequested {
            if !DEFERRED.lock().iter().any(is_expected) {
                return WORKER.request();
            }
            std::thread::sleep(Duration::from_millis(1));
        }
    }

    fn maintain(&self) -> Next {
        free_unmapped()
    }

    fn context_ended(&self, context: Context) {
        DEFERRED.lock().retain(|free| free.context != context);
    }
}
