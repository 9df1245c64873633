//! What a kernel compiler's runtime asks of the driver: loading, occupancy and TMA descriptors.
//!
//! Images, handles and shapes are checked here first, because the driver would read past a short image and
//! follow a stale handle. Descriptors cover only dense tensors of one or two dimensions.

mod image;
pub mod module;
pub mod tma;

use crate::base::error::Result;
use crate::driver::devices;
use crate::driver::kernel::{CU_LIMIT_PRINTF_FIFO_SIZE, limit, set_limit};
use crate::triton::context;

/// Sets the size of the current device's buffer for `printf` in kernels.
pub fn set_printf_fifo_size(size: usize) -> Result<()> {
    let _entered = context::enter(devices::current()?)?;
    // Once a kernel has printed, the driver refuses even the size that it already has.
    if limit(CU_LIMIT_PRINTF_FIFO_SIZE)? == size {
        return Ok(());
    }
    set_limit(CU_LIMIT_PRINTF_FIFO_SIZE, size)
}
