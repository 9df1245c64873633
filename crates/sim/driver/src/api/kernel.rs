//! Function attributes and occupancy.

use super::prelude::*;
use crate::model::module::Module;

const MAX_DYNAMIC_SHARED: u32 = 8;
const NON_PORTABLE_CLUSTERS: u32 = 14;
const CLUSTER_DIMENSION: u32 = 4;
const STATIC_SHARED: i32 = 1024;
const OPT_IN_SHARED: i32 = 227 << 10;
const MULTIPROCESSOR_SHARED: u32 = 228 << 10;
const MULTIPROCESSORS: u32 = 132;
const MAX_BLOCKS_PER_MULTIPROCESSOR: u32 = 8;
const INVALID_CLUSTER_SIZE: Code = 912;

fn module_of(gpu: &mut Gpu, function: Handle) -> Status<&mut Module> {
    let mut modules = gpu.modules.0.values_mut();
    let module = modules.find(|module| module.functions.values().any(|&it| it == function));
    module.ok_or(INVALID_HANDLE)
}

/// Gives the value of a `CUfunction_attribute`. Every function has the same figures at first.
fn attribute_value(gpu: &mut Gpu, function: Handle, attribute: u32) -> Status<i32> {
    let module = module_of(gpu, function)?;
    let initial = match attribute {
        0 => 1024, // threads in a block
        1 => STATIC_SHARED,
        3 => 24, // local memory
        4 => 40, // registers
        MAX_DYNAMIC_SHARED => (48 << 10) - STATIC_SHARED,
        16.. => return Err(INVALID_VALUE),
        _ => 0,
    };
    let changed = module.attributes.get(&(function, attribute)).copied();
    Ok(changed.unwrap_or(initial))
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
        let module = module_of(gpu, function)?;
        let most = match attribute {
            MAX_DYNAMIC_SHARED => OPT_IN_SHARED - STATIC_SHARED,
            NON_PORTABLE_CLUSTERS => 1,
            _ => return Err(INVALID_VALUE),
        };
        ensure((0..=most).contains(&value), INVALID_VALUE)?;
        module.attributes.insert((function, attribute), value);
        Ok(())
    }

    #[export(cuFuncSetCacheConfig = 3000)]
    fn set_cache_config(gpu: &mut Gpu, function: Handle, preference: u32) -> Status {
        module_of(gpu, function)?;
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
);
