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
