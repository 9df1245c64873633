//! What a kernel compiler's runtime asks of the driver: loading, occupancy and TMA descriptors.

mod image;
pub mod module;
pub mod tma;

use crate::base::error::Result;
use crate::driver::devices;
use crate::driver::kernel::{CU_LIMIT_PRINTF_FIFO_SIZE, limit, set_limit};
use crate::triton::context;

/// For the current device.
pub fn set_printf_fifo_size(size: usize) -> Result<()> {
    let _entered = context::enter(devices::current()?)?;
    // Once a kernel has printed, the driver refuses even the size that it already has.
    if limit(CU_LIMIT_PRINTF_FIFO_SIZE)? == size {
        return Ok(());
    }
    set_limit(CU_LIMIT_PRINTF_FIFO_SIZE, size)
}
