//! Loading `libcuda.so.1` on first use, and calling into it by exact symbol name.

use std::cell::Cell;
use std::ffi::CStr;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::base::error::{Error, Result, retry_once};
use crate::base::process::OnDrop;
use crate::base::symbols::Library;

const SONAME: &CStr = c"libcuda.so.1";

/// Gives the driver, and loads it at the first call. A failure to load lasts for the life of the process.
pub fn library() -> Result<Library> {
    static DRIVER: OnceLock<Result<Library, String>> = OnceLock::new();
    // The load is outside the cell, for which a constructor that holds the loader's lock may be waiting.
    let loaded = match DRIVER.get() {
        Some(loaded) => loaded,
        None => {
            let loaded = Library::load(SONAME);
            DRIVER.get_or_init(|| loaded)
        }
    };
    loaded
        .clone()
        .map_err(|why| Error::NoDevice(format!("no NVIDIA driver: {why}")))
}

pub fn library_if_loaded() -> Option<Library> {
    Library::if_loaded(SONAME)
}

/// One entry point's address.
pub struct EntryPoint {
    name: &'static str,
    address: AtomicUsize,
}

impl EntryPoint {
    /// Declares the entry point `name`, which must end with a NUL.
    pub const fn new(name: &'static str) -> EntryPoint {
        EntryPoint {
            name,
            address: AtomicUsize::new(UNRESOLVED),
        }
    }

    #[inline]
    pub fn address(&self) -> Result<usize> {
        match self.address.load(Relaxed) {
            UNRESOLVED | ABSENT => self.resolve(),
            address => Ok(address),
        }
    }

    fn name(&self) -> &CStr {
        CStr::from_bytes_with_nul(self.name.as_bytes()).unwrap_or_default()
    }

    fn look_up_in(&self, driver: Library) {
        if self.address.load(Relaxed) == UNRESOLVED {
            self.address
                .store(driver.symbol(self.name()).unwrap_or(ABSENT), Relaxed);
        }
    }

    #[cold]
    fn resolve(&self) -> Result<usize> {
        self.look_up_in(library()?);
        match self.address.load(Relaxed) {
            ABSENT => Err(Error::Unsupported(format!(
                "this driver has no {}",
                self.name().to_string_lossy()
            ))),
            address => Ok(address),
        }
    }
}

const UNRESOLVED: usize = 0;
const ABSENT: usize = 1;

/// Looks up every declared entry point now. `dlsym` takes the loader's lock, which must never be
/// wanted under one of ours: a library's constructor holds it, and may call CUDA.
pub fn resolve_all(driver: Library) {
    unsafe extern "C" {
        static __start_gpumem_entries: u8;
        static __stop_gpumem_entries: u8;
    }
    let (start, stop) = (
        &raw const __start_gpumem_entries,
        &raw const __stop_gpumem_entries,
    );
    let count = (stop as usize - start as usize) / size_of::<EntryPoint>();
    // SAFETY: the linker puts these symbols around the section, which holds only `EntryPoint` statics.
    let entries = unsafe { std::slice::from_raw_parts(start.cast::<EntryPoint>(), count) };
    entries.iter().for_each(|entry| entry.look_up_in(driver));
}

std::arch::global_asm!(
    ".hidden __start_gpumem_entries",
    ".hidden __stop_gpumem_entries"
);

thread_local! {
    static UNOBSERVED: Cell<bool> = const { Cell::new(false) };
}

/// This thread's flag that hides its driver calls from the interception. Finding the flag costs a call.
#[derive(Clone, Copy)]
pub struct Unobserved(*const Cell<bool>);

impl Unobserved {
    #[inline(always)]
    pub fn of_this_thread() -> Unobserved {
        Unobserved(UNOBSERVED.with(std::ptr::from_ref))
    }

    #[inline(always)]
    fn flag(&self) -> &Cell<bool> {
        // SAFETY: the cell has no destructor, so it lasts as long as its thread, which `self`
        // cannot leave.
        unsafe { &*self.0 }
    }

    #[inline(always)]
    pub fn is_on(self) -> bool {
        self.flag().get()
    }

    /// Runs `call` with the flag set.
    #[inline(always)]
    pub fn during<T>(self, call: impl FnOnce() -> T) -> T {
        let outer = self.flag().replace(true);
        let _restore = OnDrop(|| self.flag().set(outer));
        call()
    }
}

/// Runs `call` with this thread's driver calls hidden from the interception.
#[inline]
pub fn unobserved<T>(call: impl FnOnce() -> T) -> T {
    Unobserved::of_this_thread().during(call)
}

/// Runs `call` as the program's own: the interception sees it.
#[inline]
pub fn observed<T>(call: impl FnOnce() -> T) -> T {
    call()
}

/// Declares driver entry points as functions that return `Result<()>`.
///
/// Writing `fn` asserts that the signature matches `cuda.h` and that no argument can break the
/// host's memory safety; write `unsafe fn` where that depends on the caller. The first word says
/// whether the interception sees the calls: `unobserved` for gpumem's own work.
macro_rules! entry_points {
    ($mode:ident;) => {};
    ($mode:ident; $vis:vis fn $name:ident($($arg:ident: $type:ty),* $(,)?); $($rest:tt)*) => {
        $crate::driver::loader::entry_points!(@one $mode [$vis] $name($($arg: $type),*));
        $crate::driver::loader::entry_points!($mode; $($rest)*);
    };
    ($mode:ident; $vis:vis unsafe fn $name:ident($($arg:ident: $type:ty),* $(,)?); $($rest:tt)*) => {
        $crate::driver::loader::entry_points!(@one $mode [$vis unsafe] $name($($arg: $type),*));
        $crate::driver::loader::entry_points!($mode; $($rest)*);
    };
    (@one $mode:ident [$($qualifier:tt)*] $name:ident($($arg:ident: $type:ty),*)) => {
        #[allow(non_snake_case, clippy::too_many_arguments)]
        #[inline]
        $($qualifier)* fn $name($($arg: $type),*) -> $crate::base::error::Result<()> {
            use $crate::driver::loader::{EntryPoint, $mode};
            #[unsafe(link_section = "gpumem_entries")]
            static ENTRY: EntryPoint = EntryPoint::new(concat!(stringify!($name), "\0"));
            type Function = unsafe extern "C" fn($($type),*) -> i32;
            let address = ENTRY.address()?;
            // SAFETY: the declaration vouches for the signature and the arguments.
            match $mode(|| unsafe { std::mem::transmute::<usize, Function>(address)($($arg),*) }) {
                0 => Ok(()),
                code => Err($crate::base::error::Error::Driver { call: stringify!($name), code }),
            }
        }
    };
}
pub(crate) use entry_points;

/// The value that `call` writes through its first argument.
#[inline]
pub fn output<T: Default>(call: impl FnOnce(&mut T) -> Result<()>) -> Result<T> {
    let mut value = T::default();
    call(&mut value)?;
    Ok(value)
}

/// Runs a release in `Drop`. What fails there is lost for good, so it gets a second try.
pub fn release_with_retry(release: impl FnMut() -> Result<()>) {
    log_failed_release(retry_once(release));
}

/// Logs a failed release where nobody can take the error, as in `Drop`, unless the driver has shut down.
pub fn log_failed_release(result: Result<()>) {
    match result {
        Err(error) if error.driver_code() != Some(super::sys::CUDA_ERROR_DEINITIALIZED) => {
            log::warn!("could not give a resource back: {error}");
        }
        _ => {}
    }
}
