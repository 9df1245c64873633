//! System V shared memory that vanishes with its last user.
//!
//! Unlike a `memfd`, another process can attach it from a number alone: with no descriptor, no
//! socket and no ptrace right. Linux allows that even after the segment is marked for removal.

use std::io;
use std::ptr::null_mut;

pub struct Segment {
    pub id: i32,
    pub address: usize,
    pub size: usize,
}

impl Segment {
    /// Attaches the segment with this key, making it if need be. Follow with [`unlink`].
    pub fn open(key: libc::key_t, size: usize) -> io::Result<Self> {
        // SAFETY: takes no pointers.
        let id = unsafe { libc::shmget(key, size, libc::IPC_CREAT | libc::SHM_NORESERVE | 0o600) };
        if id < 0 {
            return Err(io::Error::last_os_error());
        }
        Self::attach(id).inspect_err(|_| unlink(id))
    }

    pub fn attach(id: i32) -> io::Result<Self> {
        let size = status(id).ok_or_else(io::Error::last_os_error)?.shm_segsz;
        // SAFETY: the kernel picks an unused address.
        let address = unsafe { libc::shmat(id, null_mut(), 0) };
        if address as isize == -1 {
            return Err(io::Error::last_os_error());
        }
        for advice in [libc::MADV_DONTFORK, libc::MADV_DONTDUMP] {
            // SAFETY: the range is the new mapping, and its contents do not change.
            unsafe { libc::madvise(address, size, advice) };
        }
        Ok(Self {
            id,
            address: address as usize,
            size,
        })
    }
}

/// Frees the key, and has the kernel remove the segment when the last process detaches.
pub fn unlink(id: i32) {
    // SAFETY: `IPC_RMID` takes no buffer.
    unsafe { libc::shmctl(id, libc::IPC_RMID, null_mut()) };
}

impl Drop for Segment {
    fn drop(&mut self) {
        // SAFETY: this is the attachment's only owner.
        unsafe { libc::shmdt(self.address as *const _) };
    }
}

pub fn status(id: i32) -> Option<libc::shmid_ds> {
    let mut status = std::mem::MaybeUninit::zeroed();
    // SAFETY: the buffer has the right type, for which zero bytes are valid.
    unsafe {
        (libc::shmctl(id, libc::IPC_STAT, status.as_mut_ptr()) == 0).then(|| status.assume_init())
    }
}

/// The ids of the segments that have exactly this size.
pub fn with_size(size: usize) -> Vec<i32> {
    let table = std::fs::read_to_string("/proc/sysvipc/shm").unwrap_or_default();
    let matching = |line: &str| {
        let mut fields = line.split_whitespace();
        let (id, bytes) = (fields.nth(1)?, fields.nth(1)?);
        if bytes.parse() != Ok(size) {
            return None;
        }
        id.parse().ok()
    };
    table.lines().filter_map(matching).collect()
}
