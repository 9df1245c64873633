//! Exported entry points: their stubs and slots, call counts and injected failures.

use gpumem_sim_common::status::*;
use std::sync::atomic::{AtomicPtr, AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, PoisonError};

/// One exported symbol.
pub struct Entry {
    pub name: &'static str,
    /// The CUDA version that introduced the symbol.
    pub since: i32,
    pub stub: *const (),
    pub implementation: *const (),
    /// The slot through which the stub calls.
    pub slot: &'static AtomicPtr<()>,
    /// A profiler's wrapper, which counts the call and then calls `behind_profiler`.
    pub profiler: *const (),
    pub behind_profiler: AtomicPtr<()>,
    pub calls: AtomicU64,
}

// SAFETY: the raw pointers are addresses of functions.
unsafe impl Sync for Entry {}

impl Entry {
    pub fn per_thread_stream(&self) -> bool {
        self.name.ends_with("_ptsz") || self.name.ends_with("_ptds")
    }

    /// The name by which `cuGetProcAddress` knows the entry point.
    pub fn base_name(&self) -> &'static str {
        self.name.split('_').next().unwrap_or(self.name)
    }

    pub fn call<A: Access>(&self, body: impl FnOnce(&mut A) -> Status) -> Code {
        self.calls.fetch_add(1, Relaxed);
        guard(|| {
            self.injected_failure()?;
            body(&mut A::enter(self)?)
        })
    }

    fn injected_failure(&self) -> Status {
        if CALLS_UNTIL_FAILURE.load(Relaxed) == 0 {
            return Ok(());
        }
        let failure = failure();
        let counts = match failure.name {
            Some(name) => name == self.name,
            None => !self.name.starts_with("cuGet"),
        };
        let step = |left: u64| left.checked_sub(1);
        let due = counts && CALLS_UNTIL_FAILURE.fetch_update(Relaxed, Relaxed, step) == Ok(1);
        ensure(!due, failure.code)
    }
}

/// The first parameter of an entry point's body: what must hold for it to run.
pub trait Access: Sized {
    fn enter(entry: &Entry) -> Status<Self>;
}

/// The access of the calls that work before `cuInit`.
pub struct AnyTime;

impl Access for AnyTime {
    fn enter(_: &Entry) -> Status<Self> {
        Ok(Self)
    }
}

pub struct Failure {
    pub name: Option<&'static str>,
    pub code: Code,
}

/// The number of calls until the armed failure, or 0 while none is armed.
pub static CALLS_UNTIL_FAILURE: AtomicU64 = AtomicU64::new(0);
pub static PROFILED_CALLS: AtomicU64 = AtomicU64::new(0);
/// The real stubs compare a word like this with a marker that means "shut down".
pub static SHUTDOWN_WORD: AtomicU64 = AtomicU64::new(0);

pub fn failure() -> MutexGuard<'static, Failure> {
    static FAILURE: Mutex<Failure> = Mutex::new(Failure {
        name: None,
        code: 0,
    });
    FAILURE.lock().unwrap_or_else(PoisonError::into_inner)
}

/// How many 8-byte words System V passes on the stack, given the sizes of the arguments.
#[cfg(target_arch = "x86_64")]
pub const fn stack_words(mut sizes: &[usize]) -> usize {
    let (mut integers, mut words) = (0usize, 0);
    while let [size, rest @ ..] = sizes {
        if *size > 16 {
            words += size.div_ceil(8);
        } else {
            integers += 1;
        }
        sizes = rest;
    }
    words + integers.saturating_sub(6)
}

/// The size of the second argument, if the Arm ABI passes it by reference.
#[cfg(target_arch = "aarch64")]
pub const fn copied_bytes(sizes: &[usize]) -> usize {
    match sizes {
        [_, size, ..] if *size > 16 => *size,
        _ => 0,
    }
}

/// Defines functions, exports each under every `name = version that introduced it`, and lists them
/// in the module's `ENTRIES`.
macro_rules! entry_points {
    ($(
        $(#[export($($name:ident = $since:literal),+ $(,)?)])+
        fn $function:ident $parameters:tt -> Status $body:block
    )*) => {
        $(
            #[allow(clippy::too_many_arguments)]
            fn $function $parameters -> Status $body
            $($(export!($name, $since, $function $parameters);)+)+
        )*
        pub static ENTRIES: &[&$crate::entry::Entry] = &[$($($(&$name::ENTRY,)+)+)*];
    };
}

macro_rules! export {
    ($name:ident, $since:literal, $function:ident($_:tt: &mut $access:ty $(, $arg:ident: $type:ty)* $(,)?)) => {
        #[allow(non_snake_case, clippy::too_many_arguments)]
        mod $name {
            use super::*;
            use std::sync::atomic::{AtomicPtr, AtomicU64, Ordering::SeqCst};
            use $crate::entry::Entry;

            static SLOT: AtomicPtr<()> = AtomicPtr::new(implementation as *mut ());
            pub static ENTRY: Entry = Entry {
                name: stringify!($name),
                since: $since,
                stub: $name as *const (),
                implementation: implementation as *const (),
                slot: &SLOT,
                profiler: profiler as *const (),
                behind_profiler: AtomicPtr::new(implementation as *mut ()),
                calls: AtomicU64::new(0),
            };

            extern "C" fn implementation($($arg: $type),*) -> Code {
                ENTRY.call::<$access>(|access| super::$function(access $(, $arg)*))
            }

            fn function_in(slot: &AtomicPtr<()>) -> extern "C" fn($($type),*) -> Code {
                // SAFETY: a slot only ever holds a function with its entry's signature.
                unsafe { std::mem::transmute::<*mut (), extern "C" fn($($type),*) -> Code>(slot.load(SeqCst)) }
            }

            extern "C" fn profiler($($arg: $type),*) -> Code {
                $crate::entry::PROFILED_CALLS.fetch_add(1, SeqCst);
                function_in(&ENTRY.behind_profiler)($($arg),*)
            }

            #[unsafe(no_mangle)]
            #[unsafe(naked)]
            extern "C" fn $name($($arg: $type),*) -> Code {
                #[cfg(target_arch = "x86_64")]
                std::arch::naked_asm!(
                    include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/src/stub_x86_64.s")),
                    shutdown = sym $crate::entry::SHUTDOWN_WORD,
                    slot = sym SLOT,
                    size = const $crate::patch::STUB_BYTES,
                    wrapped = sym $crate::patch::WRAPPED_CALLS,
                    starts_with_frame = sym $crate::patch::STARTS_WITH_FRAME,
                    arguments = const <[&str]>::len(&[$(stringify!($arg)),*]),
                    words = const $crate::entry::stack_words(&[$(size_of::<$type>()),*]),
                );
                #[cfg(target_arch = "aarch64")]
                std::arch::naked_asm!(
                    include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/src/stub_aarch64.s")),
                    shutdown = sym $crate::entry::SHUTDOWN_WORD,
                    slot = sym SLOT,
                    size = const $crate::patch::STUB_BYTES,
                    wrapped = sym $crate::patch::WRAPPED_CALLS,
                    copied = const $crate::entry::copied_bytes(&[$(size_of::<$type>()),*]),
                );
            }
        }
    };
}
