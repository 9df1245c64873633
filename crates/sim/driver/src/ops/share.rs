//! Checks which handle types can be made, and imports the memory that a ticket names.

use crate::model::memory::Opened;
use crate::model::region::{Kind, Region, Rights};
use crate::model::ticket::{HANDLE_DESCRIPTOR, HANDLE_FABRIC, Ticket};
use crate::model::{Gpu, Handle};
use crate::node::Block;
use gpumem_sim_common::settings::{Fabric, PAGE};
use gpumem_sim_common::status::*;
use std::sync::Arc;

impl Gpu {
    /// Fails as the driver does unless memory with these handle types can be made here.
    pub fn check_handle_types(&self, types: u32) -> Status {
        ensure(
            types & !(HANDLE_DESCRIPTOR | HANDLE_FABRIC) == 0,
            INVALID_VALUE,
        )?;
        match self.driver.settings.fabric {
            _ if types & HANDLE_FABRIC == 0 => Ok(()),
            _ if !self.knows_fabric() => Err(INVALID_VALUE),
            Fabric::Working => Ok(()),
            Fabric::NotPermitted => Err(NOT_PERMITTED),
            Fabric::Unsupported | Fabric::NotSupported => Err(NOT_SUPPORTED),
        }
    }

    pub fn knows_fabric(&self) -> bool {
        self.driver.settings.driver >= 12030
    }

    /// The block that a ticket names, and the ordinal of its device.
    pub fn import_block(&self, ticket: &Ticket) -> Status<(Arc<Block>, usize)> {
        let block = Block::import(ticket.block)?;
        let device = self.ordinal_of_physical(block.physical_device)?;
        Ok((Arc::new(block), device))
    }

    /// Maps the buffer that a ticket names, for use from the device `user`. Bytes that the owner has
    /// mapped already, even as an earlier buffer, keep their address. An open buffer that
    /// shares only some of the bytes makes an IPC open fail, as does one that another context of the device has.
    pub fn import_region(
        &mut self,
        ticket: &Ticket,
        kind: Kind,
        owner: Handle,
        user: usize,
    ) -> Status<usize> {
        let key = (
            owner,
            Ticket {
                buffer_id: 0,
                seal: 0,
                ..*ticket
            },
        );
        if let Some(opened) = self.memory.opened.get_mut(&key) {
            opened.count += 1;
            return Ok(opened.address);
        }
        let bytes = |it: &Ticket| it.offset as usize..it.offset as usize + it.size;
        let is_in_the_way = |(opener, other): &(Handle, Ticket)| {
            let (old, new) = (bytes(other), bytes(ticket));
            let overlaps = old.start < new.end && new.start < old.end;
            *opener == owner && other.block == ticket.block && overlaps
        };
        let is_blocked = kind == Kind::Opened && self.memory.opened.keys().any(is_in_the_way);
        ensure(!is_blocked, ALREADY_MAPPED)?;
        let is_open_elsewhere = |(opener, other): &(Handle, Ticket)| {
            *other == key.1
                && self
                    .contexts
                    .0
                    .get(opener)
                    .is_some_and(|it| it.device == user)
        };
        let is_taken = kind == Kind::Opened && self.memory.opened.keys().any(is_open_elsewhere);
        ensure(!is_taken, INVALID_HANDLE)?;
        let (block, device) = self.import_block(ticket)?;
        ensure(self.can_reach(user, device), PEER_ACCESS_UNSUPPORTED)?;
        let offset = ticket.offset as usize;
        let start = self.memory.space.take(offset + ticket.size, PAGE, 0)?;
        let mut region = Region::new(kind, ticket.size, device, owner);
        region.block = Some(block);
        region.rights.set(user, Rights::READ_WRITE);
        let address = self.memory.insert(start + offset, region);
        self.memory.opened.insert(key, Opened { address, count: 1 });
        self.memory.opened_at.insert(address, key);
        Ok(address)
    }
}
