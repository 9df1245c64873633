//! Tells whether the CPU can read an address, without touching it.

pub fn is_readable(address: usize) -> bool {
    // Moving no waiters only compares the word, and the kernel answers EFAULT where we would crash.
    let (word, operation) = (
        address & !3,
        libc::FUTEX_CMP_REQUEUE | libc::FUTEX_PRIVATE_FLAG,
    );
    // SAFETY: the call writes nothing and wakes nobody, whatever the address.
    let failed = unsafe { libc::syscall(libc::SYS_futex, word, operation, 0, 0usize, word, 0) } < 0;
    !failed || std::io::Error::last_os_error().raw_os_error() == Some(libc::EAGAIN)
}

#[cfg(test)]
mod tests {
    use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous};

    use super::*;

    #[test]
    fn reserved_addresses_are_not_readable() {
        // SAFETY: a new mapping at an address of the kernel's choice.
        let reserved = unsafe {
            mmap_anonymous(
                std::ptr::null_mut(),
                4096,
                ProtFlags::empty(),
                MapFlags::PRIVATE,
            )
        };
        assert!(!is_readable(reserved.unwrap() as usize));
        assert!(!is_readable(usize::MAX));
        for value in [0u32, 7] {
            assert!(is_readable(&raw const value as usize + 1));
        }
    }
}
