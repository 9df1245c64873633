//! The driver's entry points, by subject.
//!
//! Each function checks its arguments and acts on the locked model. `#[export]` lists its symbols, each with
//! the CUDA version that introduced it. Only the entry points that gpumem and its tests need exist.
//! `CUdeviceptr` and every handle are `usize` here.

mod array;
mod capture;
mod context;
mod copy;
mod device;
mod endpoint;
mod event;
mod graph;
mod green;
mod host;
mod ipc;
mod kernel;
mod managed;
mod memory;
mod module;
mod pointer;
mod pool;
mod process;
mod stream;
mod tensor_map;
mod vmm;

use crate::entry::Entry;

mod prelude {
    pub use crate::model::memory::{Kind, Region, Rights};
    pub use crate::model::work::Op;
    pub use crate::model::{Gpu, Handle};
    pub use gpumem_sim_common::args::{In, Out, Text};
    pub use gpumem_sim_common::settings::PAGE;
    pub use gpumem_sim_common::status::*;
    pub use std::ffi::c_char;
}

pub fn entries() -> impl Iterator<Item = &'static Entry> {
    let subjects = [
        array::ENTRIES,
        capture::ENTRIES,
        context::ENTRIES,
        copy::ENTRIES,
        device::ENTRIES,
        endpoint::ENTRIES,
        event::ENTRIES,
        graph::ENTRIES,
        green::ENTRIES,
        host::ENTRIES,
        ipc::ENTRIES,
        kernel::ENTRIES,
        managed::ENTRIES,
        memory::ENTRIES,
        module::ENTRIES,
        pointer::ENTRIES,
        pool::ENTRIES,
        process::ENTRIES,
        stream::ENTRIES,
        tensor_map::ENTRIES,
        vmm::ENTRIES,
    ];
    subjects.into_iter().flatten().copied()
}

pub fn entry_named(name: &str) -> Option<&'static Entry> {
    entries().find(|entry| entry.name == name)
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_export_list_names_every_entry_point() {
        let mut names: Vec<_> = super::entries().map(|entry| entry.name).collect();
        names.sort_unstable();
        let listed = include_str!("../../exports.txt")
            .lines()
            .filter(|name| name.starts_with("cu"));
        assert_eq!(listed.collect::<Vec<_>>(), names);
    }
}
