//! The 64-byte IPC handle.

use bytemuck::{Pod, Zeroable};

use crate::base::error::{Error, Result, invalid};
use crate::driver::PAGE;
use crate::driver::sys::CUuuid;

pub const MAGIC: [u8; 3] = *b"GPM";
/// The one version number of the handle, the messages and the shared table.
pub const PROTOCOL: u8 = 3;
/// A handle with a nonce from here up is current until its memory is released, whoever owns that
/// meanwhile. The rest of such a nonce says at which page of the memory the handle opens.
pub const LASTING: u64 = u64::MAX << 32;

#[repr(C)]
#[derive(Clone, Copy, PartialEq, Eq, Pod, Zeroable)]
pub struct IpcHandle {
    pub(in crate::ipc) magic: [u8; 3],
    pub(in crate::ipc) protocol: u8,
    /// The exporter's pid, for error messages only: it means nothing in another namespace, and is reused.
    pub(in crate::ipc) pid: u32,
    /// This random id names the exporter's socket.
    pub(in crate::ipc) exporter: u64,
    pub(in crate::ipc) id: ExportId,
    /// The nonce changes when a cache gives the same memory to a new owner. No issued handle has 0.
    pub(in crate::ipc) nonce: u64,
    pub(in crate::ipc) token: [u8; 16],
    pub(in crate::ipc) device: CUuuid,
}

/// An id names a piece of exported memory until the exporter releases it.
#[repr(C)]
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Pod, Zeroable)]
pub struct ExportId {
    pub slot: u32,
    /// The generation counts the uses of the slot.
    pub generation: u32,
}

impl IpcHandle {
    /// Casts `bytes` with no check. The result may only be compared with a valid handle, or passed on.
    #[inline(always)]
    pub fn unchecked(bytes: &[u8; 64]) -> IpcHandle {
        bytemuck::cast(*bytes)
    }

    /// Gives a handle of `process` on `device` that names no memory yet.
    pub(in crate::ipc) fn blank(process: u64, device: CUuuid) -> IpcHandle {
        IpcHandle {
            magic: MAGIC,
            protocol: PROTOCOL,
            pid: std::process::id(),
            exporter: process,
            device,
            ..IpcHandle::zeroed()
        }
    }

    pub fn parse(bytes: &[u8; 64]) -> Result<IpcHandle> {
        let handle = IpcHandle::unchecked(bytes);
        if handle.magic != MAGIC || handle.nonce == 0 {
            return Err(invalid!(
                "the IPC handle is malformed: gpumem did not make it"
            ));
        }
        if handle.protocol != PROTOCOL {
            return Err(invalid!(
                "the IPC handle is of protocol {}, and this gpumem speaks {PROTOCOL}: every rank must load the same version of gpumem",
                handle.protocol
            ));
        }
        Ok(handle)
    }

    pub fn is_gpumems(bytes: &[u8; 64]) -> bool {
        bytes.starts_with(&MAGIC)
    }

    /// Gives the form that an MPI gets, whose open gives the address `offset` bytes into the memory.
    pub fn lasting(self, offset: usize) -> IpcHandle {
        let nonce = LASTING | (offset / PAGE) as u64;
        IpcHandle { nonce, ..self }
    }

    /// The offset into the memory at which the handle opens, which is 0 unless the handle is lasting.
    #[inline]
    pub fn offset(&self) -> usize {
        self.nonce.saturating_sub(LASTING) as usize * PAGE
    }

    #[inline]
    pub fn is_lasting(&self) -> bool {
        self.nonce >= LASTING
    }

    pub fn device(&self) -> CUuuid {
        self.device
    }

    pub fn exporter(&self) -> u64 {
        self.exporter
    }

    pub fn to_bytes(self) -> [u8; 64] {
        bytemuck::cast(self)
    }

    /// Whether the handles agree in all but the nonce. This takes constant time, to keep the token secret.
    #[inline]
    pub(in crate::ipc) fn names_same_memory(&self, other: &IpcHandle) -> bool {
        const NONCE: usize = std::mem::offset_of!(IpcHandle, nonce) / 8;
        let (ours, theirs): (&[u64; 8], &[u64; 8]) =
            (bytemuck::cast_ref(self), bytemuck::cast_ref(other));
        let words = (0..8).filter(|&index| index != NONCE);
        let difference = words.fold(0, |all, index| all | (ours[index] ^ theirs[index]));
        // The compiler would otherwise stop at the first difference.
        std::hint::black_box(difference) == 0
    }
}

pub fn not_issued() -> Error {
    invalid!("the IPC handle is malformed: its exporter did not issue it")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_byte_is_checked_by_someone() {
        let handle = IpcHandle {
            nonce: 5,
            ..IpcHandle::blank(0, [0; 16])
        };
        assert!(IpcHandle::parse(&handle.to_bytes()).is_ok_and(|parsed| parsed == handle));
        for index in 0..64 {
            let mut bytes = handle.to_bytes();
            bytes[index] ^= 0x10;
            let accepted = IpcHandle::parse(&bytes)
                .is_ok_and(|other| other.names_same_memory(&handle) && other.nonce == handle.nonce);
            assert!(!accepted, "byte {index}");
        }
    }
}
