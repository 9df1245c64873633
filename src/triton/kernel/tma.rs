//! Descriptors for the tensor memory accelerator, by the conventions of Triton's code generator.

use crate::base::error::{Result, invalid};
use crate::driver::kernel::*;

const ALIGNMENT: u64 = 16;
const MAX_EXTENT: u64 = 1 << 32;
const MAX_TILE: u32 = 256;
const MIN_TILE_BYTES: u64 = 32;
/// The widest swizzle. Triton moves a wider tile in several copies of this width.
const MAX_ROW_BYTES: u64 = 128;

pub fn vector(address: usize, length: u64, tile: u32, element_size: i32) -> Result<Tiling> {
    let (data_type, element_bytes) = element(element_size)?;
    let tile_bytes = u64::from(check_tile("the tile's length", tile)?) * element_bytes;
    if tile_bytes < MIN_TILE_BYTES || !tile_bytes.is_multiple_of(ALIGNMENT) {
        return Err(invalid!(
            "a tile must be a multiple of {ALIGNMENT} bytes and at least {MIN_TILE_BYTES}, not \
             {tile_bytes}"
        ));
    }
    Ok(Tiling {
        address: check_address(address)?,
        data_type,
        is_matrix: false,
        extents: [check_extent("the length", length)?, 1],
        row_bytes: length * element_bytes,
        tile: [tile, 1],
        swizzle: CU_TENSOR_MAP_SWIZZLE_NONE,
        promotion: CU_TENSOR_MAP_L2_PROMOTION_NONE,
    })
}

/// Describes a row-major matrix. `shape` and `tile` each give rows and then columns.
pub fn matrix(
    address: usize,
    shape: [u64; 2],
    tile: [u32; 2],
    element_size: i32,
) -> Result<Tiling> {
    let (data_type, element_bytes) = element(element_size)?;
    let rows = check_extent("the number of rows", shape[0])?;
    let columns = check_extent("the number of columns", shape[1])?;
    let row_bytes = columns * element_bytes;
    if !row_bytes.is_multiple_of(ALIGNMENT) {
        return Err(invalid!(
            "a row must be a multiple of {ALIGNMENT} bytes, not {row_bytes}"
        ));
    }
    let copy_bytes = (u64::from(tile[1]) * element_bytes).min(MAX_ROW_BYTES);
    let swizzle = match copy_bytes {
        32 => CU_TENSOR_MAP_SWIZZLE_32B,
        64 => CU_TENSOR_MAP_SWIZZLE_64B,
        MAX_ROW_BYTES => CU_TENSOR_MAP_SWIZZLE_128B,
        _ => {
            return Err(invalid!(
                "a tile's row must be 32, 64, or at least 128 bytes, not {copy_bytes}"
            ));
        }
    };
    Ok(Tiling {
        address: check_address(address)?,
        data_type,
        is_matrix: true,
        extents: [columns, rows],
        row_bytes,
        tile: [
            (copy_bytes / element_bytes) as u32,
            check_tile("the tile's number of rows", tile[0])?,
        ],
        swizzle,
        promotion: CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
    })
}

fn element(size: i32) -> Result<(i32, u64)> {
    match size {
        1 => Ok((CU_TENSOR_MAP_DATA_TYPE_UINT8, 1)),
        2 => Ok((CU_TENSOR_MAP_DATA_TYPE_UINT16, 2)),
        4 => Ok((CU_TENSOR_MAP_DATA_TYPE_UINT32, 4)),
        _ => Err(invalid!("elementSize must be 1, 2, or 4, not {size}")),
    }
}

fn check_address(address: usize) -> Result<usize> {
    if address == 0 || !(address as u64).is_multiple_of(ALIGNMENT) {
        return Err(invalid!(
            "the tensor's address must be a non-zero multiple of {ALIGNMENT}, not {address:#x}"
        ));
    }
    Ok(address)
}

fn check_extent(what: &str, extent: u64) -> Result<u64> {
    match extent {
        1..=MAX_EXTENT => Ok(extent),
        _ => Err(invalid!("{what} must be 1 to 2^32, not {extent}")),
    }
}

fn check_tile(what: &str, elements: u32) -> Result<u32> {
    match elements {
        1..=MAX_TILE => Ok(elements),
        _ => Err(invalid!("{what} must be 1 to {MAX_TILE}, not {elements}")),
    }
}
