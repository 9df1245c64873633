//! NVML, loaded on demand: it sees every card of the node, whatever `CUDA_VISIBLE_DEVICES` says.

use std::ffi::{CStr, CString, c_char};
use std::mem::transmute;

use super::device::format_uuid;
use super::loader::Library;
use super::sys::CUuuid;

type Plain = unsafe extern "C" fn() -> i32;
type HandleByUuid = unsafe extern "C" fn(*const c_char, &mut usize) -> i32;
type GetIndex = unsafe extern "C" fn(usize, &mut u32) -> i32;

/// Each card's index as `nvidia-smi` shows it; `None` without NVML or if it lacks a card.
pub fn indices(cards: &[CUuuid]) -> Option<Vec<i32>> {
    let nvml = Library::load(c"libnvidia-ml.so.1").ok()?;
    let symbol = |name: &CStr| nvml.symbol(name);
    // SAFETY: these are the signatures in `nvml.h`, and the UUID is passed as a C string.
    unsafe {
        let init = transmute::<usize, Plain>(symbol(c"nvmlInit_v2")?);
        let shutdown = transmute::<usize, Plain>(symbol(c"nvmlShutdown")?);
        let by_uuid = transmute::<usize, HandleByUuid>(symbol(c"nvmlDeviceGetHandleByUUID")?);
        let get_index = transmute::<usize, GetIndex>(symbol(c"nvmlDeviceGetIndex")?);
        if init() != 0 {
            return None;
        }
        let index_of = |card| {
            let uuid = CString::new(format_uuid(card)).ok()?;
            let (mut handle, mut index) = (0, 0);
            (by_uuid(uuid.as_ptr(), &mut handle) == 0 && get_index(handle, &mut index) == 0)
                .then_some(index as i32)
        };
        let indices = cards.iter().map(index_of).collect();
        shutdown();
        indices
    }
}
