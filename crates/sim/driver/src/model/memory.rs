//! Every range of addresses that the driver knows, and what stands behind it.

use super::free_list::FreeList;
use super::space::{self, Space, containing};
use super::ticket::Ticket;
use super::{Gpu, Handle, Table};
use crate::node::Block;
use gpumem_sim_common::settings::PAGE;
use gpumem_sim_common::status::*;
use rustix::mm::ProtFlags;
use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

pub const ALIGNMENT: usize = 512;
/// Allocations up to this size share pages.
pub const LARGEST_SMALL: usize = PAGE / 2;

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

/// What `cuMemCreate` makes. An allocation lasts while the program holds its handle or has it mapped.
pub struct Allocation {
    pub block: Arc<Block>,
    pub device: usize,
    pub handle_types: u32,
    pub rdma: bool,
    /// Whether the program asked for host memory. The bytes still come from a device.
    pub on_host: bool,
    pub references: usize,
    pub mappings: usize,
}

pub struct Pool {
    pub device: usize,
    pub handle_types: u32,
    /// A number that is the same in every process that has the pool.
    pub identity: u64,
    pub imported: bool,
    pub exported: bool,
    pub rights: Rights,
    pub max_size: usize,
    /// The bytes in use. `used` falls at the call that frees, and `held` when the stream gets there.
    pub used: usize,
    pub held: usize,
    pub most_used: usize,
    pub most_reserved: usize,
    /// The three reuse policies. Only the last, which allows new dependencies, has any effect.
    pub reuse_policies: [u32; 3],
    pub release_threshold: u64,
    /// The freed memory that the release threshold lets the pool keep.
    pub unused: Vec<Arc<Block>>,
    /// The address and the queued free of each large allocation whose memory can be passed on.
    pub freeing: Vec<(usize, super::work::TaskId)>,
}

impl Pool {
    pub fn reserved(&self) -> usize {
        let unused = self.unused.iter().map(|block| block.size());
        self.held.next_multiple_of(PAGE) + unused.sum::<usize>()
    }

    pub fn trim_to(&mut self, keep: usize) {
        while self.reserved() > keep && self.unused.pop().is_some() {}
    }
}

/// An import of another process's buffer.
pub struct Opened {
    pub address: usize,
    pub count: usize,
}

#[derive(Default)]
pub struct Memory {
    pub regions: BTreeMap<usize, Region>,
    pub reservations: BTreeMap<usize, usize>,
    pub allocations: Table<Allocation>,
    pub pools: Table<Pool>,
    /// The imports, by ticket and by the context that opened them or the pool that imported them.
    pub opened: HashMap<(Handle, Ticket), Opened>,
    pub opened_at: HashMap<usize, (Handle, Ticket)>,
    pub space: Space,
    /// Plain memory whose stream-ordered free is over, and which goes when the host waits for that stream.
    pub spent: Vec<usize>,
    shared_pages: HashMap<usize, Arc<Block>>,
    /// What is free in the shared pages of each owner.
    small: HashMap<Handle, FreeList>,
    small_managed: HashMap<Handle, FreeList>,
    last_buffer_id: u64,
}

impl Memory {
    pub fn find(&self, address: usize) -> Option<(usize, &Region)> {
        containing(&self.regions, address, |region| region.size)
    }

    /// As [`Self::find`], for queries: pool memory leaves them at the call that frees it.
    pub fn find_live(&self, address: usize) -> Option<(usize, &Region)> {
        self.find(address)
            .filter(|(_, region)| region.freed_on.is_none() || region.kind == Kind::Plain)
    }

    /// The region that starts at `address`, which must be of one of these kinds.
    pub fn starting_at(&mut self, address: usize, kinds: &[Kind]) -> Status<&mut Region> {
        let region = self.regions.get_mut(&address);
        region
            .filter(|region| kinds.contains(&region.kind) && region.freed_on.is_none())
            .ok_or(INVALID_VALUE)
    }

    pub fn overlaps(&self, start: usize, end: usize) -> bool {
        let last = self.regions.range(..end).next_back();
        last.is_some_and(|(base, region)| base + region.size > start)
    }

    pub fn reservation(&self, address: usize) -> Option<(usize, usize)> {
        containing(&self.reservations, address, |&size| size).map(|(start, &size)| (start, size))
    }

    pub fn insert(&mut self, address: usize, mut region: Region) -> usize {
        self.last_buffer_id += 1;
        region.buffer_id = self.last_buffer_id;
        self.regions.insert(address, region);
        address
    }

    /// Ends the region that starts at `address`, if there is one.
    pub fn remove(&mut self, address: usize) {
        let Some(region) = self.regions.remove(&address) else {
            return;
        };
        match region.kind {
            Kind::Plain | Kind::Pooled | Kind::Global if region.size <= LARGEST_SMALL => {
                self.free_small(address, &region)
            }
            Kind::Plain | Kind::Pooled | Kind::Global => self.space.give(address, region.size),
            Kind::Managed => self.free_managed(address, &region),
            Kind::Opened | Kind::PoolImport => {
                if let Some(key) = self.opened_at.remove(&address) {
                    self.opened.remove(&key);
                }
                self.space
                    .give(address / PAGE * PAGE, address % PAGE + region.size);
            }
            Kind::Pinned => space::unmap(address, region.size),
            Kind::Mapped => self.update_allocation(region.owner, |it| it.mappings -= 1),
            Kind::Registered | Kind::Graph => {}
        }
        if let (Kind::Pooled, Ok(pool)) = (region.kind, self.pools.get(region.owner)) {
            pool.held -= if region.is_passed_on { 0 } else { region.size };
            pool.used -= region.freed_on.map_or(region.size, |_| 0);
            let passed_on = region
                .block
                .as_ref()
                .filter(|_| region.is_passed_on && !pool.exported)
                .map(|it| it.serial());
            let last_hold = region.block.filter(|block| Arc::strong_count(block) == 1);
            pool.unused.extend(last_hold);
            pool.trim_to(pool.release_threshold as usize);
            passed_on.inspect(|&serial| self.trim_to_last_owner(serial));
        }
    }

    /// Once one region alone has the block, a pool can use what that region does not need.
    fn trim_to_last_owner(&mut self, serial: u64) {
        for region in self.regions.values_mut() {
            if let Some(block) = region.block.as_mut().and_then(Arc::get_mut)
                && block.serial() == serial
                && block.size() - region.size >= PAGE
            {
                block.truncate(region.size);
            }
        }
    }

    /// Changes an allocation's counts, and ends it if nothing holds it any more.
    pub fn update_allocation(&mut self, handle: Handle, change: impl FnOnce(&mut Allocation)) {
        if let Ok(allocation) = self.allocations.get(handle) {
            change(allocation);
            if allocation.references == 0 && allocation.mappings == 0 {
                self.allocations.0.remove(&handle);
            }
        }
    }

    /// Removes the spent memory after a wait for one stream, or for all. A stream's query is no wait.
    pub fn remove_spent(&mut self, waited_for: Option<Handle>) {
        for address in std::mem::take(&mut self.spent) {
            match self.regions.get(&address).and_then(|it| it.freed_on) {
                Some(stream) if waited_for.is_none_or(|it| it == stream) => self.remove(address),
                Some(_) => self.spent.push(address),
                None => {}
            }
        }
    }

    pub fn remove_owned_by(&mut self, context: Handle) {
        let owned = self
            .regions
            .iter()
            .filter(|(_, region)| region.owner == context);
        for address in owned.map(|(&address, _)| address).collect::<Vec<_>>() {
            self.remove(address);
        }
        self.small.remove(&context);
    }

    /// Gives a managed region addresses that the CPU can use. Small ones share pages, as device memory does.
    pub fn allocate_managed(&mut self, region: Region) -> Status<usize> {
        let is_small = region.size <= LARGEST_SMALL;
        let size = region.size.min(PAGE).next_multiple_of(ALIGNMENT);
        let free = self.small_managed.entry(region.owner).or_default();
        if is_small && let Some(address) = free.take(size, 1) {
            return Ok(self.insert(address, region));
        }
        let length = if is_small { PAGE } else { region.size };
        let address = self.space.take(length, PAGE, 0)?;
        let mapped = (self.space).remap(address, length, ProtFlags::READ | ProtFlags::WRITE);
        mapped.inspect_err(|_| self.space.give(address, length))?;
        if is_small {
            free.give(address + size, PAGE - size, |_| false);
        }
        Ok(self.insert(address, region))
    }

    fn free_managed(&mut self, address: usize, region: &Region) {
        let (mut start, mut length) = (address, region.size);
        if length <= LARGEST_SMALL {
            let free = self.small_managed.entry(region.owner).or_default();
            free.give(address, length.next_multiple_of(ALIGNMENT), |border| {
                border % PAGE != 0
            });
            (start, length) = (address / PAGE * PAGE, PAGE);
            if !free.take_at(start, PAGE) {
                return;
            }
        }
        if self.space.remap(start, length, ProtFlags::empty()).is_ok() {
            self.space.give(start, length);
        }
    }

    fn free_small(&mut self, address: usize, region: &Region) {
        let free = self.small.entry(region.owner).or_default();
        free.give(address, region.size.next_multiple_of(ALIGNMENT), |border| {
            border % PAGE != 0
        });
        let page = address / PAGE * PAGE;
        if free.take_at(page, PAGE) {
            self.shared_pages.remove(&page);
            self.space.give(page, PAGE);
        }
    }
}

impl Gpu {
    /// Takes device memory. On a full device, the process's pools first give their unused memory back.
    pub fn new_block(&mut self, device: usize, size: usize) -> Status<Arc<Block>> {
        let (node, physical) = (self.driver.node, self.devices[device].physical);
        let block = Block::new(node, physical, size).or_else(|_| {
            let pools = self.memory.pools.0.values_mut();
            pools
                .filter(|pool| pool.device == device)
                .for_each(|pool| pool.trim_to(0));
            Block::new(node, physical, size)
        });
        block.map(Arc::new)
    }

    /// Gives a plain, pooled or global region, which is not empty, memory and an address.
    pub fn allocate(&mut self, mut region: Region) -> Status<usize> {
        let address = if region.size <= LARGEST_SMALL {
            let address = self.take_small(&region)?;
            region.block = self
                .memory
                .shared_pages
                .get(&(address / PAGE * PAGE))
                .cloned();
            address
        } else {
            if region.block.is_none() {
                region.block = Some(self.new_block(region.device, region.size)?);
            }
            self.memory.space.take(region.size, PAGE, 0)?
        };
        Ok(self.memory.insert(address, region))
    }

    fn take_small(&mut self, region: &Region) -> Status<usize> {
        let size = region.size.next_multiple_of(ALIGNMENT);
        if let Some(address) = self
            .memory
            .small
            .entry(region.owner)
            .or_default()
            .take(size, 1)
        {
            return Ok(address);
        }
        let block = self.new_block(region.device, PAGE)?;
        let page = self.memory.space.take(PAGE, PAGE, 0)?;
        self.memory.shared_pages.insert(page, block);
        self.memory
            .small
            .entry(region.owner)
            .or_default()
            .give(page + size, PAGE - size, |_| false);
        Ok(page)
    }
}
