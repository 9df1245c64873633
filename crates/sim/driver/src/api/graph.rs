//! Graph nodes that allocate and free. They run in the order in which they were added.

use super::prelude::*;
use super::vmm::Location;
use crate::model::new_handle;

// `CUgraphNodeType`.
const ALLOCATE: u32 = 10;
const FREE: u32 = 11;

/// The start of `CUgraphNodeParams`, whose rest depends on the type.
#[repr(C)]
struct Node<T> {
    kind: u32,
    reserved: [u32; 3],
    parameters: T,
}

/// `CUDA_MEM_ALLOC_NODE_PARAMS_v2`, with the pool's properties in line.
#[repr(C)]
struct Allocation {
    kinds: [u32; 2],
    location: Location,
    other_properties_and_access: [usize; 11],
    size: usize,
    address: usize,
}

fn op_for(gpu: &mut Gpu, node: *mut Node<Allocation>) -> Status<Op> {
    // SAFETY: the caller passes a whole `CUgraphNodeParams`, which is larger than any of its forms.
    let Node {
        kind, parameters, ..
    } = unsafe { node.as_mut() }.ok_or(INVALID_VALUE)?;
    match *kind {
        ALLOCATE => {
            let (size, device) = (parameters.size, parameters.location.device(gpu)?);
            ensure(size != 0, INVALID_VALUE)?;
            let address = gpu.memory.space.take(size, PAGE, 0)?;
            parameters.address = address;
            Ok(Op::GraphAllocate {
                address,
                size,
                device,
            })
        }
        // SAFETY: as above. A free node's only parameter is its address.
        FREE => Ok(Op::Free(unsafe {
            (*node.cast::<Node<usize>>()).parameters
        })),
        _ => Err(NOT_SUPPORTED),
    }
}

entry_points!(
    // Graph memory goes at its free here, so what is reserved is what is in use.
    #[export(cuDeviceGetGraphMemAttribute = 11040)]
    fn get_memory(gpu: &mut Gpu, device: i32, attribute: u32, out: Out<u64>) -> Status {
        const USED_NOW: u32 = 0;
        const RESERVED_NOW: u32 = 2;
        ensure(matches!(attribute, USED_NOW | RESERVED_NOW), NOT_SUPPORTED)?;
        let device = gpu.ordinal(device)?;
        let regions = gpu.memory.regions.values();
        let own = regions.filter(|it| it.kind == Kind::Graph && it.device == device);
        out.set(own.map(|it| it.size.next_multiple_of(PAGE) as u64).sum())
    }

    #[export(cuGraphAddNode = 12020)]
    fn add_v1(
        gpu: &mut Gpu,
        out: Out<Handle>,
        graph: Handle,
        after: usize,
        count: usize,
        node: *mut Node<Allocation>,
    ) -> Status {
        add(gpu, out, graph, after, 0, count, node)
    }

    #[export(cuGraphAddNode_v2 = 12030, cuGraphAddNode_v3 = 13040)]
    fn add(
        gpu: &mut Gpu,
        out: Out<Handle>,
        graph: Handle,
        _after: usize,
        _edges: usize,
        _count: usize,
        node: *mut Node<Allocation>,
    ) -> Status {
        out.check()?;
        gpu.graphs.get(graph).map_err(|_| INVALID_VALUE)?;
        let op = op_for(gpu, node)?;
        gpu.graphs.get(graph)?.push(op);
        out.set(new_handle())
    }
);
