//! Calls into the driver, and the processes that tests run in.

pub use gpumem_sim::control::*;
pub use gpumem_sim_common::status::*;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

pub const MIB: usize = 1 << 20;
pub const DESCRIPTOR: u32 = 1;
pub const FABRIC: u32 = 8;
const ROLE: &str = "SIM_TEST_ROLE";

/// An argument, as a register holds it.
pub trait Word {
    fn word(self) -> usize;
}

macro_rules! words {
    ($($type:ty),*) => {$(impl Word for $type {
        fn word(self) -> usize {
            self as usize
        }
    })*};
}
words!(i32, u32, usize);

impl<T: ?Sized> Word for &T {
    fn word(self) -> usize {
        std::ptr::from_ref(self).cast::<u8>() as usize
    }
}

impl<T> Word for &mut T {
    fn word(self) -> usize {
        std::ptr::from_mut(self) as usize
    }
}

/// The address of an exported function.
macro_rules! symbol {
    ($name:ident) => {{
        unsafe extern "C" {
            safe fn $name();
        }
        $name as *const u8
    }};
}

/// Calls an entry point whose arguments are all integers or pointers, and gives its code.
macro_rules! cu {
    ($name:ident($($arg:expr),*)) => {{
        // SAFETY: the test passes the arguments that the entry point takes.
        let function = unsafe {
            std::mem::transmute::<*const u8, extern "C" fn($(cu!(@type $arg)),*) -> Code>(symbol!($name))
        };
        function($(Word::word($arg)),*)
    }};
    (@type $_:expr) => { usize };
}

macro_rules! ok {
    ($($call:tt)*) => { assert_eq!(cu!($($call)*), 0, "{}", stringify!($($call)*)) };
}

/// Calls an entry point whose first argument is its result.
macro_rules! get {
    ($name:ident($($arg:expr),*)) => {{
        let mut result = 0usize;
        ok!($name(&mut result $(, $arg)*));
        result
    }};
}

/// Which process of its test this is; empty in the test runner.
pub fn role() -> String {
    std::env::var(ROLE).unwrap_or_default()
}

/// Runs the current test again in a new process.
pub fn spawn(role: &str, settings: &[(&str, &str)]) -> Child {
    let test = std::thread::current().name().unwrap().to_owned();
    let mut command = Command::new(std::env::current_exe().unwrap());
    if self::role().is_empty() {
        command
            .env_remove("GPUMEM_SIM_NODE")
            .env_remove("CUDA_VISIBLE_DEVICES");
    }
    command
        .args([&test, "--exact", "--nocapture"])
        .env(ROLE, role)
        .envs(settings.iter().copied());
    let end_a_hang = || {
        // SAFETY: `alarm` is async-signal-safe, and its timer outlasts `exec`.
        unsafe { libc::alarm(120) };
        Ok(())
    };
    // SAFETY: as above.
    unsafe { command.pre_exec(end_a_hang) };
    command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap()
}

pub fn join(child: Child) {
    let output = child.wait_with_output().unwrap();
    let report = String::from_utf8_lossy(&output.stdout);
    assert!(
        output.status.success() && report.contains("1 passed"),
        "{report}"
    );
}

/// Runs `body` in a new process, with device 0's primary context current.
pub fn on_gpu(settings: &[(&str, &str)], body: impl FnOnce()) {
    if role().is_empty() {
        return join(spawn("main", settings));
    }
    ok!(cuInit(0));
    use_device(0);
    body();
}

pub fn use_device(device: i32) -> usize {
    let context = get!(cuDevicePrimaryCtxRetain(device));
    ok!(cuCtxSetCurrent(context));
    context
}

pub fn counts() -> gpumem_sim_counts_t {
    let mut counts = gpumem_sim_counts_t::default();
    assert_eq!(gpumem_sim_counts(Some(&mut counts)), 0);
    counts
}

pub fn used() -> usize {
    let mut total = 0usize;
    let free = get!(cuMemGetInfo_v2(&mut total));
    total - free
}

pub fn byte_at(address: usize) -> u8 {
    get!(cuMemcpyDtoH_v2(address, 1)) as u8
}

/// The memory type, or 0 for an address that the driver does not know.
pub fn memory_type(address: usize) -> u32 {
    let mut found = 9u32;
    ok!(cuPointerGetAttributes(1, &2u32, &(&raw mut found), address));
    found
}

/// A `CUmemAllocationProp` or `CUmemPoolProps` for device 0.
pub fn properties(handle_types: u32) -> [u32; 22] {
    std::array::from_fn(|index| *[1, handle_types, 1].get(index).unwrap_or(&0))
}

pub fn grant(address: usize, size: usize, device: u32) -> Code {
    cu!(cuMemSetAccess(address, size, &[1, device, 3], 1))
}

/// Maps an allocation for device 0, and releases its handle.
pub fn map(handle: usize, size: usize) -> usize {
    let address = get!(cuMemAddressReserve(size, 0, 0, 0));
    ok!(cuMemMap(address, size, 0, handle, 0));
    ok!(cuMemRelease(handle));
    assert_eq!(grant(address, size, 0), 0);
    address
}

pub fn hold(stream: usize) -> u64 {
    let mut ticket = 0;
    assert_eq!(gpumem_sim_hold(stream as *mut _, Some(&mut ticket)), 0);
    ticket
}
