//! What must hold before an entry point that takes the locked state may run.

use crate::entry::{Access, Entry};
use crate::model::Gpu;
use crate::model::thread::IN_HOST_FUNCTION;
use gpumem_sim_common::status::*;

/// The calls that a GPU was seen to accept from a host function.
const FOR_HOST_FUNCTIONS: &[&str] = &[
    "cuEventQuery",
    "cuEventRecord",
    "cuMemsetD8Async",
    "cuStreamIsCapturing",
    "cuStreamQuery",
    "cuStreamSynchronize",
    "cuThreadExchangeStreamCaptureMode",
];

impl Access for Gpu {
    fn enter(entry: &Entry) -> Status<Self> {
        let mut gpu = Self::lock()?;
        ensure(entry.since <= gpu.driver.settings.driver, NOT_SUPPORTED)?;
        let is_refused = IN_HOST_FUNCTION.get() && !FOR_HOST_FUNCTIONS.contains(&entry.base_name());
        ensure(!is_refused, NOT_PERMITTED)?;
        gpu.per_thread_stream = entry.per_thread_stream();
        Ok(gpu)
    }
}
