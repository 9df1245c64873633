//! Every range of addresses that the driver knows, and what stands behind it.

use super::free_list::FreeList;
use super::handle::{Handle, Table};
use super::pool::Pool;
use super::region::{Kind, Region};
use super::space::{self, Space, containing};
use super::ticket::Ticket;
use crate::node::Block;
use gpumem_sim_common::settings::PAGE;
use gpumem_sim_common::status::*;
use rustix::mm::ProtFlags;
use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

pub const ALIGNMENT: usize = 512;
/// Allocations up to this size share pages.
pub const LARGEST_SMALL: usize = PAGE / 2;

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

    /// Takes `size` bytes from the owner's shared pages, if one of them has room.
    pub fn take_from_shared_pages(&mut self, owner: Handle, size: usize) -> Option<usize> {
        self.small.entry(owner).or_default().take(size, 1)
    }

    /// Makes `block` a shared page of the owner's, with its first `size` bytes taken. Returns its address.
    pub fn add_shared_page(
        &mut self,
        owner: Handle,
        block: Arc<Block>,
        size: usize,
    ) -> Status<usize> {
        let page = self.space.take(PAGE, PAGE, 0)?;
        self.shared_pages.insert(page, block);
        let free = self.small.entry(owner).or_default();
        free.give(page + size, PAGE - size, |_| false);
        Ok(page)
    }

    pub fn shared_page_at(&self, address: usize) -> Option<Arc<Block>> {
        self.shared_pages.get(&(address / PAGE * PAGE)).cloned()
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
