//! The functions of `gsan.h` that describe the layout and the allocations.

use std::ffi::{c_int, c_void};

use super::gpumem_gsan_pool_t;
use crate::base::process;
use crate::capi::guard::required;
use crate::capi::native::status::{gpumem_status_t, status};
use crate::driver::{Device, devices};
use crate::interpose::startup;
use crate::triton::gsan::layout::{self, Pool};
use crate::triton::gsan::{allocation, setup};

/// The sizes, in bytes, that the selected release of Triton has built into its kernels.
#[repr(C)]
pub struct gpumem_gsan_layout_t {
    /// The size of the reservation for real and shadow memory, which is also its alignment.
    pub reserve_size: usize,
    /// The size of a shadow cell in the normal pool. Each cell watches 4 bytes of real memory.
    pub shadow_cell_size: usize,
    /// The distance from one rank's runtime state to the next rank's.
    pub state_stride: usize,
}

/// Where the parts of one rank's runtime state lie in device memory.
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

/// The real memory of one allocation, and the shadow that watches it.
#[repr(C)]
pub struct gpumem_gsan_regions_t {
    pub real: *mut c_void,
    pub real_size: usize,
    pub shadow: *mut c_void,
    pub shadow_size: usize,
    pub pool: gpumem_gsan_pool_t,
}

/// Gives the layout of the selected release of Triton. The call needs no GPU.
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

/// Gives the bases of the reservations for allocations and for runtime state, and makes them if need be.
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

/// Gives the rank of `device`. Returns `GPUMEM_ERR_INVALID_ARGUMENT` if the configured ranks leave it out.
#[unsafe(no_mangle)]
pub extern "C" fn gpumem_gsan_get_rank(device: c_int, rank: Option<&mut c_int>) -> gpumem_status_t {
    status("gpumem_gsan_get_rank", || {
        let rank = required(rank, "rank")?;
        startup::start()?;
        *rank = setup::rank_of(Device(device))? as c_int;
        Ok(())
    })
}

/// Gives the layout of a rank's runtime state. Returns `GPUMEM_ERR_UNSUPPORTED` until the rank's device has
/// been used, or its state has been imported.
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

/// Gives the regions of the allocation or import whose real memory holds `ptr`.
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

/// Sets `live` to 1 if any allocation or import has not been freed, else to 0. The call needs no GPU.
#[unsafe(no_mangle)]
pub extern "C" fn gpumem_gsan_has_live_allocations(live: Option<&mut c_int>) -> gpumem_status_t {
    status("gpumem_gsan_has_live_allocations", || {
        process::refuse_in_forked_child()?;
        *required(live, "live")? = allocation::has_live_allocations().into();
        Ok(())
    })
}

/// Says whether the device advertises fabric handles. The process may still lack the permission to use them.
#[unsafe(no_mangle)]
pub extern "C" fn gpumem_gsan_supports_fabric(
    device: c_int,
    supported: Option<&mut c_int>,
) -> gpumem_status_t {
    status("gpumem_gsan_supports_fabric", || {
        let supported = required(supported, "supported")?;
        startup::start()?;
        *supported = devices::check(device)?.advertises_fabric()?.into();
        Ok(())
    })
}
