//! All of one process's objects, which one lock guards.

use super::capture::{Captures, Executable};
use super::context::Context;
use super::devices::Device;
use super::endpoint::Endpoints;
use super::handle::Table;
use super::memory::Memory;
use super::module::Module;
use super::stream::{Event, Stream};
use super::thread::{Thread, thread_id};
use super::work::{Op, Work};
use std::collections::HashMap;

#[derive(Default)]
pub struct State {
    pub devices: Vec<Device>,
    pub threads: HashMap<usize, Thread>,
    pub contexts: Table<Context>,
    pub streams: Table<Stream>,
    pub events: Table<Event>,
    pub captures: Captures,
    pub graphs: Table<Vec<Op>>,
    pub executables: Table<Executable>,
    pub modules: Table<Module>,
    pub memory: Memory,
    pub endpoints: Endpoints,
    pub work: Work,
}

impl State {
    pub fn thread(&mut self) -> &mut Thread {
        self.threads.entry(thread_id()).or_default()
    }
}
