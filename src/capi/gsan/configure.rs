//! The functions of `gsan.h` that configure GSan, before its first allocation.

use std::ffi::{CStr, c_char, c_int};
use std::num::NonZeroU16;

use super::share::{gpumem_gsan_handle_type_t, handle_type_from};
use crate::base::error::{Result, invalid};
use crate::base::process;
use crate::capi::guard::{non_null, required};
use crate::capi::native::status::{gpumem_status_t, status};
use crate::interpose::startup;
use crate::triton::gsan::layout::Layout;
use crate::triton::gsan::options::{Options, Topology};
use crate::triton::gsan::setup;

/// The rank that one device has among the devices of all processes.
#[repr(C)]
pub struct gpumem_gsan_rank_t {
    /// A CUDA device of this process.
    pub device: c_int,
    pub rank: c_int,
}

/// GSan's options. A field that is zero leaves its option as it was.
#[repr(C)]
pub struct gpumem_gsan_config_t {
    /// This process's devices and their ranks. By default each visible device's rank is its ordinal.
    pub ranks: *const gpumem_gsan_rank_t,
    pub rank_count: usize,
    /// The number of ranks in all processes together, from 1 to 32. It must be set together with `ranks`.
    pub num_devices: c_int,
    /// The size is from 1 to 65535. The default is `TRITON_GSAN_CLOCK_BUFFER_SIZE`, or else 1024.
    pub clock_buffer_size: c_int,
    /// The default is fabric if PyTorch's allocator settings say `fabric_handles:True`, and else a descriptor.
    pub handle_type: gpumem_gsan_handle_type_t,
    pub has_rng_seed: c_int,
    /// The seed is used if `has_rng_seed` is not 0. The default is `TRITON_GSAN_SEED`, or else random.
    pub rng_seed: u32,
}

fn clock_buffer_size(size: c_int) -> Result<Option<NonZeroU16>> {
    let checked = u16::try_from(size).map(NonZeroU16::new);
    checked.map_err(|_| invalid!("clock_buffer_size must be 1 to 65535, not {size}"))
}

/// Selects the memory layout of a release of Triton, such as "3.9.0". The default is the layout of 3.8.
/// Returns `GPUMEM_ERR_UNSUPPORTED` for an unknown release, or a change after addresses were reserved.
///
/// # Safety
/// `version` is a C string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpumem_gsan_select_triton(version: *const c_char) -> gpumem_status_t {
    status("gpumem_gsan_select_triton", || {
        process::refuse_in_forked_child()?;
        non_null(version, "version")?;
        // SAFETY: the caller passes a C string.
        let version = unsafe { CStr::from_ptr(version) }.to_string_lossy();
        setup::select_layout(Layout::of_triton(&version)?)
    })
}

/// Applies all of `config` or none of it. Returns `GPUMEM_ERR_UNSUPPORTED` once the configuration is frozen.
///
/// # Safety
/// `config->ranks` has `config->rank_count` elements.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpumem_gsan_configure(
    config: Option<&gpumem_gsan_config_t>,
) -> gpumem_status_t {
    status("gpumem_gsan_configure", || {
        process::refuse_in_forked_child()?;
        let config = required(config, "config")?;
        let topology = if !config.ranks.is_null() {
            // SAFETY: the caller vouches for the array.
            let ranks = unsafe { std::slice::from_raw_parts(config.ranks, config.rank_count) };
            let pairs = ranks.iter().map(|pair| (pair.device, pair.rank));
            Some(Topology::new(pairs, config.num_devices)?)
        } else if config.rank_count == 0 && config.num_devices == 0 {
            None
        } else {
            return Err(invalid!(
                "ranks and num_devices must be configured together"
            ));
        };
        let handle_type = (config.handle_type != 0).then(|| handle_type_from(config.handle_type));
        setup::configure(Options {
            topology,
            seed: (config.has_rng_seed != 0).then_some(config.rng_seed),
            clock_buffer_size: clock_buffer_size(config.clock_buffer_size)?,
            handle_type: handle_type.transpose()?,
        })
    })
}

/// Makes every later `gpumem_gsan_configure` fail.
#[unsafe(no_mangle)]
pub extern "C" fn gpumem_gsan_freeze() -> gpumem_status_t {
    status("gpumem_gsan_freeze", || {
        startup::start()?;
        setup::freeze()
    })
}
