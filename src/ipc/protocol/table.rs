//! The exporter's state in shared memory, so that most maps need no message.

use std::hash::{DefaultHasher, Hasher};
use std::os::fd::BorrowedFd;
use std::ptr::NonNull;
use std::sync::atomic::Ordering::*;

use rustix::fs::{self, MemfdFlags, SealFlags};
use rustix::mm::{self, MapFlags, ProtFlags};

use super::description::{Description, Masked, Transport};
use super::handle::{ExportId, IpcHandle};
use crate::base::error::{Error, Result};
use crate::base::process::{PrivateFd, max_file_bytes};
use crate::base::sync::atomic::{AtomicU32, AtomicU64};

/// A process can have this many buffers and VMM segments exported at once.
pub const SLOTS: usize = 1 << 20;
/// An exporter can have this many importers at once.
pub const MAX_IMPORTERS: usize = 640;
const INDEX_LENGTH: usize = 1024;
/// The kernel sets this in a robust mutex's first word when its owner dies.
const FUTEX_OWNER_DIED: u32 = 0x4000_0000;

#[repr(C)]
struct Layout {
    /// The service thread holds this robust mutex for life. The kernel marks it before the process's
    /// sockets close, so it tells a dead exporter from a lost connection.
    life: [AtomicU32; 16],
    /// This word is nonzero if the exporter can miss frees, so that only the exporter can vouch for a handle.
    misses_frees: AtomicU64,
    /// While this count stands still, an importer need not look at its slots.
    releases: AtomicU64,
    /// gpumem's handles, masked, by a hash of the driver's handle for the same memory.
    index: [[AtomicU64; 8]; INDEX_LENGTH],
    slots: [Slot; SLOTS],
}

#[repr(C, align(64))]
struct Slot {
    /// The nonce of the current handle, or 0.
    nonce: AtomicU64,
    /// The high half is the generation, and the low half counts the mappings in use.
    users: AtomicU64,
    description: [AtomicU64; size_of::<Masked>() / 8],
    /// Each importer sets its bit while it maps the memory, in use or not.
    importers: [AtomicU64; MAX_IMPORTERS / 64],
}

/// Whether an importer has a counted use of some memory.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum PeerUse {
    Unused,
    InUse,
}

pub struct SharedExportTable(NonNull<Layout>);

// SAFETY: the mapping holds only atomics.
unsafe impl Send for SharedExportTable {}
// SAFETY: the mapping holds only atomics.
unsafe impl Sync for SharedExportTable {}

const SIZE: usize = size_of::<Layout>();
const _: () = assert!(size_of::<libc::pthread_mutex_t>() <= 64);

impl SharedExportTable {
    pub fn check_file_limit() -> Result<()> {
        if max_file_bytes() < SIZE as u64 {
            return Err(Error::Limit(format!(
                "sharing needs a sparse file of {} MiB in memory, which `ulimit -f` forbids",
                SIZE.div_ceil(1 << 20)
            )));
        }
        Ok(())
    }

    /// Creates a table, and gives it with the descriptor for importers. Only pages in use take memory.
    pub fn create() -> Result<(SharedExportTable, PrivateFd)> {
        SharedExportTable::check_file_limit()?;
        let failed = Error::system("cannot create the export table");
        let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
        let fd = PrivateFd::new(fs::memfd_create("gpumem-exports", flags).map_err(&failed)?);
        let file = fd.get().map_err(&failed)?;
        fs::ftruncate(file, SIZE as u64).map_err(&failed)?;
        fs::fcntl_add_seals(file, SealFlags::SHRINK | SealFlags::SEAL).map_err(&failed)?;
        Ok((SharedExportTable::open(file)?, fd))
    }

    /// Maps an exporter's table, after checking that the file has a table's size and cannot shrink.
    pub fn open(fd: BorrowedFd) -> Result<SharedExportTable> {
        let failed = Error::system("cannot map the export table");
        let cannot_shrink =
            fs::fcntl_get_seals(fd).is_ok_and(|seals| seals.contains(SealFlags::SHRINK));
        if !cannot_shrink || fs::fstat(fd).map_err(&failed)?.st_size != SIZE as i64 {
            return Err(Error::Peer(
                "the exporter sent something that is not an export table".into(),
            ));
        }
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: this is a new mapping, of a file that has this size and cannot shrink.
        let base = unsafe { mm::mmap(std::ptr::null_mut(), SIZE, access, MapFlags::SHARED, fd, 0) };
        let base = base.map_err(&failed)?;
        // SAFETY: the advice changes no contents. A core dump would otherwise fill every page.
        let _ = unsafe { mm::madvise(base, SIZE, mm::Advice::LinuxDontDump) };
        NonNull::new(base.cast())
            .map(SharedExportTable)
            .ok_or_else(|| failed(rustix::io::Errno::FAULT))
    }

    #[inline]
    fn layout(&self) -> &Layout {
        // SAFETY: the mapping lasts as long as `self`, and any bytes are valid atomics.
        unsafe { self.0.as_ref() }
    }

    #[inline]
    fn slot(&self, slot: u32) -> &Slot {
        &self.layout().slots[slot as usize % SLOTS]
    }

    /// Makes the end of this thread show as the exporter's death. Call this only once.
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

    pub fn set_misses_frees(&self) {
        if !self.misses_frees() {
            self.layout().misses_frees.store(1, SeqCst);
        }
    }

    #[inline]
    pub fn misses_frees(&self) -> bool {
        self.layout().misses_frees.load(Relaxed) != 0
    }

    /// Gives the id that the slot has now or, if it is vacant, will have next.
    #[inline]
    pub fn id_at(&self, slot: u32) -> ExportId {
        let generation = (self.slot(slot).users.load(SeqCst) >> 32) as u32;
        ExportId { slot, generation }
    }

    #[inline]
    pub fn is_released(&self, id: ExportId) -> bool {
        self.id_at(id.slot) != id
    }

    pub fn set_description(&self, handle: &IpcHandle, description: &Description) {
        let words = self.slot(handle.id.slot).description.iter();
        for (word, value) in words.zip(description.mask(handle)) {
            word.store(value, SeqCst);
        }
    }

    pub fn description(&self, handle: &IpcHandle) -> Option<Description> {
        let words = &self.slot(handle.id.slot).description;
        Description::unmask(&words.each_ref().map(|word| word.load(SeqCst)), handle)
    }

    /// Makes `handle` the current one of its slot.
    pub fn publish(&self, handle: &IpcHandle) {
        self.slot(handle.id.slot).nonce.store(handle.nonce, SeqCst);
    }

    /// Whether `handle` is unreleased, and either lasting or unrevoked. The handle's token is not checked.
    #[inline]
    pub fn is_current(&self, handle: &IpcHandle) -> bool {
        (self.slot(handle.id.slot).nonce.load(SeqCst) == handle.nonce || handle.is_lasting())
            && !self.is_released(handle.id)
    }

    /// Lets whoever has CUDA's own handle of some memory, and nobody else, read gpumem's.
    pub fn index(&self, driver_handle: &[u8; 64], handle: &IpcHandle) {
        let words: [u64; 8] = bytemuck::cast(*handle);
        for ((place, mask), word) in self.index_entry(driver_handle).zip(words) {
            place.store(word ^ mask, SeqCst);
        }
    }

    /// Gives the current handle that [`Self::index`] stored, unless a later one has taken its entry.
    pub fn look_up(&self, driver_handle: &[u8; 64]) -> Option<IpcHandle> {
        let mut words = [0u64; 8];
        for ((place, mask), word) in self.index_entry(driver_handle).zip(&mut words) {
            *word = place.load(SeqCst) ^ mask;
        }
        let handle = IpcHandle::parse(&bytemuck::cast(words)).ok()?;
        let transport = self.description(&handle)?.transport()?;
        let is_named = matches!(transport, Transport::Malloc(other) if other == *driver_handle);
        (is_named && self.is_current(&handle)).then_some(handle)
    }

    fn index_entry(&self, driver_handle: &[u8; 64]) -> impl Iterator<Item = (&AtomicU64, u64)> {
        let mut key = DefaultHasher::new();
        key.write(driver_handle);
        let entry = &self.layout().index[key.finish() as usize % INDEX_LENGTH];
        entry.iter().map(move |place| {
            key.write_u8(0);
            (place, key.finish())
        })
    }

    /// Refuses the handle from now on. An importer calls [`Self::add_user`] and then
    /// [`Self::is_current`], so one of the two always sees the other.
    pub fn revoke(&self, id: ExportId) -> PeerUse {
        let slot = self.slot(id.slot);
        slot.nonce.store(0, SeqCst);
        match slot.users.load(SeqCst) as u32 {
            0 => PeerUse::Unused,
            _ => PeerUse::InUse,
        }
    }

    /// Ends the id, and counts that for the importers. Only one thread at a time may call it.
    pub fn release(&self, id: ExportId) -> PeerUse {
        let peer_use = self.revoke(id);
        let next = u64::from(id.generation.wrapping_add(1)) << 32;
        self.slot(id.slot).users.store(next, SeqCst);
        let count = self.release_count().wrapping_add(1);
        self.layout().releases.store(count, SeqCst);
        peer_use
    }

    #[inline]
    pub fn add_user(&self, id: ExportId) {
        self.count(id, |users| users.checked_add(1));
    }

    #[inline]
    pub fn remove_user(&self, id: ExportId) {
        self.count(id, |users| users.checked_sub(1));
    }

    /// Changes the count of users, unless `id` is released: the slot may then be counting for another export.
    #[inline]
    fn count(&self, id: ExportId, change: impl Fn(u32) -> Option<u32>) {
        let generation = u64::from(id.generation);
        let _ = self
            .slot(id.slot)
            .users
            .fetch_update(SeqCst, SeqCst, |word| {
                let users = change(word as u32).filter(|_| word >> 32 == generation)?;
                Some(generation << 32 | u64::from(users))
            });
    }

    fn importer_bit(&self, slot: u32, importer: usize) -> (&AtomicU64, u64) {
        let word = &self.slot(slot).importers[importer % MAX_IMPORTERS / 64];
        (word, 1 << (importer % 64))
    }

    pub fn add_importer(&self, slot: u32, importer: usize) {
        let (word, bit) = self.importer_bit(slot, importer);
        let _ = word.fetch_update(SeqCst, SeqCst, |bits| Some(bits | bit));
    }

    pub fn remove_importer(&self, slot: u32, importer: usize) {
        let (word, bit) = self.importer_bit(slot, importer);
        let _ = word.fetch_update(SeqCst, SeqCst, |bits| {
            (bits & bit != 0).then_some(bits & !bit)
        });
    }

    pub fn has_importer(&self, slot: u32, importer: usize) -> bool {
        let (word, bit) = self.importer_bit(slot, importer);
        word.load(SeqCst) & bit != 0
    }

    pub fn release_count(&self) -> u64 {
        self.layout().releases.load(SeqCst)
    }
}

impl Drop for SharedExportTable {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and every reference into it borrows `self`.
        let _ = unsafe { mm::munmap(self.0.as_ptr().cast(), SIZE) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_late_unmap_does_not_count_against_the_slots_next_buffer() {
        let (table, _fd) = SharedExportTable::create().unwrap();
        let old = table.id_at(3);
        table.add_user(old);
        assert_eq!(table.release(old), PeerUse::InUse);
        let new = table.id_at(3);
        table.add_user(new);
        table.remove_user(old);
        assert_eq!(table.revoke(new), PeerUse::InUse);
        table.remove_user(new);
        assert_eq!(table.revoke(new), PeerUse::Unused);
    }

    #[test]
    fn the_owners_death_shows() {
        let table: &'static _ = Box::leak(Box::new(SharedExportTable::create().unwrap().0));
        let owner = std::thread::spawn(|| {
            table.live_with_this_thread();
            table.is_exporter_alive()
        });
        assert!(owner.join().unwrap());
        assert!(!table.is_exporter_alive());
    }
}
