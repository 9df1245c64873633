//! Questions about the layout and about allocations.

use std::ffi::{c_int, c_void};

use super::gpumem_gsan_pool_t;
use crate::base::process;
use crate::capi::guard::required;
use crate::capi::native::status::{gpumem_status_t, status};
use crate::driver::{Device, devices, sys};
use crate::interpose::startup;
use crate::triton::gsan::layout::{self, Pool};
use crate::triton::gsan::{allocation, setup};

#[repr(C)]
pub struct gpumem_gsan_layout_t {
    /// Of the reservation for real and shadow memory, which is aligned to this too.
    pub reserve_size: usize,
    /// Of a cell in the normal pool, which watches 4 bytes.
    pub shadow_cell_size: usize,
    /// From one rank's runtime state to the next.
    pub state_stride: usize,
}

#[repr(C)]
pub struct gpumem_gsan_state_layout_t {
    pub global_state: *mut c_void,
    /// The first of `num_sms` records.
    pub thread_states: *mut c_void,
    pub thread_state_stride: usize,
    /// The offset of a record's vector clock.
    pub thread_state_header_size: usize,
    pub num_sms: c_int,
    pub num_threads: c_int,
    pub clock_buffer_size: c_int,
}

#[repr(C)]
pub struct gpumem_gsan_regions_t {
    pub real: *mut c_void,
    pub real_size: usize,
    pub shadow: *mut c_void,
    pub shadow_size: usize,
    pub pool: gpumem_gsan_pool_t,
}

/// The selected Triton's layout. Needs no GPU.
#[unsafe(no_mangle)]
pub extern "C" fn gpumem_gsan_get_layout(
    layout: Option<&mut gpumem_gsan_layout_t>,
) -> gpumem_status_t {
    status("gpumem_gsan_get_layout", || {
        process::refuse_in_forked_child()?;
        let selected = setup::layout();
        *required(layout, "layout")? = gpumem_gsan_layout_t {
            reserve_size: selected.reserve_size,
            shadow_cell_size: selected.pool(Pool::Normal)?.cell_size,
            state_stride: layout::STATE_STRIDE,
        };
        Ok(())
    })
}

/// The bases of the two reservations, which are made now if need be.
#[unsafe(no_mangle)]
pub extern "C" fn gpumem_gsan_get_bases(
    reserve: Option<&mut *mut c_void>,
    globals: Option<&mut *mut c_void>,
) -> gpumem_status_t {
    status("gpumem_gsan_get_bases", || {
        let (reserve, globals) = (required(reserve, "reserve")?, required(globals, "globals")?);
        startup::start()?;
        let space = setup::space()?;
        *reserve = space.reserve_base() as *mut c_void;
        *globals = space.globals_base() as *mut c_void;
        Ok(())
    })
}

/// `GPUMEM_ERR_INVALID_ARGUMENT` for a device that the topology leaves out.
#[unsafe(no_mangle)]
pub extern "C" fn gpumem_gsan_get_rank(device: c_int, rank: Option<&mut c_int>) -> gpumem_status_t {
    status("gpumem_gsan_get_rank", || {
        let rank = required(rank, "rank")?;
        startup::start()?;
        *rank = setup::rank_of(Device(device))? as c_int;
        Ok(())
    })
}

/// `GPUMEM_ERR_UNSUPPORTED` until the rank's device has been used, or its state imported.
#[unsafe(no_mangle)]
pub extern "C" fn gpumem_gsan_get_state_layout(
    rank: c_int,
    layout: Option<&mut gpumem_gsan_state_layout_t>,
) -> gpumem_status_t {
    status("gpumem_gsan_get_state_layout", || {
        let layout = required(layout, "layout")?;
        startup::start()?;
        let (address, shape) = setup::state_of(rank)?;
        *layout = gpumem_gsan_state_layout_t {
            global_state: address as *mut c_void,
            thread_states: (address + layout::GLOBAL_STATE_SIZE) as *mut c_void,
            thread_state_stride: shape.record_size(),
            thread_state_header_size: layout::VECTOR_CLOCK_OFFSET,
            num_sms: shape.sms.into(),
            num_threads: shape.threads().into(),
            clock_buffer_size: shape.clock_buffer_size.into(),
        };
        Ok(())
    })
}

/// The allocation or import whose real memory holds `ptr`.
#[unsafe(no_mangle)]
pub extern "C" fn gpumem_gsan_get_regions(
    ptr: *const c_void,
    regions: Option<&mut gpumem_gsan_regions_t>,
) -> gpumem_status_t {
    status("gpumem_gsan_get_regions", || {
        let regions = required(regions, "regions")?;
        process::refuse_in_forked_child()?;
        let (real, shadow, pool) = allocation::regions(ptr as usize)?;
        *regions = gpumem_gsan_regions_t {
            real: real.start as *mut c_void,
            real_size: real.len(),
            shadow: shadow.start as *mut c_void,
            shadow_size: shadow.len(),
            pool: pool as c_int,
        };
        Ok(())
    })
}

/// Sets `live` to 1 if any allocation or import has not been freed, else to 0. Needs no GPU.
#[unsafe(no_mangle)]
pub extern "C" fn gpumem_gsan_has_live_allocations(live: Option<&mut c_int>) -> gpumem_status_t {
    status("gpumem_gsan_has_live_allocations", || {
        process::refuse_in_forked_child()?;
        *required(live, "live")? = allocation::has_live_allocations().into();
        Ok(())
    })
}

/// Whether the device advertises fabric handles. The process may still lack the permission.
#[unsafe(no_mangle)]
pub extern "C" fn gpumem_gsan_supports_fabric(
    device: c_int,
    supported: Option<&mut c_int>,
) -> gpumem_status_t {
    status("gpumem_gsan_supports_fabric", || {
        let supported = required(supported, "supported")?;
        startup::start()?;
        let attribute = sys::CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_FABRIC_SUPPORTED;
        *supported = match devices::check(device)?.attribute(attribute) {
            // A driver from before fabric handles does not know the attribute.
            Err(error) if error.driver_code() == Some(sys::CUDA_ERROR_INVALID_VALUE) => 0,
            answer => answer?,
        };
        Ok(())
    })
}
