//! Logical endpoints: ranges of offsets to which a program binds its memory.

use crate::node::Block;
use gpumem_sim_common::status::*;
use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

pub struct Endpoint {
    pub device: usize,
    pub size: usize,
    /// The bound memory, by its offset in the endpoint.
    pub bindings: BTreeMap<usize, Binding>,
}

pub struct Binding {
    pub size: usize,
    /// Bound memory stays allocated.
    pub _block: Arc<Block>,
}

#[derive(Default)]
pub struct Endpoints {
    pub by_id: HashMap<u32, Endpoint>,
    /// The ids below this have been reserved. They are never reused.
    pub next_id: u32,
}

impl Endpoints {
    pub fn on_device(&mut self, id: u32, device: usize) -> Status<&mut Endpoint> {
        let endpoint = self.by_id.get_mut(&id);
        endpoint
            .filter(|it| it.device == device)
            .ok_or(INVALID_VALUE)
    }
}
