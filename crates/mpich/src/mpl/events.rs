//! Events: counters in host memory that a stream and the host count down for each other.
//!
//! MPL's own back end uses two kernels. A host function and a stream memory operation do the same
//! without nvcc.

use std::ffi::{c_int, c_void};
use std::sync::atomic::{AtomicI32, Ordering};
use std::thread;
use std::time::Duration;

use gpumem_cuda_types::{CU_STREAM_WAIT_VALUE_GEQ, CUDA_SUCCESS};

use crate::abi::{HostFn, Stream};
use crate::driver::{Driver, succeeded};
use crate::error::{Result, check, guard, null_argument};
use crate::gpumem::{PointerInfo, gpumem_pointer_query};

type Event = *const AtomicI32;

/// The bound for a wait until a count is zero or negative. The driver's "at least" is cyclic: `(i32)(value -
/// bound) >= 0`.
const AT_MOST_ZERO: u32 = 0x8000_0001;
const POLL_INTERVAL: Duration = Duration::from_micros(20);

/// # Safety
/// `event` is NULL or valid.
unsafe fn counter<'a>(event: Event) -> Result<&'a AtomicI32> {
    // SAFETY: the caller's contract.
    unsafe { event.as_ref() }.ok_or_else(|| null_argument("an MPL event"))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn MPL_gpu_event_init_count(event: Event, count: c_int) {
    guard((), || {
        // SAFETY: the caller's contract.
        unsafe { counter(event) }.map(|counter| counter.store(count, Ordering::Release))
    });
}

#[unsafe(no_mangle)]
unsafe extern "C" fn MPL_gpu_event_complete(event: *mut c_void) {
    guard((), || {
        // SAFETY: the caller's contract.
        unsafe { counter(event.cast()) }?.fetch_sub(1, Ordering::AcqRel);
        Ok(())
    });
}

#[unsafe(no_mangle)]
unsafe extern "C" fn MPL_gpu_event_is_complete(event: Event) -> bool {
    guard(false, || {
        // SAFETY: the caller's contract.
        Ok(unsafe { counter(event) }?.load(Ordering::Acquire) <= 0)
    })
}

unsafe extern "C" fn poll_until_complete(event: *mut c_void) {
    // SAFETY: the event outlives the work that waits for it.
    while !unsafe { MPL_gpu_event_is_complete(event.cast()) } {
        thread::sleep(POLL_INTERVAL);
    }
}

/// # Safety
/// `stream` is valid, and `event` outlives the work.
unsafe fn enqueue(function: HostFn, event: &AtomicI32, stream: Stream) -> Result {
    // SAFETY: the caller's contract.
    let code =
        unsafe { (Driver::ready()?.launch_host_fn)(stream, function, event.as_ptr().cast()) };
    succeeded("cuLaunchHostFunc", code)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn MPL_gpu_enqueue_trigger(event: Event, stream: Stream) {
    // SAFETY: the caller's contract.
    guard((), || unsafe {
        enqueue(MPL_gpu_event_complete, counter(event)?, stream)
    });
}

#[unsafe(no_mangle)]
unsafe extern "C" fn MPL_gpu_enqueue_wait(event: Event, stream: Stream) {
    // SAFETY: the caller's contract; the query's result goes to a local.
    guard((), || unsafe {
        let event = counter(event)?;
        let driver = Driver::ready()?;
        let mut info = PointerInfo::default();
        check(gpumem_pointer_query(event.as_ptr().cast(), &mut info))?;
        if let Some(wait) = driver.wait_value
            && info.device_pointer != 0
            && wait(
                stream,
                info.device_pointer,
                AT_MOST_ZERO,
                CU_STREAM_WAIT_VALUE_GEQ,
            ) == CUDA_SUCCESS
        {
            return Ok(());
        }
        // The GPU cannot watch this event. Polling comes second because it holds up the host
        // functions of other streams.
        enqueue(poll_until_complete, event, stream)
    });
}
