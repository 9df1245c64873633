//! What the registry records of a range of addresses.

use std::ops::Range;

use crate::driver::pointer::{Location, MemoryType};
use crate::driver::{Context, Device};

#[repr(u8)]
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    /// Host memory that CUDA does not know.
    Pageable,
    /// Host memory that CUDA allocated or registered.
    Pinned,
    /// From `cudaMalloc` or `cudaMallocPitch`.
    Plain,
    Managed,
    /// From a stream-ordered pool.
    Pooled,
    /// From a graph's allocation node. It comes and goes with launches, so it is never recorded.
    Graph,
    /// A contiguous run of the program's own VMM segments.
    Vmm,
    /// From gpumem's `ncclMemAlloc`.
    Block,
    /// One mapping in a reservation of gpumem's, which only gpumem frees.
    Arena,
    /// Not this process's to free: imported memory, or a module's variable.
    Foreign,
}

impl Kind {
    /// Whether its free fires the hooks.
    pub fn is_owned_device_memory(self) -> bool {
        !matches!(self, Kind::Pageable | Kind::Pinned | Kind::Foreign)
    }

    #[inline(always)]
    fn from_bits(bits: u16) -> Kind {
        use Kind::*;
        // A table, since a `match` becomes an indirect jump.
        const ALL: [Kind; 10] = [
            Pageable, Pinned, Plain, Managed, Pooled, Graph, Vmm, Block, Arena, Foreign,
        ];
        ALL[usize::from(bits & 15).min(Foreign as usize)]
    }
}

#[repr(u8)]
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum State {
    Live,
    /// Freed by the program and kept by a cache: only the driver still sees it.
    Parked,
    /// Its free has begun, so only the driver can say whether it still exists.
    Leaving,
}

impl State {
    /// Its place in a tag.
    pub(super) const MASK: u16 = 3 << 4;

    #[inline(always)]
    pub(super) fn bits(self) -> u16 {
        (self as u16) << 4
    }
}

/// The part of a record that is read without a lock.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Entry {
    pub range: Range<usize>,
    pub location: Location,
    pub kind: Kind,
    pub state: State,
}

/// Addresses from here up are never recorded.
pub const ADDRESS_LIMIT: usize = 1 << 48;
const DEVICE_BIAS: i32 = 2;

impl Entry {
    pub fn live(range: Range<usize>, location: Location, kind: Kind) -> Entry {
        Entry {
            range,
            location,
            kind,
            state: State::Live,
        }
    }

    #[inline]
    pub(super) fn fits(&self) -> bool {
        !self.range.is_empty()
            && self.range.end < ADDRESS_LIMIT
            && u8::try_from(self.location.device.0.saturating_add(DEVICE_BIAS)).is_ok()
    }

    /// All but the range.
    #[inline(always)]
    pub(super) fn tag(&self) -> u16 {
        self.kind as u16
            | self.state.bits()
            | (self.location.memory as u16) << 6
            | ((self.location.device.0 + DEVICE_BIAS) as u16) << 8
    }

    #[inline(always)]
    pub(super) fn from_tag(range: Range<usize>, tag: u16) -> Entry {
        let state = match (tag & State::MASK) >> 4 {
            0 => State::Live,
            1 => State::Parked,
            _ => State::Leaving,
        };
        let memory = match tag >> 6 & 3 {
            0 => MemoryType::Unregistered,
            1 => MemoryType::Host,
            2 => MemoryType::Device,
            _ => MemoryType::Managed,
        };
        let device = Device(i32::from((tag >> 8) as u8) - DEVICE_BIAS);
        Entry {
            range,
            location: Location { memory, device },
            kind: Kind::from_bits(tag),
            state,
        }
    }
}

/// A whole record.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Buffer {
    pub entry: Entry,
    /// The context whose end destroys it.
    pub context: Option<Context>,
    /// Tells it from a later buffer at the same address; 0 if the driver was not asked.
    pub identity: u64,
}

impl Buffer {
    pub fn new(range: Range<usize>, location: Location, kind: Kind) -> Buffer {
        Buffer {
            entry: Entry::live(range, location, kind),
            context: None,
            identity: 0,
        }
    }

    pub fn in_context(self, context: Option<Context>) -> Buffer {
        Buffer { context, ..self }
    }

    pub fn range(&self) -> Range<usize> {
        self.entry.range.clone()
    }
}
