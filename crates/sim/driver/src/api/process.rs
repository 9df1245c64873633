//! The calls that work before `cuInit`.

use super::prelude::*;
use crate::entry::AnyTime;
use crate::model;

const PER_THREAD_STREAM_FLAG: u64 = 2;
const FOUND: i32 = 0;
const SYMBOL_NOT_FOUND: i32 = 1;
const VERSION_NOT_SUFFICIENT: i32 = 2;

fn look_up(name: Text, out: Out<usize>, version: i32, flags: u64) -> Status<i32> {
    let (name, driver) = (name.get().ok_or(INVALID_VALUE)?, model::driver_version()?);
    out.set(0)?;
    ensure(
        version <= driver && flags <= PER_THREAD_STREAM_FLAG,
        INVALID_VALUE,
    )?;
    let known = || super::entries().filter(|it| it.base_name() == name && it.since <= driver);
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
    #[export(cuInit = 2000)]
    fn init(_: &mut AnyTime, flags: u32) -> Status {
        ensure(flags == 0, INVALID_VALUE)?;
        model::initialise()
    }

    #[export(cuDriverGetVersion = 2020)]
    fn version(_: &mut AnyTime, out: Out<i32>) -> Status {
        out.set(model::driver_version()?)
    }

    #[export(cuGetErrorName = 6000)]
    fn error_name(_: &mut AnyTime, code: Code, out: Out<*const c_char>) -> Status {
        out.set(std::ptr::null())?;
        out.set(describe(code).ok_or(INVALID_VALUE)?.driver_name.as_ptr())
    }

    #[export(cuGetErrorString = 6000)]
    fn error_text(_: &mut AnyTime, code: Code, out: Out<*const c_char>) -> Status {
        out.set(std::ptr::null())?;
        out.set(describe(code).ok_or(INVALID_VALUE)?.text.as_ptr())
    }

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
