//! `SYNC_MEMOPS` for VMM memory. The driver has no such flag for it, so the context gets one.

use std::cell::Cell;
use std::time::{Duration, Instant};

use super::extent::Extent;
use crate::base::config;
use crate::base::error::Result;
use crate::base::sync::{Map, Mutex, Rank, new_map};
use crate::driver::Context;
use crate::driver::api::cuCtxSetFlags;
use crate::driver::sys::{CU_CTX_SYNC_MEMOPS, CUDA_SUCCESS};
use crate::interpose::call::Call;
use crate::order::{captures, contexts, fence, launches};

/// A context that is busy for longer is left as it is. Open MPI then copies through the host.
const PATIENCE: Duration = Duration::from_millis(2);

/// The id of each extent that has the attribute, by its base.
static SET: Mutex<Map<usize, u64>> = Mutex::new(Rank::Leaf, new_map());

pub fn is_set(extent: &Extent) -> bool {
    SET.lock().get(&extent.buffer.range.start) == Some(&extent.id)
}

/// False if the promise cannot be kept now. The context's flag stays, as others may rely on it.
pub fn set(extent: &Extent, is_on: bool) -> bool {
    let base = extent.buffer.range.start;
    if !is_on {
        SET.lock().remove(&base);
        return true;
    }
    let is_kept = flag_context() == Ok(true);
    if is_kept {
        SET.lock().insert(base, extent.id);
    }
    is_kept
}

/// UCX sets the flag again for each buffer that is new to it, and the driver takes as long as a
/// message does. So a call that would change nothing is answered here.
pub fn set_context_flags(call: &Call<cuCtxSetFlags>) -> i32 {
    thread_local! {
        /// A context's flags after this thread's last such call.
        static RESULT: Cell<Option<u32>> = const { Cell::new(None) };
    }
    if !config::is_sharing() || call.arguments.0 != CU_CTX_SYNC_MEMOPS {
        return call.forward();
    }
    let flags = || (Context::current_flags().ok()).filter(|flags| flags & CU_CTX_SYNC_MEMOPS != 0);
    if RESULT.get().is_some() && RESULT.get() == flags() {
        return CUDA_SUCCESS;
    }
    let code = call.forward();
    RESULT.set(flags().filter(|_| code == CUDA_SUCCESS));
    code
}

/// Earlier copies must have ended by then. The driver may wait for every kernel in this call, so it
/// is made only while the context is idle and launches are held back.
fn flag_context() -> Result<bool> {
    let flags = Context::current_flags()?;
    if flags & CU_CTX_SYNC_MEMOPS != 0 {
        return Ok(true);
    }
    let (Some(context), Some(alive)) = (Context::current()?, contexts::keep_alive()) else {
        return Ok(false);
    };
    let Some(_held_back) = launches::hold_back() else {
        return Ok(false);
    };
    let (now, deadline) = (fence::now(), Instant::now() + PATIENCE);
    while !fence::has_passed(&alive, context, now)? {
        if Instant::now() >= deadline {
            return Ok(false);
        }
        std::thread::sleep(Duration::from_micros(50));
    }
    let set = || Context::set_current_flags(flags | CU_CTX_SYNC_MEMOPS);
    Ok(captures::while_none(set).transpose()?.is_some())
}
