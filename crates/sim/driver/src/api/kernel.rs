//! Function attributes, occupancy, context limits and tensor maps.

use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard, PoisonError};

use super::prelude::*;

const MAX_DYNAMIC_SHARED: u32 = 8;
const NON_PORTABLE_CLUSTERS: u32 = 14;
const CLUSTER_DIMENSION: u32 = 4;
const STATIC_SHARED: i32 = 1024;
const OPT_IN_SHARED: i32 = 227 << 10;
const MULTIPROCESSOR_SHARED: u32 = 228 << 10;
const MULTIPROCESSORS: u32 = 132;
const MAX_BLOCKS_PER_MULTIPROCESSOR: u32 = 8;
const INVALID_CLUSTER_SIZE: Code = 912;

/// By function and attribute. Handles are never reused.
static ATTRIBUTES: Mutex<BTreeMap<(Handle, u32), i32>> = Mutex::new(BTreeMap::new());
/// By context id and limit.
static LIMITS: Mutex<BTreeMap<(u64, u32), usize>> = Mutex::new(BTreeMap::new());

fn lock<T>(table: &Mutex<T>) -> MutexGuard<'_, T> {
    table.lock().unwrap_or_else(PoisonError::into_inner)
}

/// By `CUfunction_attribute`. Every function has the same figures at first.
fn attribute_value(gpu: &Gpu, function: Handle, attribute: u32) -> Status<i32> {
    let mut functions = gpu.modules.0.values().flat_map(|it| it.functions.values());
    ensure(functions.any(|&it| it == function), INVALID_HANDLE)?;
    let initial = match attribute {
        0 => 1024, // threads in a block
        1 => STATIC_SHARED,
        3 => 24, // local memory
        4 => 40, // registers
        MAX_DYNAMIC_SHARED => (48 << 10) - STATIC_SHARED,
        16.. => return Err(INVALID_VALUE),
        _ => 0,
    };
    let changed = lock(&ATTRIBUTES).get(&(function, attribute)).copied();
    Ok(changed.unwrap_or(initial))
}

/// The limit's key, and its value at first: for the stack, the printf FIFO or the device heap.
fn limit_of_current(gpu: &mut Gpu, limit: u32) -> Status<((u64, u32), usize)> {
    let id = gpu.context(0)?.1.id;
    let initial = [1024, 8_650_752, 8 << 20].get(limit as usize);
    Ok(((id, limit), *initial.ok_or(INVALID_VALUE)?))
}

#[repr(C)]
struct LaunchAttribute {
    id: u32,
    padding: u32,
    value: [u32; 16],
}

#[repr(C)]
struct LaunchConfig {
    grid: [u32; 3],
    block: [u32; 3],
    shared: u32,
    stream: Handle,
    attributes: In<LaunchAttribute>,
    attribute_count: u32,
}

entry_points!(
    #[export(cuFuncGetAttribute = 2020)]
    fn get_attribute(gpu: &mut Gpu, out: Out<i32>, attribute: u32, function: Handle) -> Status {
        out.set(attribute_value(gpu, function, attribute)?)
    }

    #[export(cuFuncSetAttribute = 9000)]
    fn set_attribute(gpu: &mut Gpu, function: Handle, attribute: u32, value: i32) -> Status {
        attribute_value(gpu, function, attribute)?;
        let most = match attribute {
            MAX_DYNAMIC_SHARED => OPT_IN_SHARED - STATIC_SHARED,
            NON_PORTABLE_CLUSTERS => 1,
            _ => return Err(INVALID_VALUE),
        };
        ensure((0..=most).contains(&value), INVALID_VALUE)?;
        lock(&ATTRIBUTES).insert((function, attribute), value);
        Ok(())
    }

    #[export(cuFuncSetCacheConfig = 3000)]
    fn set_cache_config(gpu: &mut Gpu, function: Handle, preference: u32) -> Status {
        attribute_value(gpu, function, 0)?;
        ensure(preference <= 3, INVALID_VALUE)
    }

    #[export(cuOccupancyMaxActiveClusters = 11070)]
    fn clusters(
        gpu: &mut Gpu,
        out: Out<i32>,
        function: Handle,
        config: In<LaunchConfig>,
    ) -> Status {
        gpu.current()?;
        let config = config.get()?;
        // SAFETY: the configuration gives its array's length.
        let attributes = unsafe { config.attributes.slice(config.attribute_count as usize) }?;
        let shape = attributes.iter().find(|it| it.id == CLUSTER_DIMENSION);
        let shape = &shape.ok_or(INVALID_VALUE)?.value[..3];
        let blocks = shape.iter().fold(1u32, |all, &n| all.saturating_mul(n));
        let most_blocks = 8 << attribute_value(gpu, function, NON_PORTABLE_CLUSTERS)?;
        ensure((1..=most_blocks).contains(&blocks), INVALID_CLUSTER_SIZE)?;
        let most_shared = attribute_value(gpu, function, MAX_DYNAMIC_SHARED)?;
        ensure(config.shared <= most_shared as u32, INVALID_VALUE)?;
        let resident = MULTIPROCESSOR_SHARED / (config.shared + STATIC_SHARED as u32);
        out.set((MULTIPROCESSORS * resident.min(MAX_BLOCKS_PER_MULTIPROCESSOR) / blocks) as i32)
    }

    #[export(cuCtxGetLimit = 3010)]
    fn get_limit(gpu: &mut Gpu, out: Out<usize>, limit: u32) -> Status {
        let (key, initial) = limit_of_current(gpu, limit)?;
        out.set(lock(&LIMITS).get(&key).copied().unwrap_or(initial))
    }

    #[export(cuCtxSetLimit = 3010)]
    fn set_limit(gpu: &mut Gpu, limit: u32, value: usize) -> Status {
        let (key, _) = limit_of_current(gpu, limit)?;
        ensure(value <= gpu.driver.settings.memory, OUT_OF_MEMORY)?;
        lock(&LIMITS).insert(key, value);
        Ok(())
    }

    // The map holds the arguments, so two maps are equal when their requests are.
    #[export(cuTensorMapEncodeTiled = 12000)]
    fn encode_tiled(
        gpu: &mut Gpu,
        out: Out<[u64; 16]>,
        data_type: u32,
        rank: u32,
        address: usize,
        extents: In<u64>,
        strides: In<u64>,
        tile: In<u32>,
        steps: In<u32>,
        interleave: u32,
        swizzle: u32,
        promotion: u32,
        fill: u32,
    ) -> Status {
        gpu.current()?;
        let rank = rank as usize;
        let is_aligned = (out.as_ptr() as usize).is_multiple_of(64) && address.is_multiple_of(16);
        ensure(
            is_aligned && (1..=5).contains(&rank) && swizzle <= 3,
            INVALID_VALUE,
        )?;
        let element_sizes = [1, 2, 4, 4, 8, 8, 2, 4, 8, 2, 4, 4, 4];
        let element = *element_sizes.get(data_type as usize).ok_or(INVALID_VALUE)?;
        // SAFETY: there is one of each for each dimension, but no stride for the innermost.
        let (extents, tile, steps, strides) = unsafe {
            let strides = if rank == 1 {
                &[]
            } else {
                strides.slice(rank - 1)?
            };
            (
                extents.slice(rank)?,
                tile.slice(rank)?,
                steps.slice(rank)?,
                strides,
            )
        };
        let row_bytes = u64::from(tile[0]) * element;
        let is_valid = extents.iter().all(|it| (1..=1 << 32).contains(it))
            && strides
                .iter()
                .all(|&it| it.is_multiple_of(16) && it < 1 << 40)
            && tile.iter().all(|it| (1..=256).contains(it))
            && steps.iter().all(|it| (1..=8).contains(it))
            && row_bytes.is_multiple_of(16)
            && (swizzle == 0 || row_bytes <= 16 << swizzle);
        ensure(is_valid, INVALID_VALUE)?;

        let choices = [data_type, rank as u32, interleave, swizzle, promotion, fill];
        let choices = choices.iter().fold(0, |all, &it| all << 8 | u64::from(it));
        let tiles = (0..rank).map(|axis| u64::from(tile[axis]) << 32 | u64::from(steps[axis]));
        let mut words = vec![address as u64, choices];
        words.extend(extents.iter().chain(strides).copied().chain(tiles));
        out.set(std::array::from_fn(|index| {
            words.get(index).copied().unwrap_or(0)
        }))
    }
);
