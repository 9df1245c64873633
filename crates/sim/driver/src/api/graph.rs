//! Graph nodes that allocate and free. They run in the order in which they were added.

use super::prelude::*;
use super::vmm::Location;

// `CUgraphNodeType`.
const KERNEL: u32 = 0;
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

/// A node's handle is its graph's, with its index above this many bits.
const INDEX_SHIFT: u32 = 47;

fn node_handle(graph: Handle, index: usize) -> Handle {
    graph | index << INDEX_SHIFT
}

fn op_of(gpu: &mut Gpu, node: Handle) -> Status<&Op> {
    let ops = gpu.graphs.0.get(&(node % (1 << INDEX_SHIFT)));
    ops.and_then(|ops| ops.get(node >> INDEX_SHIFT))
        .ok_or(INVALID_VALUE)
}

entry_points!(
    #[export(cuGraphGetNodes = 10000)]
    fn get_nodes(gpu: &mut Gpu, graph: Handle, nodes: *mut Handle, count: Out<usize>) -> Status {
        let length = gpu.graphs.get(graph).map_err(|_| INVALID_VALUE)?.len();
        let room = count.replace(length)?;
        if !nodes.is_null() {
            // SAFETY: the caller's array has this many places.
            let nodes = unsafe { std::slice::from_raw_parts_mut(nodes, room.min(length)) };
            for (index, node) in nodes.iter_mut().enumerate() {
                *node = node_handle(graph, index);
            }
            count.set(nodes.len())?;
        }
        Ok(())
    }

    #[export(cuGraphNodeGetType = 10000)]
    fn get_type(gpu: &mut Gpu, node: Handle, out: Out<u32>) -> Status {
        out.set(match op_of(gpu, node)? {
            Op::GraphAllocate { .. } => ALLOCATE,
            Op::Free(_) => FREE,
            _ => KERNEL,
        })
    }

    #[export(cuGraphMemAllocNodeGetParams = 11040)]
    fn get_allocation(gpu: &mut Gpu, node: Handle, out: Out<Allocation>) -> Status {
        let &Op::GraphAllocate {
            address,
            size,
            device,
        } = op_of(gpu, node)?
        else {
            return Err(INVALID_VALUE);
        };
        out.set(Allocation {
            kinds: [1, 0],
            location: Location::of_device(device),
            other_properties_and_access: [0; 11],
            size,
            address,
        })
    }

    #[export(cuGraphMemFreeNodeGetParams = 11040)]
    fn get_free(gpu: &mut Gpu, node: Handle, out: Out<usize>) -> Status {
        match *op_of(gpu, node)? {
            Op::Free(address) => out.set(address),
            _ => Err(INVALID_VALUE),
        }
    }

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
        let ops = gpu.graphs.get(graph)?;
        ops.push(op);
        out.set(node_handle(graph, ops.len() - 1))
    }
);
