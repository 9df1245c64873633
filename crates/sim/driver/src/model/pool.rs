//! A pool of stream-ordered memory: its settings, its counters and the freed memory that it keeps.

use super::region::Rights;
use super::work::TaskId;
use crate::node::Block;
use gpumem_sim_common::settings::PAGE;
use std::sync::Arc;

pub struct Pool {
    pub device: usize,
    pub handle_types: u32,
    /// A number that is the same in every process that has the pool.
    pub identity: u64,
    pub imported: bool,
    pub exported: bool,
    pub rights: Rights,
    pub max_size: usize,
    /// The bytes in use. `used` falls at the call that frees, and `held` when the stream gets there.
    pub used: usize,
    pub held: usize,
    pub most_used: usize,
    pub most_reserved: usize,
    /// The three reuse policies. Only the last, which allows new dependencies, has any effect.
    pub reuse_policies: [u32; 3],
    pub release_threshold: u64,
    /// The freed memory that the release threshold lets the pool keep.
    pub unused: Vec<Arc<Block>>,
    /// The address and the queued free of each large allocation whose memory can be passed on.
    pub freeing: Vec<(usize, TaskId)>,
}

impl Pool {
    pub fn reserved(&self) -> usize {
        let unused = self.unused.iter().map(|block| block.size());
        self.held.next_multiple_of(PAGE) + unused.sum::<usize>()
    }

    pub fn trim_to(&mut self, keep: usize) {
        while self.reserved() > keep && self.unused.pop().is_some() {}
    }
}
