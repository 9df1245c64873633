//! What the registry records of a range of addresses.

use std::ops::Range;

use crate::base::trace::Source;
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
    Malloc,
    Managed,
    /// From a stream-ordered pool.
    Pooled,
    /// From a graph's allocation node. It comes and goes with launches, so it is never recorded.
    Graph,
    /// A contiguous run of the program's own VMM segments.
    Vmm,
    /// From gpumem's `ncclMemAlloc`.
    Nccl,
    /// One mapping in a reservation of gpumem's, which only gpumem frees.
    Gsan,
    /// Not this process's to free: imported memory, or a module's variable.
    Foreign,
}

impl Kind {
    /// Whether `cuMemFree` and `cudaFree` can free it.
    #[inline]
    pub fn is_freed_by_mem_free(self) -> bool {
        matches!(
            self,
            Kind::Malloc | Kind::Managed | Kind::Pooled | Kind::Graph | Kind::Foreign
        )
    }

    /// Gives `None` for memory that traces leave out.
    pub const fn trace_source(self) -> Option<Source> {
        match self {
            Kind::Malloc => Some(Source::Malloc),
            Kind::Managed => Some(Source::Managed),
            Kind::Pooled => Some(Source::Pool),
            Kind::Vmm => Some(Source::Vmm),
            Kind::Nccl => Some(Source::Nccl),
            Kind::Gsan => Some(Source::Gsan),
            Kind::Pinned => Some(Source::Pinned),
            Kind::Graph => Some(Source::Graph),
            Kind::Pageable | Kind::Foreign => None,
        }
    }

    /// Whether its free runs the free hooks.
    pub fn is_owned_device_memory(self) -> bool {
        !matches!(self, Kind::Pageable | Kind::Pinned | Kind::Foreign)
    }

    #[inline(always)]
    fn from_bits(bits: u16) -> Kind {
        use Kind::*;
        // A table, since a `match` becomes an indirect jump.
        const ALL: [Kind; 10] = [
            Pageable, Pinned, Malloc, Managed, Pooled, Graph, Vmm, Nccl, Gsan, Foreign,
        ];
        ALL[usize::from(bits & 15).min(Foreign as usize)]
    }
}

#[repr(u8)]
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum State {
    Live,
    /// Freed by the program and kept by a cache: only the driver still sees it.
    Cached,
    /// Its free has begun, so only the driver can say whether it still exists.
    Freeing,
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
            1 => State::Cached,
            _ => State::Freeing,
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

/// Names one of `lifecycle`'s owners.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct OwnerId(pub u8);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Ownership {
    pub owner: OwnerId,
    /// The owner's own number for the buffer, which saves it a table of addresses.
    pub slot: u32,
}

/// A whole record.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Buffer {
    pub entry: Entry,
    /// The context whose end destroys it.
    pub context: Option<Context>,
    /// The driver's buffer id, which survives recycling; 0 if the driver was not asked.
    pub driver_id: u64,
    /// The registry gives an owner's buffer a new id at each insertion; 0 for any other.
    pub own_id: u64,
    pub ownership: Option<Ownership>,
    /// It can be reached in a way that gpumem cannot order, so its memory is not reused.
    pub is_exposed: bool,
}

impl Buffer {
    pub fn new(range: Range<usize>, location: Location, kind: Kind) -> Buffer {
        Buffer {
            entry: Entry::live(range, location, kind),
            context: None,
            driver_id: 0,
            own_id: 0,
            ownership: None,
            is_exposed: false,
        }
    }

    pub fn in_context(self, context: Option<Context>) -> Buffer {
        Buffer { context, ..self }
    }

    pub fn owned(self, ownership: Ownership) -> Buffer {
        Buffer {
            ownership: Some(ownership),
            ..self
        }
    }

    pub fn range(&self) -> Range<usize> {
        self.entry.range.clone()
    }
}
