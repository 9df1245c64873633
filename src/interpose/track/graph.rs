//! Graphs' allocations, for which the caches make room ahead, and which a trace follows.
//!
//! Such memory comes and goes with launches, inside the driver. The trace counts it from the call that
//! puts the allocation into a graph, which is the line that a user looks for, to the call that frees it
//! or puts its free into a graph.

use super::foreign;
use crate::base::trace;
use crate::driver::Device;
use crate::driver::api::*;
use crate::driver::sys::*;
use crate::interpose::call::{Arguments, Call};
use crate::lifecycle::{graphs, readings};
use crate::registry::events::{Operation, Source, Timer};

/// The start of `CUgraphNodeParams`, whose rest depends on the type.
#[repr(C)]
struct Node<T> {
    kind: i32,
    reserved: [i32; 3],
    parameters: T,
}

#[cold]
pub fn note_allocation(address: usize, size: usize, device: Device) {
    let range = address..address.saturating_add(size);
    readings::note_graph_memory();
    if trace::is_on() {
        Timer::start_allocation().record(
            Operation::AllocateMiss,
            Source::Graph,
            device,
            &range,
            size,
        );
    }
}

pub fn upload(call: &Call<cuGraphUpload>) -> i32 {
    let (executable, stream) = call.arguments;
    graphs::with_room_for_upload(executable, call.resolve(stream), || {
        call.forward_making_room()
    })
}

fn make_executable(call: &Call<impl Arguments>, place: Out<usize>, graph: usize) -> i32 {
    let code = call.forward_making_room();
    if let Some(executable) = call.written(place) {
        graphs::note_executable(executable, graph);
    }
    code
}

pub fn instantiate(call: &Call<cuGraphInstantiateWithFlags>) -> i32 {
    make_executable(call, call.arguments.0, call.arguments.1)
}

pub fn instantiate_with_log(call: &Call<cuGraphInstantiate_v2>) -> i32 {
    make_executable(call, call.arguments.0, call.arguments.1)
}

/// Handles the only form of the call that can upload the graph too.
pub fn instantiate_with_parameters(call: &Call<cuGraphInstantiateWithParams>) -> i32 {
    let (place, graph, _) = call.arguments;
    graphs::with_room_for_graph(graph, || make_executable(call, place, graph))
}

pub fn update(call: &Call<cuGraphExecUpdate_v2>) -> i32 {
    call.forward_then(|| graphs::note_executable(call.arguments.0, call.arguments.1))
}

pub fn update_with_node(call: &Call<cuGraphExecUpdate>) -> i32 {
    call.forward_then(|| graphs::note_executable(call.arguments.0, call.arguments.1))
}

/// The record goes first, since another thread may get the handle as soon as the driver has returned.
pub fn destroy_executable(call: &Call<cuGraphExecDestroy>) -> i32 {
    graphs::forget_executable(call.arguments.0);
    call.forward()
}

/// The free has no size and no device, which a reader takes from the allocation.
pub fn note_free(code: i32, address: usize) -> i32 {
    if code == CUDA_SUCCESS {
        Timer::UNTIMED.record(
            Operation::Free,
            Source::Graph,
            Device(-1),
            &(address..address),
            0,
        );
    }
    code
}

fn note_node(node: &CUDA_MEM_ALLOC_NODE_PARAMS) {
    note_allocation(node.dptr, node.bytesize, Device(node.poolProps.location.id));
}

pub fn add_allocation(call: &Call<cuGraphAddMemAllocNode>) -> i32 {
    let code = foreign::may_appear(call);
    if code == CUDA_SUCCESS {
        // SAFETY: the driver has just written the address there.
        unsafe { call.arguments.4.read() }.inspect(note_node);
    }
    code
}

pub fn add_free(call: &Call<cuGraphAddMemFreeNode>) -> i32 {
    note_free(call.forward(), call.arguments.4)
}

fn add(call: &Call<impl Arguments>, node: usize) -> i32 {
    /// # Safety
    /// `node` is the address of a `CUgraphNodeParams`, which is larger than any of its forms.
    unsafe fn read<T>(node: usize) -> Node<T> {
        // SAFETY: the caller's promise.
        unsafe { (node as *const Node<T>).read_unaligned() }
    }
    let code = foreign::may_appear(call);
    if code == CUDA_SUCCESS {
        // SAFETY: the driver has just accepted the parameters there.
        unsafe {
            match read::<()>(node).kind {
                CU_GRAPH_NODE_TYPE_MEM_ALLOC => note_node(&read(node).parameters),
                CU_GRAPH_NODE_TYPE_MEM_FREE => return note_free(code, read(node).parameters),
                _ => {}
            }
        }
    }
    code
}

pub fn add_node(call: &Call<cuGraphAddNode>) -> i32 {
    add(call, call.arguments.4)
}

pub fn add_node_with_edges(call: &Call<cuGraphAddNode_v2>) -> i32 {
    add(call, call.arguments.5)
}
