//! The list of all entry points, and `cuGetProcAddress`, which searches it and works before `cuInit`.

use super::prelude::*;
use super::{
    array, capture, context, copy, device, endpoint, event, graph, green, host, ipc, kernel,
    managed, memory, module, pointer, pool, process, stream, tensor_map, vmm,
};
use crate::entry::{AnyTime, Entry};
use crate::model;

const PER_THREAD_STREAM_FLAG: u64 = 2;
const FOUND: i32 = 0;
const SYMBOL_NOT_FOUND: i32 = 1;
const VERSION_NOT_SUFFICIENT: i32 = 2;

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
        self::ENTRIES,
        stream::ENTRIES,
        tensor_map::ENTRIES,
        vmm::ENTRIES,
    ];
    subjects.into_iter().flatten().copied()
}

pub fn entry_named(name: &str) -> Option<&'static Entry> {
    entries().find(|entry| entry.name == name)
}

fn look_up(name: Text, out: Out<usize>, version: i32, flags: u64) -> Status<i32> {
    let (name, driver) = (name.get().ok_or(INVALID_VALUE)?, model::driver_version()?);
    out.set(0)?;
    ensure(
        version <= driver && flags <= PER_THREAD_STREAM_FLAG,
        INVALID_VALUE,
    )?;
    let known = || entries().filter(|it| it.base_name() == name && it.since <= driver);
    let best = known()
        .filter(|it| {
            it.since <= version && (flags == PER_THREAD_STREAM_FLAG || !it.per_thread_stream())
        })
        .max_by_key(|it| (it.per_thread_stream(), it.since));
    match best {
        Some(entry) => out.set(entry.stub as usize).map(|()| FOUND),
        None if known().next().is_some() => Ok(VERSION_NOT_SUFFICIENT),
        None => Ok(SYMBOL_NOT_FOUND),
    }
}

entry_points!(
    #[export(cuGetProcAddress = 11030)]
    fn proc_address_v1(
        _: &mut AnyTime,
        name: Text,
        out: Out<usize>,
        version: i32,
        flags: u64,
    ) -> Status {
        ensure(look_up(name, out, version, flags)? == FOUND, NOT_FOUND)
    }

    #[export(cuGetProcAddress_v2 = 12000)]
    fn proc_address(
        _: &mut AnyTime,
        name: Text,
        out: Out<usize>,
        version: i32,
        flags: u64,
        result: Out<i32>,
    ) -> Status {
        result.set_optional(look_up(name, out, version, flags)?);
        Ok(())
    }
);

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
