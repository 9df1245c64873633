//! Follows the streams' progress: ends the waiting of freed blocks, and notes the program's events.

use super::order::{Free, StreamId};
use super::state::{After, Stage, is_any_leaving, is_in_use, state};
use crate::alloc::cache::{Cache, Fate};
use crate::base::config::settings;
use crate::driver::stream::RelaxedCapture;
use crate::driver::{Context, Device, Pool, StreamRef, sys};
use crate::lifecycle::unfinished::Unfinished;
use crate::order::contexts::{self, KeepAlive};
use crate::order::{captures, fence, frees};

const HIGH_MARKS: [i32; 2] = [
    sys::CU_MEMPOOL_ATTR_USED_MEM_HIGH,
    sys::CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH,
];

/// As [`poll`], but only if some pending block is not simply to stay in the cache.
#[inline(always)]
pub(super) fn release_finished(cache: &Cache) {
    if is_any_leaving() {
        poll(cache);
    }
}

/// Makes each pending block whose work has ended spare, or gives it back. The call never waits for the GPU.
pub(super) fn poll(cache: &Cache) {
    let oldest: Vec<Free> = state().order.oldest().collect();
    // The driver answers nothing inside a stream's host function.
    if oldest.is_empty() || Context::current().is_err() {
        return;
    }
    let Some(_unblocked) = frees::exclude() else {
        return;
    };
    let (Some(alive), Ok(_relaxed)) = (contexts::keep_alive(), RelaxedCapture::enter()) else {
        return;
    };
    let mut unsettled = Vec::new();
    for first in oldest {
        let mut next = Some(first);
        while let Some(free) = next.filter(|&it| it.queue == first.queue && has_ended(&alive, it)) {
            unsettled.extend(end_waiting(cache, free));
            next = state().order.oldest_from(first.queue);
        }
    }
    drop(alive);
    unsettled.sort_unstable();
    unsettled.dedup();
    for device in unsettled {
        cache.settle(device, settings().cache_keep);
        note_peaks(device);
    }
}

/// Closes a period of the high marks, after blocks have gone back, so that gpumem's old peak is not added to
/// the driver's later one. Only the default pool is asked: another thread could destroy any other.
fn note_peaks(device: Device) -> Option<()> {
    let handle = Pool::default_of(device).ok()?;
    let [used, reserved] = HIGH_MARKS.map(|name| handle.attribute(name).ok());
    let (drivers, mut state) = ([used? as usize, reserved? as usize], state());
    let pool = state.pool(handle)?;
    pool.joint_most = [0, 1].map(|it| pool.joint_most[it].max(pool.most[it] + drivers[it]));
    pool.most = pool.levels();
    Some(())
}

fn has_ended(alive: &KeepAlive, free: Free) -> bool {
    let after = state().blocks.get(free.key).map(|block| block.after);
    match after {
        Some(After::Nothing) | None => true,
        Some(After::Event(_, event)) => event.is_complete() == Ok(true),
        Some(After::Fence(_, epoch)) => {
            fence::advance(alive, |_| true, epoch).is_ok_and(|it| epoch < it)
        }
    }
}

/// Ends one block's wait, and gives its device if the cache may now hold too much there.
fn end_waiting(cache: &Cache, free: Free) -> Option<Device> {
    let mut state = state();
    let block = state.blocks.get_mut(free.key)?;
    // Another thread may have reused the block while its event was being asked.
    let fate = match block.stage {
        Stage::Pending(current, fate) if current == free => fate,
        _ => return None,
    };
    block.after = After::Nothing;
    let (slot, device) = (block.slot, block.device);
    if matches!(fate, Fate::Stays | Fate::NeedsRoom) {
        cache.table().slot(slot).push_clean();
        state.set_stage(free.key, Stage::Spare);
    } else {
        cache.table().slot(slot).put_back_spent();
        state.set_stage(free.key, Stage::Unused);
    }
    (fate != Fate::Stays).then_some(device)
}

/// Gives the freed blocks on `device` whose work has not been seen to end.
pub(super) fn unfinished(cache: &Cache, device: Device) -> Unfinished {
    let oldest = state().order.oldest().map(|free| free.number).min();
    let bytes = cache.table().totals(device).pending_bytes;
    Unfinished { bytes, oldest }
}

/// Gives the stream's id, unless the stream may be capturing: asking would invalidate the capture.
fn id_outside_capture(stream: StreamRef) -> Option<StreamId> {
    let may_capture = captures::any_open() || captures::may_have_missed_one();
    if may_capture && stream.touches_capture() != Ok(false) {
        return None;
    }
    stream.id().ok()
}

#[inline(always)]
fn is_any_pending() -> bool {
    is_in_use() && !state().order.is_empty()
}

/// Notes that the program has recorded `event` on `stream`, or with `None` has destroyed the event.
#[inline]
pub fn note_record(event: usize, stream: Option<StreamRef>) {
    if is_any_pending() {
        let stream = stream.and_then(id_outside_capture);
        state().order.note_record(event, stream);
    }
}

#[inline]
pub fn note_graph_launch() {
    if is_in_use() {
        state().order.forget_events();
    }
}

/// Notes that the program has made `stream` wait for `event`.
#[inline]
pub fn note_wait(stream: StreamRef, event: usize) {
    if is_any_pending()
        && let Some(stream) = id_outside_capture(stream)
    {
        state().order.note_wait(stream, event);
    }
}
