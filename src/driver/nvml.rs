//! NVML, loaded on demand: it sees every card of the node, whatever `CUDA_VISIBLE_DEVICES` says.

use std::ffi::{CString, c_char};

use super::device::format_uuid;
use super::sys::CUuuid;
use crate::base::symbols::Library;

type Plain = unsafe extern "C" fn() -> i32;
type HandleByUuid = unsafe extern "C" fn(*const c_char, &mut usize) -> i32;
type GetIndex = unsafe extern "C" fn(usize, &mut u32) -> i32;
type GetProcesses = unsafe extern "C" fn(usize, &mut u32, *mut ProcessInfo) -> i32;

const MAX_PROCESSES: usize = 256;

/// `nvmlProcessInfo_t`.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct ProcessInfo {
    pub pid: u32,
    /// This is all ones if NVML does not know it.
    pub bytes: u64,
    instances: [u32; 2],
}

/// An initialised NVML. Only [`Nvml::start`] needs the dynamic loader.
pub struct Nvml {
    shutdown: Plain,
    by_uuid: HandleByUuid,
    get_index: GetIndex,
    /// The ordinary processes, and the clients of MPS.
    get_processes: [Option<GetProcesses>; 2],
}

impl Nvml {
    pub fn start() -> Option<Nvml> {
        let nvml = Library::load(c"libnvidia-ml.so.1").ok()?;
        let lists = [
            c"nvmlDeviceGetComputeRunningProcesses_v3",
            c"nvmlDeviceGetMPSComputeRunningProcesses_v3",
        ];
        // SAFETY: these are the signatures in `nvml.h`.
        unsafe {
            let init: Plain = nvml.function(c"nvmlInit_v2")?;
            let shutdown = nvml.function(c"nvmlShutdown")?;
            let by_uuid = nvml.function(c"nvmlDeviceGetHandleByUUID")?;
            let get_index = nvml.function(c"nvmlDeviceGetIndex")?;
            (init() == 0).then(|| Nvml {
                shutdown,
                by_uuid,
                get_index,
                get_processes: lists.map(|name| nvml.function(name)),
            })
        }
    }

    fn handle(&self, card: &CUuuid) -> Option<usize> {
        let (uuid, mut handle) = (CString::new(format_uuid(card)).ok()?, 0);
        // SAFETY: NVML is initialised, and the UUID is a C string.
        (unsafe { (self.by_uuid)(uuid.as_ptr(), &mut handle) } == 0).then_some(handle)
    }

    /// Gives the card's index as `nvidia-smi` shows it.
    pub fn index(&self, card: &CUuuid) -> Option<i32> {
        let (handle, mut index) = (self.handle(card)?, 0);
        // SAFETY: NVML has given the handle.
        (unsafe { (self.get_index)(handle, &mut index) } == 0).then_some(index as i32)
    }

    /// Lists the processes that have a context on the card, each once.
    pub fn processes(&self, card: &CUuuid) -> Option<Vec<ProcessInfo>> {
        let handle = self.handle(card)?;
        let [ordinary, clients] = self.get_processes.map(|get| {
            let (mut found, mut count) = (
                vec![ProcessInfo::default(); MAX_PROCESSES],
                MAX_PROCESSES as u32,
            );
            // SAFETY: NVML has given the handle, and the list has room for `count` processes.
            let code = unsafe { get?(handle, &mut count, found.as_mut_ptr()) };
            found.truncate(count as usize);
            (code == 0).then_some(found)
        });
        let (mut all, clients) = (ordinary?, clients.unwrap_or_default());
        all.retain(|process| clients.iter().all(|client| client.pid != process.pid));
        Some([all, clients].concat())
    }
}

impl Drop for Nvml {
    fn drop(&mut self) {
        // SAFETY: this matches the initialisation in `start`.
        unsafe { (self.shutdown)() };
    }
}

/// Gives each card's index as `nvidia-smi` shows it, or `None` without NVML or if it lacks a card.
pub fn indices(cards: &[CUuuid]) -> Option<Vec<i32>> {
    let nvml = Nvml::start()?;
    cards.iter().map(|card| nvml.index(card)).collect()
}
