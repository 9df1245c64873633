//! Tells the handler of `cuMemGetAddressRange` whether UCX's hook has called it. The hook asks at
//! every free, where walking the stack would cost more than the free itself.

use std::cell::Cell;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::base::objects::{self, Library};
use crate::patch::Target;

/// A stub's frame lies within this many bytes of the stack pointer that it calls with.
const LARGEST_STUB_FRAME: usize = 256;

static ONWARD: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    /// Where the call returns to, and where that returns to if it is a stub with a frame.
    static RETURNS: Cell<[usize; 2]> = const { Cell::new([0; 2]) };
}

/// Has the target's calls note their caller first. It serves one target, of three arguments.
pub fn follow(target: &mut Target) {
    ONWARD.store(target.handler, Relaxed);
    target.handler = enter as *const () as usize;
}

/// Adds the return address, the frame pointer and the stack pointer to the arguments.
#[unsafe(naked)]
extern "C" fn enter() {
    #[cfg(target_arch = "x86_64")]
    std::arch::naked_asm!("endbr64", "mov rcx, [rsp]", "mov r8, rbp", "mov r9, rsp", "jmp {}", sym note);
    #[cfg(target_arch = "aarch64")]
    std::arch::naked_asm!("bti c", "mov x3, x30", "mov x4, x29", "mov x5, sp", "b {}", sym note);
}

extern "C" fn note(a: usize, b: usize, c: usize, from: usize, frame: usize, stack: usize) -> i32 {
    let is_on_stack = frame.wrapping_sub(stack) < LARGEST_STUB_FRAME && frame.is_multiple_of(8);
    // SAFETY: the word lies just above this call's frame, in its callers' part of the stack.
    let outer = is_on_stack.then(|| unsafe { (frame as *const usize).add(1).read_volatile() });
    RETURNS.set([from, outer.unwrap_or(0)]);
    type Handler = extern "C" fn(usize, usize, usize) -> i32;
    // SAFETY: `follow` stored the target's handler, whose arguments are these three words.
    unsafe { std::mem::transmute::<usize, Handler>(ONWARD.load(Relaxed))(a, b, c) }
}

/// Whether the call that is being handled comes from UCX's hooks on allocations and frees.
pub fn is_ucx_hook() -> bool {
    let [from, outer] = RETURNS.get();
    // SAFETY: each is a return address of this call, or in no library.
    let library_at = |code| unsafe { objects::library_at(code) };
    match library_at(from) {
        Some(Library::Relay) => library_at(outer) == Some(Library::UcxHooks),
        library => library == Some(Library::UcxHooks),
    }
}
