//! The simulated GPU's `libnvidia-ml.so.1`: enough to find a card by its UUID, and list its processes.
//!
//! Like the real one, it sees every device, whatever `CUDA_VISIBLE_DEVICES` says. A device's
//! handle is its index plus one.

use gpumem_sim_common::args::{Out, Text};
use gpumem_sim_common::settings::{Settings, uuid_text};
use gpumem_sim_common::status::{Code, Status, ensure, guard};
use std::ffi::{c_char, c_int};
use std::ptr::NonNull;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

// `nvmlReturn_t`.
const UNINITIALIZED: Code = 1;
const INVALID_ARGUMENT: Code = 2;
const NOT_SUPPORTED: Code = 3;
const NOT_FOUND: Code = 6;
const INSUFFICIENT_SIZE: Code = 7;
const DRIVER_NOT_LOADED: Code = 9;

static USERS: AtomicUsize = AtomicUsize::new(0);

fn settings() -> Status<Settings> {
    ensure(USERS.load(SeqCst) > 0, UNINITIALIZED)?;
    Settings::from_env().map_err(|_| DRIVER_NOT_LOADED)
}

fn index_of(device: usize) -> Status<usize> {
    ensure(
        (1..=settings()?.devices).contains(&device),
        INVALID_ARGUMENT,
    )
    .map(|()| device - 1)
}

fn give<T>(out: Out<T>, value: T) -> Status {
    out.set(value).map_err(|_| INVALID_ARGUMENT)
}

#[unsafe(no_mangle)]
extern "C" fn nvmlInit_v2() -> Code {
    guard(|| {
        Settings::from_env().map_err(|_| DRIVER_NOT_LOADED)?;
        let _ = load_driver().map(|list| LIST_PROCESSES.set(list));
        USERS.fetch_add(1, SeqCst);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvmlErrorString(code: Code) -> *const c_char {
    let text = match code {
        0 => c"Success",
        UNINITIALIZED => c"Uninitialized",
        INVALID_ARGUMENT => c"Invalid Argument",
        NOT_SUPPORTED => c"Not Supported",
        NOT_FOUND => c"Not Found",
        INSUFFICIENT_SIZE => c"Insufficient Size",
        DRIVER_NOT_LOADED => c"Driver Not Loaded",
        _ => c"Unknown Error",
    };
    text.as_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn nvmlShutdown() -> Code {
    USERS
        .fetch_update(SeqCst, SeqCst, |users| users.checked_sub(1))
        .map_or(UNINITIALIZED, |_| 0)
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetCount_v2(out: Out<u32>) -> Code {
    guard(|| give(out, settings()?.devices as u32))
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetHandleByIndex_v2(index: u32, out: Out<usize>) -> Code {
    guard(|| give(out, index_of(index as usize + 1)? + 1))
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetHandleByUUID(uuid: Text, out: Out<usize>) -> Code {
    guard(|| {
        let (settings, uuid) = (settings()?, uuid.get().ok_or(INVALID_ARGUMENT)?);
        // A card in MIG mode keeps its own name too.
        let has_name = |index| {
            uuid == settings.device_name(index) || uuid == format!("GPU-{}", uuid_text(index))
        };
        let found = (0..settings.devices).find(|&index| has_name(index));
        give(out, found.ok_or(NOT_FOUND)? + 1)
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetUUID(device: usize, out: Out<c_char>, capacity: u32) -> Code {
    guard(|| {
        let name = settings()?.device_name(index_of(device)?);
        ensure(name.len() < capacity as usize, INSUFFICIENT_SIZE)?;
        // SAFETY: the caller gives the buffer's size.
        unsafe { out.set_text(&name, capacity as usize) }.map_err(|_| INVALID_ARGUMENT)
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetIndex(device: usize, out: Out<u32>) -> Code {
    guard(|| give(out, index_of(device)? as u32))
}

/// `nvmlProcessInfo_t`.
#[repr(C)]
#[derive(Clone, Copy)]
struct ProcessInfo {
    pid: u32,
    bytes: u64,
    instances: [u32; 2],
}

type Visit = extern "C" fn(c_int, u64, &mut Vec<ProcessInfo>);
type List = extern "C" fn(u32, Visit, &mut Vec<ProcessInfo>) -> c_int;

/// The simulated driver has the node's ledger. Only `nvmlInit_v2` may wait for the dynamic loader.
static LIST_PROCESSES: OnceLock<List> = OnceLock::new();

fn load_driver() -> Option<List> {
    // SAFETY: the names are C strings, the driver is never unloaded, and this is the control's signature.
    unsafe {
        let driver = NonNull::new(libc::dlopen(c"libcuda.so.1".as_ptr(), libc::RTLD_NOW))?;
        let list = libc::dlsym(driver.as_ptr(), c"gpumem_sim_processes".as_ptr());
        std::mem::transmute::<*mut libc::c_void, Option<List>>(list)
    }
}

fn processes_on(index: usize) -> Status<Vec<ProcessInfo>> {
    extern "C" fn push(pid: c_int, bytes: u64, found: &mut Vec<ProcessInfo>) {
        found.push(ProcessInfo {
            pid: pid as u32,
            bytes,
            instances: [u32::MAX; 2],
        });
    }
    let mut found = Vec::new();
    let code = LIST_PROCESSES.get().ok_or(DRIVER_NOT_LOADED)?(index as u32, push, &mut found);
    ensure(code == 0, DRIVER_NOT_LOADED).map(|()| found)
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetComputeRunningProcesses_v3(
    device: usize,
    count: Option<&mut u32>,
    out: Out<ProcessInfo>,
) -> Code {
    guard(|| {
        let (found, count) = (
            processes_on(index_of(device)?)?,
            count.ok_or(INVALID_ARGUMENT)?,
        );
        let room = std::mem::replace(count, found.len() as u32);
        ensure(*count <= room, INSUFFICIENT_SIZE)?;
        if !found.is_empty() {
            out.check().map_err(|_| INVALID_ARGUMENT)?;
            // SAFETY: the caller has room for that many.
            unsafe { out.as_ptr().copy_from(found.as_ptr(), found.len()) };
        }
        Ok(())
    })
}

/// The simulated cards have no NVLink, which older versions of UCX ask about with these two.
#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetFieldValues(device: usize, count: u32, fields: Out<[Code; 10]>) -> Code {
    /// The place of `nvmlReturn` in `nvmlFieldValue_t`.
    const OUTCOME: usize = 7;
    guard(|| {
        index_of(device)?;
        fields.check().map_err(|_| INVALID_ARGUMENT)?;
        // SAFETY: the caller gives that many fields.
        let fields = unsafe { std::slice::from_raw_parts_mut(fields.as_ptr(), count as usize) };
        fields
            .iter_mut()
            .for_each(|field| field[OUTCOME] = NOT_SUPPORTED);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetNvLinkRemotePciInfo_v2(device: usize) -> Code {
    guard(|| index_of(device).and(Err(NOT_SUPPORTED)))
}

/// `nvmlGpuFabricInfo_t`. A state of 0 says that the card belongs to no fabric.
#[repr(C)]
#[derive(Default)]
struct FabricInfo {
    cluster: [u8; 16],
    status: Code,
    clique: u32,
    state: u8,
}

/// UCX 1.18 and 1.19 ask this to learn whether NVLink reaches other nodes.
#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetGpuFabricInfo(device: usize, out: Out<FabricInfo>) -> Code {
    guard(|| {
        index_of(device)?;
        give(out, FabricInfo::default())
    })
}
