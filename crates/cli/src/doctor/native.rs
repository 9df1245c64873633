//! The calls that the checks make into `libcuda` and `libgpumem`, both loaded at run time.
#![allow(non_snake_case)]

use std::ffi::{CStr, OsStr, c_char, c_void};

use anyhow::{Result, bail};
use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_NOW};

use crate::layout::{CORE, Layout};
use crate::sys::{CUmemAllocationProp, CUmemFabricHandle, CUuuid};

pub type IpcHandle = [u8; 64];
pub type FreeHook = extern "C" fn(base: usize, size: usize, user: usize);

/// Loads a library for good. The driver and the core have threads of their own, so neither may be
/// unloaded.
fn load(name: impl AsRef<OsStr>) -> Result<&'static Library> {
    // SAFETY: these are the libraries that a program would load, with their own constructors.
    let library = unsafe { Library::open(Some(name), RTLD_NOW | RTLD_GLOBAL) }?;
    Ok(Box::leak(Box::new(library)))
}

/// Declares methods that call the C functions of their names, and fail if the library lacks the symbol.
/// Whoever adds a declaration vouches that it matches the header and, unless it is marked `unsafe`,
/// that no argument can break memory safety.
macro_rules! calls {
    ($($(#[$unsafe:ident])? fn $name:ident($($arg:ident: $type:ty),*) -> $result:ty;)*) => {$(
        pub $($unsafe)? fn $name(self, $($arg: $type),*) -> Result<$result> {
            // SAFETY: the declaration vouches for the signature and the arguments.
            unsafe {
                let function = self.0.get::<unsafe extern "C" fn($($type),*) -> $result>(stringify!($name).as_bytes())?;
                Ok(function($($arg),*))
            }
        }
    )*};
}

/// A `CUresult`.
#[repr(transparent)]
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[must_use]
pub struct Code(pub i32);

/// A `gpumem_status_t` or an `ncclResult_t`.
#[repr(transparent)]
#[must_use]
pub struct Status(i32);

/// The loaded `libcuda.so.1`.
#[derive(Clone, Copy)]
pub struct Driver(&'static Library);

impl Driver {
    calls! {
        fn cuInit(flags: u32) -> Code;
        fn cuDriverGetVersion(version: &mut i32) -> Code;
        fn cuGetErrorName(code: Code, name: &mut usize) -> Code;
        fn cuDeviceGetCount(count: &mut i32) -> Code;
        fn cuDeviceGetAttribute(value: &mut i32, attribute: i32, device: i32) -> Code;
        fn cuDeviceGetUuid_v2(uuid: &mut CUuuid, device: i32) -> Code;
        fn cuDeviceTotalMem_v2(bytes: &mut usize, device: i32) -> Code;
        fn cuDeviceCanAccessPeer(can: &mut i32, device: i32, peer: i32) -> Code;
        fn cuDevicePrimaryCtxRetain(context: &mut usize, device: i32) -> Code;
        fn cuCtxSetCurrent(context: usize) -> Code;
        fn cuCtxSynchronize() -> Code;
        fn cuMemAlloc_v2(address: &mut usize, size: usize) -> Code;
        fn cuMemFree_v2(address: usize) -> Code;
        fn cuMemsetD8_v2(address: usize, byte: u8, count: usize) -> Code;
        fn cuMemGetAllocationGranularity(bytes: &mut usize, properties: &CUmemAllocationProp, option: i32) -> Code;
        fn cuMemCreate(handle: &mut u64, size: usize, properties: &CUmemAllocationProp, flags: u64) -> Code;
        fn cuMemExportToShareableHandle(shared: &mut CUmemFabricHandle, handle: u64, kind: u32, flags: u64) -> Code;
        fn cuMemRelease(handle: u64) -> Code;
        #[unsafe] fn cuDeviceGetName(name: *mut u8, capacity: i32, device: i32) -> Code;
        #[unsafe] fn cuMemcpyDtoH_v2(host: *mut u8, device: usize, size: usize) -> Code;
    }

    pub fn load() -> Result<Driver> {
        load("libcuda.so.1").map(Driver)
    }

    /// Whether the driver exports the symbol `name`.
    pub fn has(self, name: &str) -> bool {
        // SAFETY: the address is not used.
        unsafe { self.0.get::<*const c_void>(name.as_bytes()) }.is_ok()
    }

    /// Gives a code's name and number, such as "CUDA_ERROR_NO_DEVICE (100)".
    pub fn describe(self, code: Code) -> String {
        let mut name = 0;
        match self.cuGetErrorName(code, &mut name) {
            Ok(Code(0)) if name != 0 => {
                // SAFETY: the driver gave the address of a static C string.
                let name = unsafe { CStr::from_ptr(name as *const c_char) };
                format!("{} ({})", name.to_string_lossy(), code.0)
            }
            _ => format!("CUDA error {}", code.0),
        }
    }

    /// Turns any code but success into an error that describes it.
    pub fn ok(self, result: Result<Code>) -> Result<()> {
        match result? {
            Code(0) => Ok(()),
            code => bail!("{}", self.describe(code)),
        }
    }

    /// Runs `call`, and gives the value that it writes through its argument.
    pub fn get<T: Default>(self, call: impl FnOnce(&mut T) -> Result<Code>) -> Result<T> {
        let mut value = T::default();
        self.ok(call(&mut value))?;
        Ok(value)
    }

    pub fn device_name(self, device: i32) -> Result<String> {
        let mut name = [0; 256];
        // SAFETY: the buffer is larger than the capacity given.
        self.ok(unsafe { self.cuDeviceGetName(name.as_mut_ptr(), 255, device) })?;
        Ok(CStr::from_bytes_until_nul(&name)?.to_string_lossy().into())
    }

    /// Makes the device's primary context current on this thread. The context is never released.
    pub fn enter(self, device: i32) -> Result<()> {
        let context = self.get(|context| self.cuDevicePrimaryCtxRetain(context, device))?;
        self.ok(self.cuCtxSetCurrent(context))
    }

    /// Sets `size` bytes of device memory to `byte`, and waits until that is done.
    pub fn fill(self, address: usize, size: usize, byte: u8) -> Result<()> {
        self.ok(self.cuMemsetD8_v2(address, byte, size))?;
        self.ok(self.cuCtxSynchronize())
    }

    /// Whether each of `size` bytes of device memory is `byte`.
    pub fn holds_only(self, address: usize, size: usize, byte: u8) -> Result<bool> {
        let mut copy = vec![!byte; size];
        // SAFETY: the vector has that size.
        self.ok(unsafe { self.cuMemcpyDtoH_v2(copy.as_mut_ptr(), address, size) })?;
        Ok(copy == vec![byte; size])
    }
}

/// The loaded `libgpumem.so.1`.
#[derive(Clone, Copy)]
pub struct Core(&'static Library);

impl Core {
    calls! {
        fn gpumem_version() -> *const c_char;
        fn gpumem_last_error() -> *const c_char;
        fn gpumem_is_intercepting() -> i32;
        fn gpumem_free_hook_add(hook: FreeHook, user: usize, flags: u32, id: &mut u64) -> Status;
        fn gpumem_free_hook_remove(id: u64) -> Status;
        fn gpumem_ipc_export(address: usize, handle: &mut IpcHandle) -> Status;
        fn gpumem_ipc_map(handle: &IpcHandle, device: i32, flags: u32, base: &mut usize, size: &mut usize) -> Status;
        fn gpumem_ipc_unmap(base: usize) -> Status;
        fn ncclMemAlloc(address: &mut usize, size: usize) -> Status;
        fn ncclMemFree(address: usize) -> Status;
        #[unsafe] fn gpumem_describe_settings(text: *mut u8, capacity: usize) -> Status;
    }

    pub fn load(layout: &Layout) -> Result<Core> {
        load(layout.library(CORE)?).map(Core)
    }

    pub fn version(self) -> Result<String> {
        // SAFETY: the library gives a static C string.
        Ok(unsafe { CStr::from_ptr(self.gpumem_version()?) }
            .to_string_lossy()
            .into())
    }

    /// Gives the message of this thread's last failure in the library.
    pub fn last_error(self) -> Result<String> {
        // SAFETY: the library gives a C string that lasts until this thread's next failure.
        Ok(unsafe { CStr::from_ptr(self.gpumem_last_error()?) }
            .to_string_lossy()
            .into())
    }

    /// Turns any status but success into an error with the library's message.
    pub fn ok(self, result: Result<Status>) -> Result<()> {
        match result? {
            Status(0) => Ok(()),
            _ => bail!("{}", self.last_error()?),
        }
    }

    /// Gives the library's settings, with one `NAME=value` on each line.
    pub fn settings(self) -> Result<String> {
        let mut text = vec![0; 1 << 16];
        // SAFETY: the vector has that capacity.
        self.ok(unsafe { self.gpumem_describe_settings(text.as_mut_ptr(), text.len()) })?;
        Ok(CStr::from_bytes_until_nul(&text)?.to_string_lossy().into())
    }
}
