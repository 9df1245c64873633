//! The functions of `kernel.h`, which do the work of Triton's `cuda_utils` module.

use std::ffi::{CStr, c_char, c_int, c_void};

use super::guard::{non_null, required};
use super::native::status::{gpumem_status_t, status};
use crate::base::error::{Result, invalid};
use crate::base::process;
use crate::driver::devices;
use crate::driver::kernel::*;
use crate::interpose::startup;
use crate::triton::context;
use crate::triton::kernel::{module, tma};

/// The size of a `CUtensorMap`.
pub const GPUMEM_TMA_DESCRIPTOR_SIZE: usize = 128;

/// The properties of a device that Triton asks for.
#[repr(C)]
pub struct gpumem_device_properties_t {
    /// The most bytes of shared memory that one block can opt in to.
    pub max_shared_memory: c_int,
    /// The most registers that one block can use.
    pub max_registers: c_int,
    pub multiprocessor_count: c_int,
    pub warp_size: c_int,
    pub sm_clock_khz: c_int,
    pub memory_clock_khz: c_int,
    pub memory_bus_bits: c_int,
}

/// A loaded kernel, and the resources that it uses.
#[repr(C)]
pub struct gpumem_kernel_t {
    /// A `CUmodule`.
    pub module: *mut c_void,
    /// A `CUfunction`.
    pub function: *mut c_void,
    /// The registers that each thread uses.
    pub registers: c_int,
    /// Each thread's local memory, in words of 4 bytes.
    pub spills: c_int,
    /// The most threads with which one block can be launched.
    pub max_threads: c_int,
}

/// Gives the properties of `device`. The call creates no context.
#[unsafe(no_mangle)]
pub extern "C" fn gpumem_kernel_device_properties(
    device: c_int,
    properties: Option<&mut gpumem_device_properties_t>,
) -> gpumem_status_t {
    status("gpumem_kernel_device_properties", || {
        let properties = required(properties, "properties")?;
        startup::start()?;
        let device = devices::check(device)?;
        let get = |attribute| device.attribute(attribute);
        *properties = gpumem_device_properties_t {
            max_shared_memory: get(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?,
            max_registers: get(CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK)?,
            multiprocessor_count: get(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
            warp_size: get(CU_DEVICE_ATTRIBUTE_WARP_SIZE)?,
            sm_clock_khz: get(CU_DEVICE_ATTRIBUTE_CLOCK_RATE)?,
            memory_clock_khz: get(CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE)?,
            memory_bus_bits: get(CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH)?,
        };
        Ok(())
    })
}

/// Loads the kernel `name` from a cubin, a fat binary or PTX text, ready for launches with `shared`
/// bytes of dynamic shared memory. It goes into the current context if that is on `device`, and
/// else into the device's primary context.
///
/// # Safety
/// `name` is a C string, and `image` has `size` bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpumem_kernel_load(
    name: *const c_char,
    image: *const c_void,
    size: usize,
    shared: c_int,
    device: c_int,
    kernel: Option<&mut gpumem_kernel_t>,
) -> gpumem_status_t {
    status("gpumem_kernel_load", || {
        let kernel = required(kernel, "kernel")?;
        non_null(name, "name")?;
        non_null(image, "image")?;
        // SAFETY: neither is NULL, and the caller vouches for the rest.
        let (name, image) = unsafe {
            (
                CStr::from_ptr(name),
                std::slice::from_raw_parts(image.cast(), size),
            )
        };
        startup::start()?;
        let loaded = module::load(name, image, shared, devices::check(device)?)?;
        *kernel = gpumem_kernel_t {
            module: loaded.module as *mut c_void,
            function: loaded.function.0 as *mut c_void,
            registers: loaded.registers,
            spills: loaded.spills,
            max_threads: loaded.max_threads,
        };
        Ok(())
    })
}

/// Unloads a module from `gpumem_kernel_load`. It succeeds too if a device reset has ended it.
#[unsafe(no_mangle)]
pub extern "C" fn gpumem_kernel_unload(module: *mut c_void) -> gpumem_status_t {
    status("gpumem_kernel_unload", || {
        process::refuse_in_forked_child()?;
        module::unload(module as usize)
    })
}

/// Gives how many clusters of x * y * z blocks run at once, each block with 128 threads and `shared`
/// bytes. `function` is a live `CUfunction`; its attributes are left as they were.
#[unsafe(no_mangle)]
pub extern "C" fn gpumem_kernel_max_active_clusters(
    function: *mut c_void,
    shared: c_int,
    x: c_int,
    y: c_int,
    z: c_int,
    count: Option<&mut c_int>,
) -> gpumem_status_t {
    status("gpumem_kernel_max_active_clusters", || {
        let count = required(count, "count")?;
        startup::start()?;
        *count = module::max_active_clusters(KernelFunction(function as usize), shared, [x, y, z])?;
        Ok(())
    })
}

/// Sets the size of the buffer for kernels' `printf`, in the current context or else in device 0's. Once a
/// kernel has printed, only the present size is accepted.
#[unsafe(no_mangle)]
pub extern "C" fn gpumem_kernel_set_printf_fifo_size(size: usize) -> gpumem_status_t {
    status("gpumem_kernel_set_printf_fifo_size", || {
        startup::start()?;
        let _entered = context::enter(devices::current()?)?;
        set_printf_fifo_size(size)
    })
}

/// # Safety
/// `descriptor` is NULL or has room for `capacity` bytes.
unsafe fn write_descriptor(tiling: Tiling, descriptor: *mut c_void, capacity: usize) -> Result<()> {
    non_null(descriptor, "descriptor")?;
    if capacity < GPUMEM_TMA_DESCRIPTOR_SIZE {
        return Err(invalid!(
            "a descriptor needs {GPUMEM_TMA_DESCRIPTOR_SIZE} bytes, and the buffer has {capacity}"
        ));
    }
    startup::start()?;
    let _entered = context::enter(devices::current()?)?;
    let map = tiling.encode()?;
    // SAFETY: there is room for it.
    unsafe { descriptor.cast::<CUtensorMap>().write_unaligned(map) };
    Ok(())
}

/// Describes `length` elements of 1, 2 or 4 bytes at `tensor`, moved `tile` at a time, without
/// swizzling. `descriptor` needs no alignment here, and is unchanged after a failure.
///
/// # Safety
/// `descriptor` is host memory with room for `capacity` bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpumem_kernel_tma_1d(
    tensor: *const c_void,
    length: u64,
    tile: u32,
    element_size: c_int,
    descriptor: *mut c_void,
    capacity: usize,
) -> gpumem_status_t {
    status("gpumem_kernel_tma_1d", || {
        let tiling = tma::vector(tensor as usize, length, tile, element_size)?;
        // SAFETY: the caller vouches for the buffer.
        unsafe { write_descriptor(tiling, descriptor, capacity) }
    })
}

/// As `gpumem_kernel_tma_1d`, for a dense row-major matrix. A tile's row is 32, 64 or at least 128
/// bytes, and is swizzled over that width. One copy moves at most 128 bytes of each row.
///
/// # Safety
/// `descriptor` is host memory with room for `capacity` bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpumem_kernel_tma_2d(
    tensor: *const c_void,
    rows: u64,
    columns: u64,
    tile_rows: u32,
    tile_columns: u32,
    element_size: c_int,
    descriptor: *mut c_void,
    capacity: usize,
) -> gpumem_status_t {
    status("gpumem_kernel_tma_2d", || {
        let tile = [tile_rows, tile_columns];
        let tiling = tma::matrix(tensor as usize, [rows, columns], tile, element_size)?;
        // SAFETY: the caller vouches for the buffer.
        unsafe { write_descriptor(tiling, descriptor, capacity) }
    })
}
