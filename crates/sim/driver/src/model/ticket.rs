//! The 64 bytes behind every kind of shareable handle, and the descriptors that carry them.

use super::Gpu;
use super::Handle;
use super::memory::{Kind, Opened, Region, Rights};
use crate::node::{Block, BlockName};
use gpumem_sim_common::args::Out;
use gpumem_sim_common::settings::{Fabric, PAGE};
use gpumem_sim_common::status::*;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::fd::{BorrowedFd, IntoRawFd};
use std::sync::Arc;

pub const HANDLE_DESCRIPTOR: u32 = 1;
pub const HANDLE_FABRIC: u32 = 8;

#[derive(Clone, Copy)]
pub enum Purpose {
    Ipc = 1,
    Allocation,
    Pool,
    PoolPointer,
}

#[repr(C)]
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Ticket {
    pub block: BlockName,
    /// The exporting process, or the pool.
    pub origin: u64,
    pub buffer_id: u64,
    pub size: usize,
    pub offset: u32,
    pub physical_device: u32,
    pub handle_types: u32,
    pub rdma: u32,
    /// A hash of the other fields and the purpose, so that a damaged or misplaced handle is refused.
    pub seal: u64,
}

impl Ticket {
    pub fn for_region(address: usize, region: &Region, origin: u64) -> Status<Self> {
        Ok(Self {
            block: region.block.as_ref().ok_or(INVALID_VALUE)?.name(),
            origin,
            buffer_id: region.buffer_id,
            size: region.size,
            offset: (address % PAGE) as u32,
            ..Self::default()
        })
    }

    pub fn sealed(self, purpose: Purpose) -> Self {
        let mut hasher = DefaultHasher::new();
        (Self { seal: 0, ..self }, purpose as u8).hash(&mut hasher);
        Self {
            seal: hasher.finish(),
            ..self
        }
    }

    pub fn checked(self, purpose: Purpose) -> Status<Self> {
        ensure(self == self.sealed(purpose), INVALID_VALUE).map(|()| self)
    }

    /// Writes the ticket as a handle of one of its types: a new descriptor, or a fabric handle.
    pub fn export(self, out: &Out<Self>, handle_type: u32) -> Status {
        ensure(
            handle_type.is_power_of_two() && self.handle_types & handle_type != 0,
            INVALID_VALUE,
        )?;
        if handle_type == HANDLE_FABRIC {
            return out.set(self);
        }
        // SAFETY: for this handle type the caller passes an `int`.
        unsafe { out.cast::<i32>() }.set_with(|| {
            let flags = rustix::fs::MemfdFlags::CLOEXEC;
            let file =
                rustix::fs::memfd_create("gpumem-sim", flags).map_err(|_| OPERATING_SYSTEM)?;
            // SAFETY: a ticket is 64 bytes of integers, with no padding.
            let bytes = unsafe { std::mem::transmute::<Self, [u8; 64]>(self) };
            rustix::io::write(&file, &bytes).map_err(|_| OPERATING_SYSTEM)?;
            Ok(file.into_raw_fd())
        })
    }

    /// Reads and checks a ticket. `handle` is a descriptor's number, or the address of a fabric handle.
    pub fn import(handle: usize, handle_type: u32, purpose: Purpose) -> Status<Self> {
        let mut bytes = [0; 64];
        match handle_type {
            HANDLE_DESCRIPTOR if handle as i32 >= 0 => {
                // SAFETY: the caller keeps its descriptor open for the call.
                let file = unsafe { BorrowedFd::borrow_raw(handle as i32) };
                rustix::io::pread(file, &mut bytes, 0).map_err(|_| INVALID_VALUE)?;
            }
            // SAFETY: for this handle type the caller passes the address of 64 bytes.
            HANDLE_FABRIC if handle != 0 => bytes = unsafe { *(handle as *const [u8; 64]) },
            _ => return Err(INVALID_VALUE),
        }
        // SAFETY: any bytes are valid integers.
        unsafe { std::mem::transmute::<[u8; 64], Self>(bytes) }.checked(purpose)
    }
}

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
    /// mapped already, even as an earlier buffer, keep their address.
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
