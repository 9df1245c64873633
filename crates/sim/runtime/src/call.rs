//! One call of the runtime: its way to the driver, its context and the thread's last error.

use gpumem_sim_common::status::*;
use std::cell::Cell;
use std::ffi::{CString, c_char};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};

/// The oldest driver that the simulator can be.
const BASE_VERSION: i32 = 12000;
const PER_THREAD_STREAM_FLAG: u64 = 2;

type GetProcAddress = extern "C" fn(*const c_char, &mut usize, i32, u64, usize) -> Code;

thread_local! {
    pub static LAST_ERROR: Cell<Code> = const { Cell::new(0) };
}

static UNLOADING: AtomicBool = AtomicBool::new(false);

/// Calls the driver function of that name, in its CUDA 12.0 form unless `name @ version` says.
macro_rules! driver {
    ($call:expr, $name:ident $(@ $version:literal)? ($($arg:expr),*)) => {{
        static ADDRESSES: [std::sync::atomic::AtomicUsize; 2] = [const { std::sync::atomic::AtomicUsize::new(0) }; 2];
        $call.resolve(stringify!($name), None $(.or(Some($version)))?, &ADDRESSES).and_then(|address| {
            // SAFETY: each use passes the arguments that the driver's function takes.
            let function: extern "C" fn($(inferred!($arg)),*) -> Code = unsafe { std::mem::transmute(address) };
            let code = function($($arg),*);
            ensure(code == 0, code)
        })
    }};
}

macro_rules! inferred {
    ($_:expr) => {
        _
    };
}

/// Defines functions, and exports each under the names given.
macro_rules! entry_points {
    ($(#[export($($name:ident),+)] fn $function:ident $parameters:tt -> Status $body:block)*) => {$(
        #[allow(clippy::too_many_arguments)]
        fn $function $parameters -> Status $body
        $(export!($name, $function $parameters);)+
    )*};
}

macro_rules! export {
    ($name:ident, $function:ident($_:tt: Call $(, $arg:ident: $type:ty)* $(,)?)) => {
        #[unsafe(no_mangle)]
        extern "C" fn $name($($arg: $type),*) -> Code {
            Call::run(stringify!($name), |call| $function(call $(, $arg)*))
        }
    };
}

/// Exports calls that need a context and then hand their arguments to one driver function.
macro_rules! forward {
    ($($($name:ident),+ => $target:ident $parameters:tt $(since $version:literal)?;)*) => {
        $(forward!(@each [$($name)+] [$target $(@ $version)?] $parameters);)*
    };
    (@each [$($name:ident)+] $target:tt $parameters:tt) => {
        $(forward!(@one $name $target $parameters);)+
    };
    (@one $name:ident [$($target:tt)+] ($($arg:ident: $type:ty),*)) => {
        #[unsafe(no_mangle)]
        extern "C" fn $name($($arg: $type),*) -> Code {
            Call::run(stringify!($name), |call| driver!(call.with_context()?, $($target)+($($arg),*)))
        }
    };
}

#[derive(Clone, Copy)]
pub struct Call {
    per_thread_stream: bool,
}

impl Call {
    pub fn run(name: &str, body: impl FnOnce(Self) -> Status) -> Code {
        let call = Self {
            per_thread_stream: name.ends_with("_ptsz") || name.ends_with("_ptds"),
        };
        let code = guard(|| {
            ensure(!UNLOADING.load(SeqCst), DEINITIALIZED)?;
            body(call)
        });
        if code != 0 && code != NOT_READY {
            LAST_ERROR.set(code);
        }
        code
    }

    pub fn resolve(
        self,
        name: &str,
        version: Option<i32>,
        known: &[AtomicUsize; 2],
    ) -> Status<*const ()> {
        let known = &known[usize::from(self.per_thread_stream)];
        let mut address = known.load(SeqCst);
        if address == 0 {
            let name = CString::new(name).map_err(|_| INVALID_VALUE)?;
            let flags = if self.per_thread_stream {
                PER_THREAD_STREAM_FLAG
            } else {
                0
            };
            get_proc_address()?(
                name.as_ptr(),
                &mut address,
                version.unwrap_or(BASE_VERSION),
                flags,
                0,
            );
            ensure(address != 0, CALL_REQUIRES_NEWER_DRIVER)?;
            known.store(address, SeqCst);
        }
        Ok(address as *const ())
    }

    /// Initialises the driver, which makes no context.
    pub fn with_driver(self) -> Status<Self> {
        static READY: AtomicBool = AtomicBool::new(false);
        if !READY.load(SeqCst) {
            driver!(self, cuInit(0u32))?;
            if !READY.swap(true, SeqCst) {
                // SAFETY: the handler only stores to an atomic.
                unsafe { libc::atexit(note_unloading) };
            }
        }
        Ok(self)
    }

    /// Makes sure of a live context: the current one, or else the current device's primary.
    pub fn with_context(self) -> Status<Self> {
        match driver!(self.with_driver()?, cuCtxGetApiVersion(0usize, &mut 0u32)) {
            Err(INVALID_CONTEXT | CONTEXT_IS_DESTROYED) => self.select(self.device()?)?,
            outcome => outcome?,
        }
        Ok(self)
    }

    pub fn device(self) -> Status<i32> {
        let mut device = 0;
        match driver!(self.with_driver()?, cuCtxGetDevice(&mut device)) {
            Err(INVALID_CONTEXT) => Ok(0),
            outcome => outcome.map(|()| device),
        }
    }

    pub fn select(self, device: i32) -> Status {
        let context = self.primary(device)?;
        driver!(self, cuCtxSetCurrent(context))
    }

    /// The device's primary context. The runtime retains it once, and again after a reset.
    pub fn primary(self, device: i32) -> Status<usize> {
        use gpumem_sim_common::settings::MAX_DEVICES;
        static RETAINED: [AtomicUsize; MAX_DEVICES] = [const { AtomicUsize::new(0) }; MAX_DEVICES];
        let mut active = 0i32;
        driver!(
            self.with_driver()?,
            cuDevicePrimaryCtxGetState(device, &mut 0u32, &mut active)
        )?;
        let retained = &RETAINED[device as usize];
        let mut context = retained.load(SeqCst);
        if context == 0 || active == 0 {
            driver!(self, cuDevicePrimaryCtxRetain(&mut context, device))?;
            retained.store(context, SeqCst);
        }
        Ok(context)
    }
}

/// Shuts the runtime down, so that later exit handlers and destructors find it as they would the real one.
extern "C" fn note_unloading() {
    UNLOADING.store(true, SeqCst);
}

fn get_proc_address() -> Status<GetProcAddress> {
    static FUNCTION: OnceLock<Option<GetProcAddress>> = OnceLock::new();
    // SAFETY: the names are C strings, and the symbol is NULL or has this signature.
    let load = || unsafe {
        let driver = libc::dlopen(c"libcuda.so.1".as_ptr(), libc::RTLD_NOW).as_mut()?;
        let symbol = libc::dlsym(driver, c"cuGetProcAddress_v2".as_ptr());
        std::mem::transmute::<*mut libc::c_void, Option<GetProcAddress>>(symbol)
    };
    FUNCTION.get_or_init(load).ok_or(INSUFFICIENT_DRIVER)
}
