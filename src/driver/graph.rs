//! What graphs allocate and free.

use std::ops::Range;

use super::loader::{entry_points, output};
use super::{Device, sys};
use crate::base::error::Result;

entry_points! { unobserved;
    fn cuDeviceGetGraphMemAttribute(device: Device, attribute: i32, value: &mut u64);
    unsafe fn cuGraphGetNodes(graph: usize, nodes: *mut usize, count: &mut usize);
    fn cuGraphNodeGetType(node: usize, kind: &mut i32);
    fn cuGraphChildGraphNodeGetGraph(node: usize, graph: &mut usize);
    fn cuGraphMemAllocNodeGetParams(node: usize, parameters: &mut sys::CUDA_MEM_ALLOC_NODE_PARAMS);
    fn cuGraphMemFreeNodeGetParams(node: usize, address: &mut usize);
}

/// Gives the memory that the driver has reserved on `device` for graphs' allocations.
pub fn reserved_memory(device: Device) -> Result<u64> {
    output(|value| {
        cuDeviceGetGraphMemAttribute(device, sys::CU_GRAPH_MEM_ATTR_RESERVED_MEM_CURRENT, value)
    })
}

/// The allocations and frees of a graph and of its child graphs, in no particular order.
#[derive(Default)]
pub struct MemoryNodes {
    pub allocations: Vec<(Device, Range<usize>)>,
    pub freed_addresses: Vec<usize>,
}

pub fn memory_nodes(graph: usize) -> Result<MemoryNodes> {
    let (mut found, mut nodes) = (MemoryNodes::default(), nodes_of(graph)?);
    while let Some(node) = nodes.pop() {
        match output(|kind| cuGraphNodeGetType(node, kind))? {
            sys::CU_GRAPH_NODE_TYPE_MEM_ALLOC => {
                let it = output(|parameters| cuGraphMemAllocNodeGetParams(node, parameters))?;
                let device = Device(it.poolProps.location.id);
                let range = it.dptr..it.dptr + it.bytesize;
                found.allocations.push((device, range));
            }
            sys::CU_GRAPH_NODE_TYPE_MEM_FREE => {
                let address = output(|address| cuGraphMemFreeNodeGetParams(node, address))?;
                found.freed_addresses.push(address);
            }
            sys::CU_GRAPH_NODE_TYPE_GRAPH => {
                let child = output(|child| cuGraphChildGraphNodeGetGraph(node, child))?;
                nodes.extend(nodes_of(child)?);
            }
            _ => {}
        }
    }
    Ok(found)
}

fn nodes_of(graph: usize) -> Result<Vec<usize>> {
    // SAFETY: with no array, the driver writes only the count.
    let mut count = output(|count| unsafe { cuGraphGetNodes(graph, std::ptr::null_mut(), count) })?;
    let mut nodes = vec![0; count];
    if count > 0 {
        // SAFETY: the array has `count` places.
        unsafe { cuGraphGetNodes(graph, nodes.as_mut_ptr(), &mut count) }?;
    }
    Ok(nodes)
}
