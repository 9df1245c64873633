//! Which process holds which page. A page is free when nobody holds it, so that a process killed
//! at any point leaves nothing that [`Ledger::sweep`] cannot put right.

use super::backing::{discard, expose};
use super::lock::{LastHolder, Lock, Token};
use super::segment::Segment;
use crate::random::random;
use gpumem_sim_common::settings::{MAX_DEVICES, PAGE};
use gpumem_sim_common::status::*;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

const MAX_MEMBERS: usize = 256;
const INITIALISING: u64 = 1;
/// The state of a node that is set up. Change this value whenever the layout changes.
const READY: u64 = u64::from_le_bytes(*b"gpusim03");

#[repr(C)]
pub struct Header {
    state: AtomicU64,
    identity: u64,
    lock: Lock,
    book: Book,
}

#[repr(C)]
struct Book {
    devices: usize,
    pages_per_device: usize,
    last_serial: u64,
    members: [Token; MAX_MEMBERS],
    used: [usize; MAX_DEVICES],
    /// No page of the device below this one is free.
    search_from: [usize; MAX_DEVICES],
}

#[repr(C)]
struct Page {
    holders: [u64; MAX_MEMBERS / 64],
    /// The serial number of the page's block, or 0 once that block can no longer be imported.
    serial: u64,
    /// The block's next page; the last one names itself.
    next: usize,
    /// The member that allocated the page. The others only import it.
    maker: usize,
}

impl Page {
    fn holder_count(&self) -> u32 {
        self.holders.iter().map(|word| word.count_ones()).sum()
    }

    /// Sets whether `member` holds the page, and says whether it did before.
    fn set_holder(&mut self, member: usize, holds: bool) -> bool {
        let (word, bit) = (&mut self.holders[member / 64], 1 << (member % 64));
        let held = *word & bit != 0;
        *word = if holds { *word | bit } else { *word & !bit };
        held
    }
}

fn data_offset(pages: usize) -> usize {
    (size_of::<Header>() + pages * size_of::<Page>()).next_multiple_of(PAGE)
}

pub fn segment_size(pages: usize) -> usize {
    data_offset(pages) + pages * PAGE
}

impl Header {
    /// Gives the node's identity, or `None` unless the segment is a node that is ready.
    pub fn identity(segment: &Segment) -> Option<u64> {
        let header = segment.address as *const Self;
        // SAFETY: the segment is large enough, and `identity` does not change once it is ready.
        unsafe {
            (segment.size > PAGE && (*header).state.load(SeqCst) == READY)
                .then(|| (*header).identity)
        }
    }

    /// Gives the lock in `segment`, which must be a node that is ready.
    pub fn lock_of(segment: &Segment) -> &Lock {
        // SAFETY: a ready node has this layout, and the lock is an atomic.
        unsafe { &(*(segment.address as *const Self)).lock }
    }

    /// Sets the segment up, or waits for the process that does. False if that never finishes.
    pub fn initialise(segment: &Segment, identity: u64, devices: usize, pages: usize) -> bool {
        let header = segment.address as *mut Self;
        // SAFETY: the segment has a node's size, and only the winner of the exchange writes to it.
        unsafe {
            if (*header)
                .state
                .compare_exchange(0, INITIALISING, SeqCst, SeqCst)
                .is_ok()
            {
                (*header).identity = identity;
                (*header).book.devices = devices;
                (*header).book.pages_per_device = pages;
                // Segment ids come round again; a handle must not fit a later node.
                (*header).book.last_serial = random() >> 1;
                (*header).state.store(READY, SeqCst);
            }
        }
        (0..5000).any(|_| {
            let ready = Self::identity(segment).is_some();
            if !ready {
                std::thread::sleep(std::time::Duration::from_millis(1));
            }
            ready
        })
    }
}

/// The ledger, locked against every other process.
pub struct Ledger<'a> {
    lock: &'a Lock,
    book: &'a mut Book,
    pages: &'a mut [Page],
    data: usize,
}

impl<'a> Ledger<'a> {
    /// Locks the ledger, and repairs it after a holder's death. `segment` must be a node that is ready.
    pub fn lock(segment: &'a Segment, token: Token) -> Self {
        let lock = Header::lock_of(segment);
        let last_holder = lock.lock(token);
        let header = segment.address as *mut Header;
        // SAFETY: a ready node has this layout, and its lock makes the references exclusive.
        unsafe {
            let book = &mut (*header).book;
            let count = book.devices * book.pages_per_device;
            let pages = std::slice::from_raw_parts_mut(header.add(1).cast(), count);
            let mut ledger = Self {
                lock,
                book,
                pages,
                data: segment.address + data_offset(count),
            };
            if last_holder == LastHolder::Died {
                ledger.recount();
                // The dead process may have held only the first pages of a block.
                ledger.sweep();
            }
            ledger
        }
    }

    pub fn address_of(&self, page: usize) -> usize {
        self.data + page * PAGE
    }

    pub fn device_of(&self, page: usize) -> usize {
        page / self.book.pages_per_device
    }

    pub fn free_pages(&self, device: usize) -> usize {
        self.book.pages_per_device - self.book.used[device]
    }

    /// Gives each process of the node, with the bytes that it has allocated on the device and still holds.
    pub fn processes(&self, device: usize) -> Vec<(libc::pid_t, usize)> {
        let mut bytes = [0; MAX_MEMBERS];
        for page in &self.pages[device * self.book.pages_per_device..][..self.book.pages_per_device]
        {
            bytes[page.maker] +=
                (page.holders[page.maker / 64] >> (page.maker % 64) & 1) as usize * PAGE;
        }
        let members = self.book.members.iter().zip(bytes);
        members
            .filter_map(|(token, bytes)| Some((token.pid()?, bytes)))
            .collect()
    }

    pub fn admit(&mut self, token: Token) -> Status<usize> {
        expose(self.data, self.pages.len() * PAGE, false);
        self.sweep();
        let Some(member) = self.book.members.iter().position(|&it| it == Token::NOBODY) else {
            eprintln!("gpumem simulator: a node holds at most {MAX_MEMBERS} processes");
            return Err(DEVICE_UNAVAILABLE);
        };
        self.book.members[member] = token;
        Ok(member)
    }

    /// Lets go of whatever dead processes held.
    pub fn sweep(&mut self) {
        for member in 0..MAX_MEMBERS {
            if !self.book.members[member].has_died() {
                continue;
            }
            for page in 0..self.pages.len() {
                let mut others = self.pages[page].holders;
                others[member / 64] ^= 1 << (member % 64);
                if others == [0; MAX_MEMBERS / 64] {
                    self.pages[page].serial = 0;
                    let address = self.address_of(page);
                    assert!(expose(address, PAGE, true), "too many mappings");
                    discard(address, PAGE);
                    expose(address, PAGE, false);
                }
                self.let_go(member, page);
            }
            self.book.members[member] = Token::NOBODY;
        }
    }

    fn recount(&mut self) {
        for (device, pages) in self.pages.chunks(self.book.pages_per_device).enumerate() {
            self.book.used[device] = pages.iter().filter(|page| page.holder_count() > 0).count();
            self.book.search_from[device] = 0;
        }
    }

    /// Takes `count` pages, at least one, as a new block. Returns its serial number and pages.
    pub fn claim(
        &mut self,
        member: usize,
        device: usize,
        count: usize,
    ) -> Status<(u64, Vec<usize>)> {
        if self.free_pages(device) < count {
            self.sweep();
        }
        ensure(self.free_pages(device) >= count, OUT_OF_MEMORY)?;
        let first = self.book.search_from[device].max(device * self.book.pages_per_device);
        let is_free = |&page: &usize| self.pages[page].holder_count() == 0;
        let pages: Vec<usize> = (first..).filter(is_free).take(count).collect();
        self.book.last_serial += 1;
        for (position, &page) in pages.iter().enumerate() {
            self.pages[page].set_holder(member, true);
            self.pages[page].serial = self.book.last_serial;
            self.pages[page].maker = member;
            self.pages[page].next = *pages.get(position + 1).unwrap_or(&page);
            self.book.search_from[device] = page + 1;
        }
        self.book.used[device] += count;
        Ok((self.book.last_serial, pages))
    }

    /// Adds a holder to the block that starts at `first`, if it is still there.
    pub fn share(&mut self, member: usize, serial: u64, first: usize) -> Status<Vec<usize>> {
        self.sweep();
        let is_live = |page: &Page| serial != 0 && page.serial == serial;
        ensure(self.pages.get(first).is_some_and(is_live), INVALID_VALUE)?;
        let next = |&page: &usize| Some(self.pages[page].next).filter(|&next| next != page);
        let pages: Vec<usize> = std::iter::successors(Some(first), next).collect();
        for &page in &pages {
            self.pages[page].set_holder(member, true);
        }
        Ok(pages)
    }

    /// If the block has one holder left, bars further ones and returns true.
    pub fn retire_if_last(&mut self, pages: &[usize]) -> bool {
        let last = self.pages[pages[0]].holder_count() == 1;
        if last {
            pages.iter().for_each(|&page| self.pages[page].serial = 0);
        }
        last
    }

    pub fn let_go(&mut self, member: usize, page: usize) {
        if self.pages[page].set_holder(member, false) && self.pages[page].holder_count() == 0 {
            let device = self.device_of(page);
            self.book.used[device] -= 1;
            self.book.search_from[device] = self.book.search_from[device].min(page);
        }
    }
}

impl Drop for Ledger<'_> {
    fn drop(&mut self) {
        self.lock.unlock();
    }
}
