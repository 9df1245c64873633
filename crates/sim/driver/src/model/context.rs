//! What the driver keeps for each context.

use super::handle::Handle;
use super::work::TaskId;
use crate::node::Block;
use gpumem_sim_common::status::*;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

pub struct Context {
    pub device: usize,
    /// For a green context, the primary context that it is a part of.
    pub primary: Option<Handle>,
    /// The context's id. Unlike the handle, it changes when a primary context is made again.
    pub id: u64,
    pub flags: u32,
    /// The sizes of the stack, the printf FIFO and the device heap, by `CUlimit`.
    pub limits: [usize; 3],
    /// The contexts whose memory this one's kernels may use.
    pub peers: Vec<Handle>,
    /// An error of queued work, which stays until the context ends.
    pub fault: Status,
    /// The legacy stream under 0, and each thread's stream under its id.
    pub default_streams: std::collections::HashMap<usize, Handle>,
    /// The streams that synchronise with the legacy one.
    pub blocking_streams: Vec<Handle>,
    /// The last work of the blocking streams that have been destroyed.
    pub orphans: Vec<TaskId>,
    /// What all new work comes after, by `cuCtxWaitEvent`.
    pub awaited: Vec<TaskId>,
    /// How many threads wait in a free. Meanwhile others cannot launch or allocate.
    pub waiting_frees: usize,
    /// The device memory that `GPUMEM_SIM_CONTEXT` makes a context take.
    pub _memory: Option<Arc<Block>>,
}

impl Context {
    pub fn new(device: usize, flags: u32, memory: Option<Arc<Block>>) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);
        Self {
            device,
            primary: None,
            id: NEXT_ID.fetch_add(1, Relaxed),
            flags,
            limits: [1024, 8_650_752, 8 << 20],
            peers: Vec::new(),
            fault: Ok(()),
            default_streams: Default::default(),
            blocking_streams: Vec::new(),
            orphans: Vec::new(),
            awaited: Vec::new(),
            waiting_frees: 0,
            _memory: memory,
        }
    }
}
