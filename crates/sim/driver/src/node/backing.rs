//! The host memory that stands in for device pages.

use gpumem_sim_common::settings::PAGE;
use std::sync::OnceLock;

/// Opens or closes whole pages to this process. Only those that it holds are open, or a tool that
/// scans memory, such as valgrind's leak check, would make every device page take host memory.
pub fn expose(address: usize, size: usize, open: bool) -> bool {
    let protection = if open {
        libc::PROT_READ | libc::PROT_WRITE
    } else {
        libc::PROT_NONE
    };
    // SAFETY: callers pass device pages, which no Rust reference points into.
    unsafe { libc::mprotect(address as *mut _, size, protection) == 0 }
}

/// Makes whole open pages read as zero, and gives their host memory back.
pub fn discard(address: usize, size: usize) {
    // qemu-user reports success for the advice and does nothing, so the first use tries it out.
    static REMOVAL_WORKS: OnceLock<bool> = OnceLock::new();
    let start = address as *mut u8;
    // SAFETY: callers pass device pages, which no Rust reference points into.
    unsafe {
        let remove = |size| libc::madvise(start.cast(), size, libc::MADV_REMOVE) == 0;
        let removal_works = *REMOVAL_WORKS.get_or_init(|| {
            start.write_volatile(1);
            remove(PAGE) && start.read_volatile() == 0
        });
        if !(removal_works && remove(size)) {
            (0..size)
                .step_by(PAGE)
                .for_each(|offset| zero_if_touched(start.add(offset)));
        }
    }
}

/// Zeroes a device page, unless nobody has touched it: writing would then make it take host memory.
///
/// # Safety
/// `page` is an open device page.
unsafe fn zero_if_touched(page: *mut u8) {
    // This has room for the smallest host pages.
    let mut resident = [0u8; PAGE / 4096];
    // SAFETY: the page is mapped and writable, and `resident` has a byte for each host page.
    unsafe {
        let known = libc::mincore(page.cast(), PAGE, resident.as_mut_ptr()) == 0;
        if !known || resident.iter().any(|flags| flags & 1 != 0) {
            page.write_bytes(0, PAGE);
        }
    }
}
