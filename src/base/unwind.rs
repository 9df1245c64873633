//! Walks this thread's native stack by the libraries' `.eh_frame`, so no frame pointers are needed.
//!
//! The C library's unwinder parses each frame's rule again at every call, and follows a wrong rule
//! into a crash. `framehop` caches the rules, and reads the stack only through us.

use std::ops::{ControlFlow, Range};

use framehop::{ExplicitModuleSectionInfo, FrameAddress, Module, Unwinder as _};

use super::libraries::Library;
use super::readable::is_readable;

/// Each of `framehop`'s caches has about 500 places, in which a deep stack collides with itself.
const CACHES: usize = 16;
/// Under `ulimit -s unlimited` the main thread's stack is said to reach down to the next mapping,
/// and a coroutine's stack may later be put in between.
const MAX_STACK_BYTES: u64 = 1 << 30;

type Registers = framehop::UnwindRegsNative;

#[derive(Clone, Copy)]
pub struct Frame {
    /// The frame's library, as an index into [`Unwinder::libraries`].
    pub library: usize,
    /// An address within the call instruction.
    pub call: usize,
    /// The return address, as the library's file has it.
    pub offset: u64,
}

#[derive(Default)]
pub struct Unwinder {
    /// The loaded libraries, in order of address.
    pub libraries: Vec<Library>,
    tables: framehop::UnwinderNative<&'static [u8], framehop::MayAllocateDuringUnwind>,
    caches: Vec<framehop::CacheNative<framehop::MayAllocateDuringUnwind>>,
}

impl Unwinder {
    /// Replaces the libraries, which must be in order of address. They must be up to date before each walk.
    pub fn set_libraries(&mut self, libraries: Vec<Library>) {
        self.caches.resize_with(CACHES, Default::default);
        self.tables = Default::default();
        for module in libraries.iter().filter_map(module) {
            self.tables.add_module(module);
        }
        self.libraries = libraries;
    }

    /// Shows `visit` up to `most` frames, innermost first.
    #[inline(never)]
    pub fn walk(&mut self, most: usize, mut visit: impl FnMut(Frame) -> ControlFlow<()>) {
        let (here, mut registers) = registers(self.tables.max_known_code_address());
        let (bottom, stack) = (registers.sp(), thread_stack());
        let mut readable_page = None;
        let mut read = |address: u64| {
            let is_safe = match stack.contains(&bottom) {
                true => bottom <= address && address <= stack.end - 8,
                false => is_readable_word(address, &mut readable_page),
            };
            // SAFETY: the word is in the part of the thread's stack that is in use, or is readable.
            is_safe
                .then(|| unsafe { (address as *const u64).read_unaligned() })
                .ok_or(())
        };
        let (mut address, mut index) = (FrameAddress::from_instruction_pointer(here), 0);
        for _ in 0..most {
            let Some(cache) = self.caches.get_mut(address.address() as usize % CACHES) else {
                return;
            };
            let next = self
                .tables
                .unwind_frame(address, &mut registers, cache, &mut read);
            let Some(next) = next
                .ok()
                .flatten()
                .and_then(FrameAddress::from_return_address)
            else {
                return;
            };
            address = next;
            let call = address.address_for_lookup() as usize;
            if !self.libraries[index].range.contains(&call) {
                index = self
                    .libraries
                    .partition_point(|library| library.range.end <= call);
            }
            let Some(library) = (self.libraries.get(index)).filter(|it| it.range.contains(&call))
            else {
                // Code that was made at run time is stepped over by its frame pointer, if it has one.
                index = 0;
                continue;
            };
            let frame = Frame {
                library: index,
                call,
                offset: address.address() - library.bias as u64,
            };
            if visit(frame).is_break() {
                return;
            }
        }
    }
}

fn module(library: &Library) -> Option<Module<&'static [u8]>> {
    let [index, rules] = library.frame_tables.clone()?;
    // SAFETY: the tables are read only for code that is on this thread's stack, which is loaded,
    // and the list of libraries is brought up to date before each walk.
    let bytes = |range: &Range<usize>| unsafe {
        std::slice::from_raw_parts(range.start as *const u8, range.len())
    };
    let wide = |range: &Range<usize>| range.start as u64..range.end as u64;
    let start = library.range.start as u64;
    let sections = ExplicitModuleSectionInfo {
        base_svma: start,
        eh_frame_hdr: Some(bytes(&index)),
        eh_frame_hdr_svma: Some(wide(&index)),
        eh_frame: Some(bytes(&rules)),
        eh_frame_svma: Some(wide(&rules)),
        ..Default::default()
    };
    Some(Module::new(
        String::new(),
        wide(&library.range),
        start,
        sections,
    ))
}

#[cfg(target_arch = "x86_64")]
#[inline(always)]
fn registers(_highest_code: u64) -> (u64, Registers) {
    let (ip, sp, bp);
    // SAFETY: this only copies registers.
    unsafe {
        std::arch::asm!("mov rdx, rbp", "mov rcx, rsp", "lea rax, [rip]", out("rax") ip, out("rcx") sp, out("rdx") bp);
    }
    (ip, Registers::new(ip, sp, bp))
}

#[cfg(target_arch = "aarch64")]
#[inline(always)]
fn registers(highest_code: u64) -> (u64, Registers) {
    let (pc, sp, fp, lr);
    // SAFETY: this only copies registers.
    unsafe {
        std::arch::asm!(
            "mov x1, sp", "mov x2, x29", "mov x3, x30", "adr x0, .",
            out("x0") pc, out("x1") sp, out("x2") fp, out("x3") lr,
        );
    }
    let signature = framehop::aarch64::PtrAuthMask::from_max_known_address(highest_code);
    (pc, Registers::new_with_ptr_auth_mask(signature, lr, sp, fp))
}

fn thread_stack() -> Range<u64> {
    thread_local! {
        // SAFETY: the attributes are used only once the C library has filled them in.
        static STACK: (u64, u64) = unsafe {
            let (mut attributes, mut start, mut size) = (std::mem::zeroed(), std::ptr::null_mut(), 0);
            if libc::pthread_getattr_np(libc::pthread_self(), &mut attributes) == 0 {
                libc::pthread_attr_getstack(&attributes, &mut start, &mut size);
                libc::pthread_attr_destroy(&mut attributes);
            }
            (start as u64, start as u64 + size as u64)
        };
    }
    STACK.with(|&(start, end)| start.max(end.saturating_sub(MAX_STACK_BYTES))..end)
}

/// Whether a word outside the thread's stack can be read. A coroutine's stack has no known end, so this asks
/// the kernel about each page.
#[cold]
fn is_readable_word(address: u64, last_page: &mut Option<u64>) -> bool {
    const SMALLEST_PAGE: u64 = 4096;
    let page = Some(address / SMALLEST_PAGE);
    let is_safe =
        address.is_multiple_of(8) && (*last_page == page || is_readable(address as usize));
    if is_safe {
        *last_page = page;
    }
    is_safe
}
