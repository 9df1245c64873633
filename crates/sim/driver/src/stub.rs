//! The macros that give each entry point its exported stub, and the data that the stubs' code uses.

use std::sync::atomic::{AtomicBool, AtomicU64};

/// The most bytes in a stub. The other shapes follow each stub at this distance, and then its wrapper.
pub const STUB_BYTES: usize = 96;

pub static WRAPPED_CALLS: AtomicU64 = AtomicU64::new(0);
pub static STARTS_WITH_FRAME: AtomicBool = AtomicBool::new(true);
pub static PROFILED_CALLS: AtomicU64 = AtomicU64::new(0);
/// The real stubs compare a word like this with a marker that means "shut down".
pub static SHUTDOWN_WORD: AtomicU64 = AtomicU64::new(0);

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
                $crate::stub::PROFILED_CALLS.fetch_add(1, SeqCst);
                function_in(&ENTRY.behind_profiler)($($arg),*)
            }

            #[unsafe(no_mangle)]
            #[unsafe(naked)]
            extern "C" fn $name($($arg: $type),*) -> Code {
                #[cfg(target_arch = "x86_64")]
                std::arch::naked_asm!(
                    include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/src/stub_x86_64.s")),
                    shutdown = sym $crate::stub::SHUTDOWN_WORD,
                    slot = sym SLOT,
                    size = const $crate::stub::STUB_BYTES,
                    wrapped = sym $crate::stub::WRAPPED_CALLS,
                    starts_with_frame = sym $crate::stub::STARTS_WITH_FRAME,
                    arguments = const <[&str]>::len(&[$(stringify!($arg)),*]),
                    words = const $crate::stub::stack_words(&[$(size_of::<$type>()),*]),
                );
                #[cfg(target_arch = "aarch64")]
                std::arch::naked_asm!(
                    include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/src/stub_aarch64.s")),
                    shutdown = sym $crate::stub::SHUTDOWN_WORD,
                    slot = sym SLOT,
                    size = const $crate::stub::STUB_BYTES,
                    wrapped = sym $crate::stub::WRAPPED_CALLS,
                    copied = const $crate::stub::copied_bytes(&[$(size_of::<$type>()),*]),
                );
            }
        }
    };
}
