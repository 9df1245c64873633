//! Green contexts. They have streams of their own, and share the primary context's memory.

use super::prelude::*;
use crate::model::context::Context;
use crate::model::new_handle;

entry_points!(
    // The simulator has no multiprocessors to divide, so it leaves each resource as it is.
    #[export(cuDeviceGetDevResource = 12040)]
    fn resource(gpu: &mut Gpu, device: i32, _resource: usize, _kind: u32) -> Status {
        gpu.ordinal(device).map(drop)
    }

    #[export(cuDevResourceGenerateDesc = 12040)]
    fn describe(_: &mut Gpu, out: Out<Handle>, _resources: usize, count: u32) -> Status {
        ensure(count > 0, INVALID_VALUE)?;
        out.set(new_handle())
    }

    #[export(cuGreenCtxCreate = 12040)]
    fn create(gpu: &mut Gpu, out: Out<Handle>, _parts: Handle, device: i32, flags: u32) -> Status {
        ensure(flags == 1, INVALID_VALUE)?;
        out.set_with(|| {
            let green = Context {
                primary: Some(gpu.retain_primary(device)?),
                ..Context::new(device as usize, 0, None)
            };
            Ok(gpu.contexts.add(green))
        })
    }

    #[export(cuCtxFromGreenCtx = 12040)]
    fn as_context(gpu: &mut Gpu, out: Out<Handle>, green: Handle) -> Status {
        gpu.context(green)?;
        out.set(green)
    }

    #[export(cuGreenCtxDestroy = 12040)]
    fn destroy(gpu: &mut Gpu, green: Handle) -> Status {
        let device = gpu.context(green)?.1.device;
        gpu.destroy_context(green);
        gpu.release_primary(device as i32)
    }
);
