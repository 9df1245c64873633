//! `cuIpcGetMemHandle`: for VMM memory, which the driver refuses, and for an MPI's `cudaMalloc` memory.
//!
//! A refusal sends the caller the way that it takes on stock, so it is the answer wherever gpumem
//! cannot show that a handle stays right and that its receiver can open it.

use std::ops::Range;
use std::sync::Once;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::sync_memops;
use crate::alloc::{malloc, pool};
use crate::base::config::Kinds;
use crate::base::error::{Error, Result};
use crate::base::{config, program};
use crate::caller::{self, Caller, Family, Handles, Opens};
use crate::driver::api::cuIpcGetMemHandle;
use crate::driver::pointer::{self, Attributes, MemoryType};
use crate::driver::sys::*;
use crate::driver::{Context, Device, PAGE, devices};
use crate::interpose::call::Call;
use crate::interpose::mpich_cache::identify_caller;
use crate::interpose::track::{foreign, staging};
use crate::ipc::{IpcHandle, export, ranks};
use crate::ops::{cuda_ipc, query, share};
use crate::order::launches;
use crate::patch::{self, Trust};
use crate::registry::{self, Entry, Kind, State, imported, vmm};

/// A receiver takes about a millisecond for each segment of a run. With more than this, a first
/// message would cost far more than its copy through the host.
const SMALL_RUN_SEGMENTS: usize = 16;

pub fn get(call: &Call<cuIpcGetMemHandle>) -> i32 {
    let (place, address) = call.arguments;
    if place.is_null() || !config::is_sharing() || Context::current_device().is_err() {
        return foreign::export(call);
    }
    let answer = match registry::find(address) {
        Some(buffer) if buffer.kind == Kind::Malloc => of_malloc(&buffer, address),
        _ if is_answering() => Ok(of_vmm(address).map(IpcHandle::to_bytes)),
        _ => Ok(None),
    };
    match answer {
        Ok(Some(reserved)) => {
            // SAFETY: the call is still being handled.
            unsafe { place.write(CUipcMemHandle { reserved }) };
            CUDA_SUCCESS
        }
        Ok(None) => match foreign::export(call) {
            CUDA_SUCCESS => CUDA_SUCCESS,
            code => explain_refusal(address, code),
        },
        Err(code) => explain_refusal(address, code),
    }
}

/// Records a refusal and gives its `code` back. MPICH reports only that a call has failed, so for the driver's
/// pool memory gpumem logs what to do, once.
#[cold]
fn explain_refusal(address: usize, code: i32) -> i32 {
    static WARNING: Once = Once::new();
    staging::note_refusal(address);
    let is_pooled = || matches!(pointer::attributes(address), Ok(Some(it)) if it.pool.is_some());
    if is_pooled() && caller::identify().family == Family::Mpich {
        WARNING.call_once(|| log::warn!("MPICH cannot send {address:#x}: {}", export::POOL_ADVICE));
    }
    code
}

/// Whether gpumem gives out handles. One stays right only if gpumem sees every call that changes its memory.
fn is_answering() -> bool {
    config::is_sharing() && patch::verify(Trust::SHARING) && devices::count().is_ok()
}

/// Whether the receiver could open a handle of memory on `device` that stock would not have shared.
fn can_receive(caller: &Caller, device: Device) -> bool {
    match caller.handles {
        // A refusal would fail the message, so a handle can only do better.
        Handles::AllRuns => true,
        // Without a job, the receivers are the program's own children, which inherit gpumem.
        Handles::FirstSegments if !program::has_mpi() || !ranks::are_known() => true,
        _ => ranks::all_can_map(device),
    }
}

/// Gives an MPI the handle of `cudaMalloc` memory, or `None` to leave the call to the driver. The bytes are
/// normally the driver's own. gpumem exports the buffer too, so that a peer hears of the free and a cache may
/// reuse the block, of which the peer's MPI then has an idle mapping.
fn of_malloc(buffer: &Entry, address: usize) -> Result<Option<[u8; 64]>, i32> {
    if buffer.state != State::Live || !program::has_mpi() {
        return Ok(None);
    }
    let given = export::driver_handle_given(&buffer.range);
    let is_pooled = pool::block_at(address).is_some();
    let is_recycled = malloc::is_on(Kinds::DEVICE) || malloc::is_on(Kinds::PITCHED);
    let suits_every_caller = |bytes| !is_pooled && !is_recycled && !IpcHandle::is_gpumems(&bytes);
    // This is the path of each message from a kept buffer, so it checks only the calls that could have ended that.
    if given.is_some_and(suits_every_caller) && malloc::sees_blocks_end() {
        return Ok(given);
    }
    if !is_answering() {
        return Ok(None);
    }
    let caller = identify_caller();
    if is_pooled {
        // UCX copies through the host if its first open fails, where the other libraries abort. So those get
        // a handle only if it will open. An unknown library gets none, since it could keep it beyond the free.
        let can_open =
            || caller.handles != Handles::None && can_receive(caller, buffer.location.device);
        if caller.family != Family::Ucx && !can_open() {
            return Err(CUDA_ERROR_INVALID_VALUE);
        }
        note_added_handle(caller, address);
    }
    match caller.is_known_mpi() {
        true => Ok(given.or_else(|| unless_failed(cuda_ipc::export_malloc(buffer, caller)))),
        false => Ok(None),
    }
}

/// Notes that `caller` gets a handle for memory that it would stage on stock. An MPI that keeps its mappings
/// closes an older one at the same address first, and that close must not wait for the GPU.
fn note_added_handle(caller: &Caller, address: usize) {
    sync_memops::note_handle(caller, address);
    if caller.opens == Opens::WhileBytesMatch {
        ranks::announce_added_mapping();
    }
}

/// Gives the segment at `address`, if it is this process's own VMM memory on a device.
fn own_segment(address: usize) -> Option<Attributes> {
    let found = pointer::attributes(address).ok()??;
    let is_on_device = found.location.memory == MemoryType::Device && !found.is_on_host;
    let is_vmm = found.context.is_none() && found.pool.is_none() && found.handle_types != 0;
    (is_on_device && is_vmm && !imported::contains(address)).then_some(found)
}

fn of_vmm(address: usize) -> Option<IpcHandle> {
    let recorded = registry::find(address);
    if let Some(block) = recorded.as_ref().filter(|it| it.kind == Kind::Nccl) {
        let caller = identify_caller();
        if block.state == State::Cached || !gets_block(caller.handles, block) {
            return None;
        }
        return give(caller, block, address, 0);
    }
    let segment = own_segment(address)?;
    let caller = identify_caller();
    let run = run_for(caller.handles, recorded.as_ref(), &segment)?;
    let offset = segment.mapping.start.checked_sub(run.range.start)?;
    give(caller, &run, address, offset)
}

/// Gives `caller` the handle of a block or a run, if its receiver can open it. An MPI's opens at `offset`.
fn give(caller: &Caller, buffer: &Entry, address: usize, offset: usize) -> Option<IpcHandle> {
    // Without a background close, the MPI's own would wait. UCX may have been promised an exported block's handle.
    let would_wait = caller.opens == Opens::WhileBytesMatch && !launches::can_hold_back();
    if (would_wait && !export::is_exported(&buffer.range))
        || !can_receive(caller, buffer.location.device)
    {
        return None;
    }
    let handle = unless_failed(share::export_buffer(buffer))?;
    note_added_handle(caller, address);
    Some(match caller.is_known_mpi() {
        true => handle.lasting(offset),
        false => handle,
    })
}

/// Whether the caller gets a handle for a block of `ncclMemAlloc`, which is one segment that fills its reservation.
fn gets_block(handles: Handles, block: &Entry) -> bool {
    // A message may go on into a reservation that the program has placed there, which the handle would not map.
    let is_extended = || vmm::is_joined_at(block.range.end);
    match handles {
        Handles::None => false,
        // UCX may have been promised an exported block's handle.
        Handles::Blocks if is_extended() && !export::is_exported(&block.range) => false,
        // UCX shares fabric memory by itself, and between nodes too.
        Handles::Blocks => own_segment(block.range.start)
            .is_some_and(|segment| segment.handle_types & CU_MEM_HANDLE_TYPE_FABRIC == 0),
        Handles::SmallSteadyRuns => !is_extended() && !export::overlaps_another_given(&block.range),
        Handles::AllRuns | Handles::FirstSegments => true,
    }
}

/// Gives the run of the program's own segments around `segment`, if the caller gets a handle for it.
fn run_for(handles: Handles, recorded: Option<&Entry>, segment: &Attributes) -> Option<Entry> {
    // These tests come first, since finding a run takes a query for each of its segments.
    let is_candidate = match handles {
        Handles::None | Handles::Blocks => false,
        Handles::SmallSteadyRuns => is_sent_again(segment) && is_small_run(recorded, segment),
        Handles::AllRuns => true,
        Handles::FirstSegments => segment.mapping.start == segment.range.start,
    };
    if !is_candidate {
        return None;
    }
    let run = query::buffer(segment.mapping.start).ok()??;
    let Range { start, end } = run.range;
    let is_right = match handles {
        // A message may go on into a reservation that touches the run by chance. And Open MPI would
        // drop an older handle's mapping, even while a message is using it.
        Handles::SmallSteadyRuns => {
            !vmm::has_memory_in(&(end..end + 1)) && !export::overlaps_another_given(&run.range)
        }
        // An offset from the reservation's start could lead beyond a gap, where the handle maps nothing.
        Handles::FirstSegments => {
            start == segment.range.start && !vmm::has_memory_in(&(end..segment.range.end))
        }
        _ => true,
    };
    (is_right && run.kind == Kind::Vmm).then_some(run)
}

/// Notes a message from `segment`, and says whether the segment has had one before or is exported already.
/// Mapping a segment takes longer than most copies through the host, so it pays only for a kept buffer.
fn is_sent_again(segment: &Attributes) -> bool {
    /// The ids of the segments that were sent last. One that is displaced has another message staged.
    static SENT: [AtomicU64; 1024] = [const { AtomicU64::new(0) }; 1024];
    let slot = &SENT[segment.buffer_id as usize % SENT.len()];
    slot.swap(segment.buffer_id, Relaxed) == segment.buffer_id
        || export::is_exported(&segment.mapping)
}

fn is_small_run(recorded: Option<&Entry>, segment: &Attributes) -> bool {
    if recorded.is_some_and(|run| run.range.len() <= SMALL_RUN_SEGMENTS * PAGE) {
        return true;
    }
    let run = registry::run_around(segment.clone(), SMALL_RUN_SEGMENTS + 1);
    run.is_ok_and(|run| run.len() <= SMALL_RUN_SEGMENTS)
}

/// Whether UCX may be told that it can have a legacy handle for `address`. UCX aborts if the handle is
/// then refused, so the export is made here.
pub fn is_promised_to_ucx(address: usize) -> bool {
    registry::find(address).is_some_and(|buffer| buffer.kind == Kind::Nccl)
        && is_answering()
        && identify_caller().handles == Handles::Blocks
        && of_vmm(address).is_some()
}

/// Logs a failure that has a remedy once, since the MPI will meet it again with each message.
fn unless_failed<T>(outcome: Result<T>) -> Option<T> {
    static WARNING: Once = Once::new();
    match &outcome {
        Ok(_) => {}
        Err(error @ (Error::Unsupported(_) | Error::StaleHandle)) => log::debug!("{error}"),
        Err(error) => WARNING.call_once(|| log::warn!("memory is shared as on stock: {error}")),
    }
    outcome.ok()
}
