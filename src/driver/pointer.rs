//! What the driver knows of an address. These queries need no context, and create none.

use std::ffi::c_void;
use std::ops::Range;

use super::api::{cuPointerGetAttributes, cuPointerSetAttribute};
use super::sys::*;
use super::{Context, Device};
use crate::base::error::Result;
use crate::base::readable::is_readable;
use crate::base::sync::{Rank, RwLock};

#[repr(i32)]
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum MemoryType {
    Unregistered = 0,
    Host = 1,
    Device = 2,
    Managed = 3,
}

/// The answer to a pointer query, as `cudaPointerGetAttributes` gives it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Location {
    pub memory: MemoryType,
    pub device: Device,
}

impl Location {
    pub const UNREGISTERED: Location = Location {
        memory: MemoryType::Unregistered,
        device: Device(-2),
    };

    pub fn on(device: Device) -> Location {
        Location {
            memory: MemoryType::Device,
            device,
        }
    }

    /// Counts host memory that the CPU cannot read as device memory, or an MPI would copy it with the CPU.
    /// The driver calls VMM memory on a NUMA node host memory even if only GPUs have access to it.
    fn of(address: usize, memory: u64, managed: u64, device: u64, context: u64) -> Location {
        let memory = match memory as u32 {
            0 => return Location::UNREGISTERED,
            _ if managed != 0 => MemoryType::Managed,
            CU_MEMORYTYPE_HOST if context != 0 || is_readable(address) => MemoryType::Host,
            _ => MemoryType::Device,
        };
        let device = Device(device as i32);
        Location { memory, device }
    }
}

#[derive(Debug, Clone)]
pub struct Attributes {
    pub location: Location,
    /// The allocation, or for VMM memory the whole reservation.
    pub range: Range<usize>,
    /// For VMM memory, the one segment.
    pub mapping: Range<usize>,
    /// The driver's id of the buffer, which is never reused in a process.
    pub buffer_id: u64,
    pub context: Option<Context>,
    pub pool: Option<usize>,
    pub has_legacy_ipc: bool,
    pub handle_types: u32,
    /// Whether the driver calls the memory host memory, whatever `location` says.
    pub is_on_host: bool,
}

/// This lock keeps queries apart from unmaps. Driver 580 crashes if an address is asked about while another
/// thread unmaps it, and gpumem asks about neighbouring segments and about memory that its threads release.
static ADDRESS_SPACE: RwLock<()> = RwLock::new(Rank::AddressSpace, ());

/// Runs a driver call that looks an address up.
pub fn while_nothing_is_unmapped<T>(call: impl FnOnce() -> T) -> T {
    let _guard = ADDRESS_SPACE.read();
    call()
}

/// Runs a driver call that maps or unmaps VMM memory.
pub fn while_nothing_is_asked<T>(call: impl FnOnce() -> T) -> T {
    let _guard = ADDRESS_SPACE.write();
    call()
}

/// Reads each attribute into a `u64`. No value is larger, and both supported architectures are little-endian.
fn ask<const N: usize>(names: [i32; N], address: usize) -> Result<[u64; N]> {
    let mut values = [0u64; N];
    let first = values.as_mut_ptr();
    let places: [*mut c_void; N] = std::array::from_fn(|index| first.wrapping_add(index).cast());
    // SAFETY: both arrays have N elements, and each place has room for its value.
    let call =
        || unsafe { cuPointerGetAttributes(N as u32, names.as_ptr(), places.as_ptr(), address) };
    while_nothing_is_unmapped(call)?;
    Ok(values)
}

/// Declares a variable for each attribute of `address`, and fills them all with one call.
macro_rules! ask {
    ($address:ident: $($variable:ident = $name:ident,)*) => {
        let [$($variable),*] = ask([$($name),*], $address)?;
    };
}

pub fn locate(address: usize) -> Result<Location> {
    ask! { address:
        memory = CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
        managed = CU_POINTER_ATTRIBUTE_IS_MANAGED,
        device = CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
        context = CU_POINTER_ATTRIBUTE_CONTEXT,
    }
    Ok(Location::of(address, memory, managed, device, context))
}

/// Gives the driver's attributes of `address`, or `None` where CUDA has no memory.
pub fn attributes(address: usize) -> Result<Option<Attributes>> {
    ask! { address:
        memory = CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
        managed = CU_POINTER_ATTRIBUTE_IS_MANAGED,
        device = CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
        base = CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
        size = CU_POINTER_ATTRIBUTE_RANGE_SIZE,
        mapping_base = CU_POINTER_ATTRIBUTE_MAPPING_BASE_ADDR,
        mapping_size = CU_POINTER_ATTRIBUTE_MAPPING_SIZE,
        buffer_id = CU_POINTER_ATTRIBUTE_BUFFER_ID,
        context = CU_POINTER_ATTRIBUTE_CONTEXT,
        pool = CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE,
        legacy = CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE,
        handle_types = CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES,
    }
    let location = Location::of(address, memory, managed, device, context);
    let range = |base: u64, size: u64| base as usize..base.saturating_add(size) as usize;
    Ok((location != Location::UNREGISTERED).then(|| Attributes {
        location,
        range: range(base, size),
        mapping: range(mapping_base, mapping_size),
        buffer_id,
        context: Context::from_handle(context as usize),
        pool: (pool != 0).then_some(pool as usize),
        has_legacy_ipc: legacy != 0,
        handle_types: handle_types as u32,
        is_on_host: memory as u32 == CU_MEMORYTYPE_HOST,
    }))
}

/// Gives the driver's id of the buffer at `address`, or `None` where CUDA has no memory.
pub fn buffer_id(address: usize) -> Result<Option<u64>> {
    ask! { address:
        memory = CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
        id = CU_POINTER_ATTRIBUTE_BUFFER_ID,
    }
    Ok((memory != 0).then_some(id))
}

pub fn set_sync_memops(address: usize, is_on: bool) -> Result<()> {
    let value = u32::from(is_on);
    // SAFETY: the driver reads a boolean of at most four bytes there.
    unsafe {
        cuPointerSetAttribute(
            (&raw const value).cast::<c_void>(),
            CU_POINTER_ATTRIBUTE_SYNC_MEMOPS,
            address,
        )
    }
}
