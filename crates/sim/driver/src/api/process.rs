//! Starting the driver, its version and the names of its errors. These calls work before `cuInit`.

use super::prelude::*;
use crate::entry::AnyTime;
use crate::model;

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
);
