//! What an importer must know of an export before it can map it.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Range;

use bytemuck::{Pod, Zeroable};

use super::handle::IpcHandle;

const WORDS: usize = 11;
/// A description as the shared table holds it: masked, and followed by a checksum.
pub type Masked = [u64; WORDS + 1];

const MALLOC: u64 = 1;
const POOL: u64 = 2;
const VMM: u64 = 3;

#[repr(C)]
#[derive(Debug, Clone, Copy, PartialEq, Eq, Pod, Zeroable)]
pub struct Description {
    kind: u64,
    address: u64,
    size: u64,
    details: [u64; 8],
}

/// The way in which the memory reaches an importer.
#[derive(Debug, Clone, Copy)]
pub enum Transport {
    /// `cudaMalloc` memory goes by CUDA's own IPC handle.
    Malloc([u8; 64]),
    Pool,
    /// VMM memory goes by segment. Only a program's own has a reservation that other exports may lie in.
    Vmm(Option<ReservationId>),
}

/// One address reservation of the exporter.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct ReservationId {
    pub start: u64,
    pub size: u64,
}

impl Description {
    pub fn new(buffer: &Range<usize>, transport: Transport) -> Description {
        let (kind, details) = match transport {
            Transport::Malloc(handle) => (MALLOC, bytemuck::cast(handle)),
            Transport::Pool => (POOL, [0; 8]),
            Transport::Vmm(None) => (VMM, [0; 8]),
            Transport::Vmm(Some(within)) => (VMM, [within.start, within.size, 0, 0, 0, 0, 0, 0]),
        };
        Description {
            kind,
            address: buffer.start as u64,
            size: buffer.len() as u64,
            details,
        }
    }

    /// The buffer's addresses in the exporter.
    pub fn range(&self) -> Range<usize> {
        self.address as usize..self.address.saturating_add(self.size) as usize
    }

    /// Gives the way to import the memory, or `None` if the description is malformed.
    pub fn transport(&self) -> Option<Transport> {
        let end = self.address.checked_add(self.size)?;
        let [start, size, ..] = self.details;
        match self.kind {
            MALLOC => Some(Transport::Malloc(bytemuck::cast(self.details))),
            POOL => Some(Transport::Pool),
            VMM if size == 0 => Some(Transport::Vmm(None)),
            VMM if start <= self.address && end <= start.checked_add(size)? => {
                Some(Transport::Vmm(Some(ReservationId { start, size })))
            }
            _ => None,
        }
    }

    /// Masks the description with a key from `handle`, since every importer can read the whole table.
    pub fn mask(&self, handle: &IpcHandle) -> Masked {
        let (words, key): ([u64; WORDS], _) = (bytemuck::cast(*self), key_of(handle));
        std::array::from_fn(|index| match words.get(index) {
            Some(word) => word ^ hash(&key, index),
            None => hash(&key, words),
        })
    }

    /// Undoes [`Self::mask`]. Gives `None` for another handle, or if the exporter was changing the words.
    pub fn unmask(masked: &Masked, handle: &IpcHandle) -> Option<Description> {
        let key = key_of(handle);
        let words: [u64; WORDS] = std::array::from_fn(|index| masked[index] ^ hash(&key, index));
        (hash(&key, words) == masked[WORDS]).then(|| bytemuck::cast(words))
    }
}

/// Gives the mask's key. Builds that hash differently still work together: the importer then asks instead.
fn key_of(handle: &IpcHandle) -> DefaultHasher {
    let lasting = IpcHandle {
        nonce: 0,
        ..*handle
    };
    let mut key = DefaultHasher::new();
    key.write(bytemuck::bytes_of(&lasting));
    key
}

fn hash(key: &DefaultHasher, value: impl Hash) -> u64 {
    let mut hasher = key.clone();
    value.hash(&mut hasher);
    hasher.finish()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_handle_unmasks_its_description() {
        let mut handle = IpcHandle::blank(1, [2; 16]);
        let description = Description::new(&(4096..8192), Transport::Malloc([7; 64]));
        let masked = description.mask(&handle);
        assert!(!masked.contains(&description.details[0]));
        assert_eq!(Description::unmask(&masked, &handle), Some(description));
        handle.token[15] ^= 1;
        assert_eq!(Description::unmask(&masked, &handle), None);
    }
}
