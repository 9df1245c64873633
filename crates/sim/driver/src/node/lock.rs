//! A lock among processes that passes on when its holder dies.
//!
//! A robust mutex would do that, but not under qemu-user, where it stays locked for ever.

use super::segment::{self, Segment};
use rustix::thread::futex::{self, Flags, Timespec};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

/// A waiter looks this often whether the holder still lives.
const CHECK_INTERVAL: Timespec = Timespec {
    tv_sec: 0,
    tv_nsec: 10_000_000,
};

/// Names a small segment that only one process attaches, and that therefore ends when it does.
/// The number is the segment's id plus one, so that zeroed memory names no process.
#[repr(transparent)]
#[derive(Clone, Copy, PartialEq)]
pub struct Token(u32);

impl Token {
    pub const NOBODY: Self = Self(0);

    pub fn of_this_process() -> Option<Self> {
        static TOKEN: OnceLock<Option<Token>> = OnceLock::new();
        *TOKEN.get_or_init(|| {
            let segment = std::mem::ManuallyDrop::new(Segment::open(libc::IPC_PRIVATE, 1).ok()?);
            segment::unlink(segment.id);
            Some(Self(segment.id as u32 + 1))
        })
    }

    /// Gives the id of the process for as long as it lives.
    pub fn pid(self) -> Option<libc::pid_t> {
        let status = segment::status(self.0.checked_sub(1)? as i32)?;
        (status.shm_segsz == 1).then_some(status.shm_cpid)
    }

    pub fn has_died(self) -> bool {
        self != Self::NOBODY && self.pid().is_none()
    }
}

/// A word with the token of the process that has locked it. Zeroed memory is an unlocked lock.
#[repr(transparent)]
pub struct Lock(AtomicU32);

/// How the holder before gave the lock up.
#[derive(PartialEq)]
pub enum LastHolder {
    Unlocked,
    Died,
}

impl Lock {
    pub fn lock(&self, token: Token) -> LastHolder {
        let take_from = |holder: Token| self.0.compare_exchange(holder.0, token.0, SeqCst, SeqCst);
        while let Err(holder) = take_from(Token::NOBODY).map_err(Token) {
            if holder.has_died() && take_from(holder).is_ok() {
                return LastHolder::Died;
            }
            let _ = futex::wait(&self.0, Flags::empty(), holder.0, Some(&CHECK_INTERVAL));
        }
        LastHolder::Unlocked
    }

    pub fn unlock(&self) {
        self.0.store(Token::NOBODY.0, SeqCst);
        let _ = futex::wake(&self.0, Flags::empty(), 1);
    }

    pub fn holder(&self) -> Option<libc::pid_t> {
        Token(self.0.load(SeqCst)).pid()
    }
}
