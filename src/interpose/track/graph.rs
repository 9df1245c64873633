//! Graphs' allocations, for which the caches make room ahead, and which a trace follows.
//!
//! Such memory comes and goes with launches, inside the driver. The trace counts it from the call that
//! puts the allocation into a graph, which is the line that a user looks for, to the call that frees it
//! or puts its free into a graph.
//!
//! A launch that lacks room for such memory cannot be repeated: the driver keeps all that was free, and refuses
//! every later launch. So this process's caches leave room for every address that a graph has allocated, and the
//! neighbours' caches give way before a graph's first launch.

use std::collections::BTreeSet;
use std::ops::Range;

use rangemap::RangeSet;

use super::foreign;
use crate::base::sync::{Mutex, Rank};
use crate::base::trace;
use crate::driver::api::*;
use crate::driver::sys::*;
use crate::driver::{Device, PAGE};
use crate::interpose::call::{Arguments, Call};
use crate::lifecycle::{budget, pressure};
use crate::registry::events::{Operation, Source, Timer};

/// The numbers of the pages that graphs' allocations have had. The driver gives a destroyed graph's to the next.
static PAGES: Mutex<RangeSet<usize>> = Mutex::new(Rank::Leaf, RangeSet::new());
/// The executable graphs that have had their room since a graph last changed, or graph memory was trimmed.
static HAVE_ROOM: Mutex<BTreeSet<usize>> = Mutex::new(Rank::Leaf, BTreeSet::new());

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
    if size > 0 {
        count_pages(address / PAGE..range.end.div_ceil(PAGE));
    }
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

fn count_pages(allocated: Range<usize>) {
    let mut pages = PAGES.lock();
    let new: usize = pages.gaps(&allocated).map(|gap| gap.len()).sum();
    budget::add_graph_bytes(new * PAGE);
    pages.insert(allocated);
    drop(pages);
    HAVE_ROOM.lock().clear();
}

/// Call this before `executable` is launched or uploaded.
#[inline]
pub fn make_room(executable: usize) {
    if budget::graph_bytes() > 0 && HAVE_ROOM.lock().insert(executable) {
        pressure::make_room_for_graphs();
    }
}

pub fn upload(call: &Call<cuGraphUpload>) -> i32 {
    make_room(call.arguments.0);
    call.forward_making_room()
}

/// Handles a call that may upload a new executable graph, which may have the handle of an older one.
pub fn instantiate(call: &Call<impl Arguments>) -> i32 {
    HAVE_ROOM.lock().clear();
    make_room(0);
    call.forward_making_room()
}

pub fn trim(call: &Call<cuDeviceGraphMemTrim>) -> i32 {
    call.forward_then(|| HAVE_ROOM.lock().clear())
}

/// The free has no size and no device, which a reader takes from the allocation.
pub fn note_free(code: i32, address: usize) -> i32 {
    if code == CUDA_SUCCESS && trace::is_on() {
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
