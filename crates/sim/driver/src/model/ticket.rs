//! The 64 bytes behind every kind of shareable handle, and the descriptors that carry them.

use super::region::Region;
use crate::node::BlockName;
use gpumem_sim_common::args::Out;
use gpumem_sim_common::settings::PAGE;
use gpumem_sim_common::status::*;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::fd::{BorrowedFd, IntoRawFd};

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
