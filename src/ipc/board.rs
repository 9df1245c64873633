//! The exporter's state in shared memory, so that a warm map needs no system call.

use std::os::fd::{AsFd, BorrowedFd};
use std::ptr::NonNull;
use std::sync::atomic::Ordering::*;

use rustix::fs::{self, MemfdFlags, SealFlags};
use rustix::mm::{self, MapFlags, ProtFlags};

use super::ticket::Backing;
use crate::error::{Error, Result};
use crate::process::PrivateFd;
use crate::sync::atomic::{AtomicU32, AtomicU64};

/// The most buffers that a process can have exported at once.
pub const SLOTS: usize = 1 << 20;
const LOG_LENGTH: u64 = 4096;
/// What the kernel sets in a robust mutex's first word when its owner dies.
const FUTEX_OWNER_DIED: u32 = 0x4000_0000;

#[repr(C)]
struct Layout {
    /// A robust mutex that the service thread holds for life. The kernel marks it before the
    /// process can be reaped, which is sooner than any other thread could notice a closed socket.
    life: [AtomicU32; 16],
    /// Nonzero if the exporter can miss frees, so that only it can vouch for a ticket.
    unwatched: AtomicU64,
    releases: AtomicU64,
    /// The latest releases, by their number.
    log: [AtomicU64; LOG_LENGTH as usize],
    slots: [Slot; SLOTS],
}

#[repr(C)]
struct Slot {
    /// The current ticket's, or 0.
    stamp: AtomicU64,
    /// The generation in the high half, and in the low the number of peers using the memory.
    users: AtomicU64,
}

pub struct Board(NonNull<Layout>);

// SAFETY: the mapping holds only atomics.
unsafe impl Send for Board {}
// SAFETY: as above.
unsafe impl Sync for Board {}

const SIZE: usize = size_of::<Layout>();
const _: () = assert!(size_of::<libc::pthread_mutex_t>() <= 64);

impl Board {
    /// Only the pages of slots in use take memory.
    pub fn create() -> Result<(Board, PrivateFd)> {
        let failed = Error::system("cannot create the IPC board");
        let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
        let fd = PrivateFd::new(fs::memfd_create("gpumem-board", flags).map_err(&failed)?);
        fs::ftruncate(&fd, SIZE as u64).map_err(&failed)?;
        fs::fcntl_add_seals(&fd, SealFlags::SHRINK | SealFlags::SEAL).map_err(&failed)?;
        Ok((Board::open(fd.as_fd())?, fd))
    }

    pub fn open(fd: BorrowedFd) -> Result<Board> {
        let failed = Error::system("cannot map the IPC board");
        let cannot_shrink =
            fs::fcntl_get_seals(fd).is_ok_and(|seals| seals.contains(SealFlags::SHRINK));
        if !cannot_shrink || fs::fstat(fd).map_err(&failed)?.st_size != SIZE as i64 {
            return Err(Error::Peer(
                "the exporter sent something that is not an IPC board".into(),
            ));
        }
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: a new mapping, of a file that has this size and cannot shrink.
        let base = unsafe { mm::mmap(std::ptr::null_mut(), SIZE, access, MapFlags::SHARED, fd, 0) };
        let base = NonNull::new(base.map_err(&failed)?.cast());
        base.map(Board)
            .ok_or_else(|| failed(rustix::io::Errno::FAULT))
    }

    #[inline]
    fn layout(&self) -> &Layout {
        // SAFETY: the mapping lasts as long as `self`, and any bytes are valid atomics.
        unsafe { self.0.as_ref() }
    }

    #[inline]
    fn slot(&self, backing: Backing) -> &Slot {
        &self.layout().slots[backing.slot as usize % SLOTS]
    }

    /// Ties the board's life to this thread's. The board must never be dropped afterwards.
    pub fn live_with_this_thread(&'static self) {
        let mutex = self.layout().life.as_ptr().cast_mut().cast();
        // SAFETY: the words are aligned room for a mutex, which only this call initialises.
        unsafe {
            let mut attributes = std::mem::zeroed();
            libc::pthread_mutexattr_init(&mut attributes);
            libc::pthread_mutexattr_setpshared(&mut attributes, libc::PTHREAD_PROCESS_SHARED);
            libc::pthread_mutexattr_setrobust(&mut attributes, libc::PTHREAD_MUTEX_ROBUST);
            libc::pthread_mutex_init(mutex, &attributes);
            libc::pthread_mutex_lock(mutex);
        }
    }

    #[inline]
    pub fn is_exporter_alive(&self) -> bool {
        self.layout().life[0].load(Relaxed) & FUTEX_OWNER_DIED == 0
    }

    pub fn mark_unwatched(&self) {
        self.layout().unwatched.store(1, SeqCst);
    }

    #[inline]
    pub fn is_unwatched(&self) -> bool {
        self.layout().unwatched.load(Relaxed) != 0
    }

    /// The backing that a vacant slot will hold next.
    pub fn next_backing(&self, slot: u32) -> Backing {
        let users = &self
            .slot(Backing {
                slot,
                generation: 0,
            })
            .users;
        let generation = (users.load(SeqCst) >> 32) as u32;
        Backing { slot, generation }
    }

    pub fn is_backed(&self, backing: Backing) -> bool {
        self.next_backing(backing.slot) == backing
    }

    pub fn publish(&self, backing: Backing, stamp: u64) {
        self.slot(backing).stamp.store(stamp, SeqCst);
    }

    #[inline]
    pub fn is_current(&self, backing: Backing, stamp: u64) -> bool {
        self.slot(backing).stamp.load(SeqCst) == stamp
    }

    /// Refuses the ticket from now on, and says whether no peer is using the memory. A peer calls
    /// [`Self::enter`] and then [`Self::is_current`], so one of the two always sees the other.
    pub fn retire(&self, backing: Backing) -> bool {
        self.publish(backing, 0);
        self.slot(backing).users.load(SeqCst) as u32 == 0
    }

    /// Ends the backing. Only one thread at a time may call it.
    pub fn release(&self, backing: Backing) {
        self.publish(backing, 0);
        let next = u64::from(backing.generation.wrapping_add(1)) << 32;
        self.slot(backing).users.store(next, SeqCst);
        self.log(backing);
    }

    /// Makes importers look at the backing again. Only one thread at a time may call it.
    pub fn log(&self, backing: Backing) {
        let layout = self.layout();
        let number = layout.releases.load(Relaxed);
        let record = u64::from(backing.generation) << 32 | u64::from(backing.slot);
        layout.log[(number % LOG_LENGTH) as usize].store(record, SeqCst);
        layout.releases.store(number.wrapping_add(1), SeqCst);
    }

    #[inline]
    pub fn enter(&self, backing: Backing) {
        self.count(backing, |users| users.checked_add(1));
    }

    #[inline]
    pub fn leave(&self, backing: Backing) {
        self.count(backing, |users| users.checked_sub(1));
    }

    /// Does nothing once the backing is released: the slot may be counting for another.
    #[inline]
    fn count(&self, backing: Backing, change: impl Fn(u32) -> Option<u32>) {
        let generation = u64::from(backing.generation);
        let _ = self
            .slot(backing)
            .users
            .fetch_update(SeqCst, SeqCst, |word| {
                let users = change(word as u32).filter(|_| word >> 32 == generation)?;
                Some(generation << 32 | u64::from(users))
            });
    }

    pub fn release_count(&self) -> u64 {
        self.layout().releases.load(SeqCst)
    }

    /// The releases since `cursor`, which it moves on. `None` if the log no longer has them all.
    pub fn releases_since(&self, cursor: &mut u64) -> Option<Vec<Backing>> {
        let first = std::mem::replace(cursor, self.release_count());
        let read = |number: u64| {
            let record = self.layout().log[(number % LOG_LENGTH) as usize].load(SeqCst);
            Backing {
                slot: record as u32,
                generation: (record >> 32) as u32,
            }
        };
        let released = (first..*cursor)
            .take(LOG_LENGTH as usize)
            .map(read)
            .collect();
        (self.release_count().wrapping_sub(first) < LOG_LENGTH).then_some(released)
    }
}

impl Drop for Board {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and every reference into it borrows `self`.
        let _ = unsafe { mm::munmap(self.0.as_ptr().cast(), SIZE) };
    }
}

#[cfg(all(test, loom))]
mod model;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_late_leave_does_not_count_against_the_slots_next_buffer() {
        let (board, _fd) = Board::create().unwrap();
        let old = board.next_backing(3);
        board.enter(old);
        assert!(!board.retire(old));
        board.release(old);
        let new = board.next_backing(3);
        board.enter(new);
        board.leave(old);
        assert!(!board.retire(new));
        board.leave(new);
        assert!(board.retire(new));
    }

    #[test]
    fn a_reader_that_fell_behind_the_log_is_told() {
        let (board, _fd) = Board::create().unwrap();
        let (mut cursor, first) = (0, board.next_backing(9));
        board.release(first);
        assert_eq!(board.releases_since(&mut cursor), Some(vec![first]));
        (0..LOG_LENGTH).for_each(|_| board.release(board.next_backing(9)));
        assert_eq!(board.releases_since(&mut cursor), None);
        assert_eq!(board.releases_since(&mut cursor), Some(vec![]));
    }

    #[test]
    fn the_owners_death_shows() {
        let board: &'static Board = Box::leak(Box::new(Board::create().unwrap().0));
        let owner = std::thread::spawn(|| {
            board.live_with_this_thread();
            board.is_exporter_alive()
        });
        assert!(owner.join().unwrap());
        assert!(!board.is_exporter_alive());
    }
}
