//! One range of addresses that the driver knows: its kind, its memory and who may use it.

use super::handle::Handle;
use crate::node::Block;
use std::sync::Arc;

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Plain,
    Managed,
    Pooled,
    Graph,
    Global,
    Pinned,
    Registered,
    /// A mapping that `cuMemMap` made.
    Mapped,
    /// Another process's plain memory.
    Opened,
    /// Another process's pooled memory.
    PoolImport,
}

/// Which devices, by ordinal, may read and write.
#[derive(Clone, Copy, Default)]
pub struct Rights {
    read: u64,
    write: u64,
}

impl Rights {
    pub const READ: u32 = 1;
    pub const READ_WRITE: u32 = 3;

    pub fn only(device: usize) -> Self {
        Self {
            read: 1 << device,
            write: 1 << device,
        }
    }

    pub fn get(self, device: usize) -> u32 {
        ((self.read >> device & 1) | (self.write >> device & 1) << 1) as u32
    }

    pub fn set(&mut self, device: usize, flags: u32) {
        self.read = self.read & !(1 << device) | u64::from(flags & 1) << device;
        self.write = self.write & !(1 << device) | u64::from(flags >> 1 & 1) << device;
    }
}

pub struct Region {
    pub kind: Kind,
    pub size: usize,
    pub device: usize,
    /// The context, pool or VMM allocation that the region belongs to, or 0 for graph memory.
    pub owner: Handle,
    pub buffer_id: u64,
    /// The device memory, or `None` where the CPU can use the addresses. A region starts in its block's first
    /// page, at the offset that its address has in a page.
    pub block: Option<Arc<Block>>,
    pub rights: Rights,
    pub host_flags: u32,
    pub sync_memops: bool,
    /// The device of each kind of advice that is set, in the order of `CUmem_range_attribute`.
    pub advice: [Option<i32>; 3],
    /// The stream on which a free of the region is queued.
    pub freed_on: Option<Handle>,
    /// Whether a later allocation of the same pool has the region's memory already.
    pub is_passed_on: bool,
}

impl Region {
    pub fn new(kind: Kind, size: usize, device: usize, owner: Handle) -> Self {
        Self {
            kind,
            size,
            device,
            owner,
            buffer_id: 0,
            block: None,
            rights: Rights::only(device),
            host_flags: 0,
            sync_memops: kind == Kind::Managed,
            advice: [None; 3],
            freed_on: None,
            is_passed_on: false,
        }
    }

    pub fn is_host(&self) -> bool {
        matches!(self.kind, Kind::Pinned | Kind::Registered)
    }
}
