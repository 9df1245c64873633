//! The functions of `space.h`.

use crate::alloc::space::Space;
use crate::base::error::{Result, invalid};
use crate::base::sync::{Mutex, Rank};
use crate::capi::guard::required;
use crate::capi::native::status::{gpumem_status_t, status};

/// Hands out ranges of the offsets below a limit. It needs no GPU, and threads may share it.
/// A call that fails changes nothing.
pub struct gpumem_space_t(Mutex<Space>);

fn positive(value: i64, name: &str) -> Result<u64> {
    let positive = u64::try_from(value).ok().filter(|&value| value > 0);
    positive.ok_or_else(|| invalid!("{name} {value} is not positive"))
}

/// Makes a space in which the offsets from 0 to `limit - 1` are free.
#[unsafe(no_mangle)]
pub extern "C" fn gpumem_space_create(
    space: Option<&mut *mut gpumem_space_t>,
    limit: i64,
) -> gpumem_status_t {
    status("gpumem_space_create", || {
        let space = required(space, "space")?;
        let ranges = Space::new(positive(limit, "limit")?)?;
        *space = Box::into_raw(Box::new(gpumem_space_t(Mutex::new(Rank::Leaf, ranges))));
        Ok(())
    })
}

/// Destroys a space, even one in which ranges are still allocated. NULL is ignored.
#[unsafe(no_mangle)]
pub extern "C" fn gpumem_space_destroy(space: Option<Box<gpumem_space_t>>) {
    drop(space);
}

/// Allocates `size` bytes at the lowest multiple of `alignment`, a power of two, where they fit.
/// Gives `GPUMEM_ERR_OUT_OF_MEMORY` if they fit nowhere.
#[unsafe(no_mangle)]
pub extern "C" fn gpumem_space_alloc(
    space: Option<&gpumem_space_t>,
    size: i64,
    alignment: i64,
    offset: Option<&mut i64>,
) -> gpumem_status_t {
    status("gpumem_space_alloc", || {
        let (space, offset) = (required(space, "space")?, required(offset, "offset")?);
        let (size, alignment) = (positive(size, "size")?, positive(alignment, "alignment")?);
        *offset = space.0.lock().allocate(size, alignment)? as i64;
        Ok(())
    })
}

/// Frees a range of which every byte is allocated: an allocation, a part of one, or several
/// adjacent ones.
#[unsafe(no_mangle)]
pub extern "C" fn gpumem_space_free(
    space: Option<&gpumem_space_t>,
    offset: i64,
    size: i64,
) -> gpumem_status_t {
    status("gpumem_space_free", || {
        let space = required(space, "space")?;
        let offset = u64::try_from(offset).map_err(|_| invalid!("offset {offset} is negative"))?;
        space.0.lock().free(offset, positive(size, "size")?)
    })
}
