//! Gives regions their device memory, which comes from the node, and their addresses.

use crate::model::Gpu;
use crate::model::memory::{ALIGNMENT, LARGEST_SMALL};
use crate::model::region::Region;
use crate::node::Block;
use gpumem_sim_common::settings::PAGE;
use gpumem_sim_common::status::*;
use std::sync::Arc;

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
            region.block = self.memory.shared_page_at(address);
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
        if let Some(address) = self.memory.take_from_shared_pages(region.owner, size) {
            return Ok(address);
        }
        let block = self.new_block(region.device, PAGE)?;
        self.memory.add_shared_page(region.owner, block, size)
    }
}
