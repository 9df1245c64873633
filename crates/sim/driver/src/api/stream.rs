//! Streams, and the work on them that is not a copy.

use super::prelude::*;
use crate::model::stream::{NON_BLOCKING, Role};
use crate::model::work::TaskId;
use crate::ops::Engine;
use std::sync::Arc;

type HostFunction = extern "C" fn(data: usize);
type Callback = extern "C" fn(stream: Handle, status: Code, data: usize);

/// The context of a stream that the host may wait for, and its unfinished work.
fn outstanding(gpu: &mut Gpu, stream: Handle) -> Status<(Handle, Vec<TaskId>)> {
    if let Some(capture) = gpu.capture_of(stream)? {
        return Err(capture.invalidate(STREAM_CAPTURE_UNSUPPORTED));
    }
    let (_, stream) = gpu.stream(stream)?;
    let mut tasks = gpu.predecessors(stream)?;
    gpu.forbid_in_strict_capture()?;
    if stream.role != Role::Legacy {
        tasks.truncate(1);
    }
    Ok((stream.context, tasks))
}

fn check_word(gpu: &mut Gpu, stream: Handle, address: usize, needed: u32) -> Status {
    ensure(address.is_multiple_of(4), INVALID_VALUE)?;
    let context = gpu.stream(stream)?.1.context;
    gpu.check_range(context, Engine::Kernel, address, 4, needed)
}

entry_points!(
    #[export(cuStreamCreate = 2000)]
    fn create(gpu: &mut Gpu, out: Out<Handle>, flags: u32) -> Status {
        ensure(flags <= NON_BLOCKING, INVALID_VALUE)?;
        gpu.wait_for_frees(0)?;
        out.set_with(|| gpu.create_stream(Role::Created, flags))
    }

    #[export(cuStreamCreateWithPriority = 5050)]
    fn create_with_priority(gpu: &mut Gpu, out: Out<Handle>, flags: u32, _priority: i32) -> Status {
        create(gpu, out, flags)
    }

    #[export(cuCtxGetStreamPriorityRange = 5050)]
    fn priority_range(gpu: &mut Gpu, least: Out<i32>, greatest: Out<i32>) -> Status {
        gpu.current()?;
        least.set_optional(0);
        greatest.set_optional(0);
        Ok(())
    }

    #[export(cuStreamDestroy = 2000, cuStreamDestroy_v2 = 4000)]
    fn destroy(gpu: &mut Gpu, handle: Handle) -> Status {
        gpu.destroy_stream(handle)
    }

    #[export(cuStreamGetCtx = 9020, cuStreamGetCtx_ptsz = 9020)]
    fn get_context(gpu: &mut Gpu, stream: Handle, out: Out<Handle>) -> Status {
        out.set(gpu.stream(stream)?.1.context)
    }

    #[export(cuStreamGetFlags = 5050, cuStreamGetFlags_ptsz = 7000)]
    fn get_flags(gpu: &mut Gpu, stream: Handle, out: Out<u32>) -> Status {
        out.set(gpu.stream(stream)?.1.flags)
    }

    #[export(cuStreamGetId = 12000, cuStreamGetId_ptsz = 12000)]
    fn get_id(gpu: &mut Gpu, stream: Handle, out: Out<u64>) -> Status {
        if gpu.stream(stream)?.1.role != Role::Legacy
            && let Some(capture) = gpu.capture_of(stream)?
        {
            return Err(capture.invalidate(STREAM_CAPTURE_UNSUPPORTED));
        }
        out.set(gpu.stream(stream)?.0 as u64)
    }

    #[export(cuStreamQuery = 2000, cuStreamQuery_ptsz = 7000)]
    fn query(gpu: &mut Gpu, stream: Handle) -> Status {
        let (context, tasks) = outstanding(gpu, stream)?;
        ensure(gpu.work.all_done(&tasks), NOT_READY)?;
        gpu.fault(context)
    }

    #[export(cuStreamSynchronize = 2000, cuStreamSynchronize_ptsz = 7000)]
    fn synchronize(gpu: &mut Gpu, stream: Handle) -> Status {
        let (context, tasks) = outstanding(gpu, stream)?;
        let (stream, _) = gpu.stream(stream)?;
        gpu.wait_for(&tasks);
        gpu.memory.remove_spent(Some(stream));
        gpu.fault(context)
    }

    #[export(cuLaunchHostFunc = 10000, cuLaunchHostFunc_ptsz = 10000)]
    fn launch_host(
        gpu: &mut Gpu,
        stream: Handle,
        function: Option<HostFunction>,
        data: usize,
    ) -> Status {
        let function = function.ok_or(INVALID_VALUE)?;
        gpu.submit(stream, Op::Host(Arc::new(move || function(data))))
            .map(drop)
    }

    #[export(cuStreamAddCallback = 5000, cuStreamAddCallback_ptsz = 7000)]
    fn add_callback(
        gpu: &mut Gpu,
        stream: Handle,
        function: Option<Callback>,
        data: usize,
        flags: u32,
    ) -> Status {
        let function = function.filter(|_| flags == 0).ok_or(INVALID_VALUE)?;
        if let Some(capture) = gpu.capture_of(stream)? {
            return Err(capture.invalidate(STREAM_CAPTURE_UNSUPPORTED));
        }
        let context = gpu.stream(stream)?.1.context;
        let call = move || function(stream, guard(|| Gpu::lock()?.fault(context)), data);
        gpu.submit(stream, Op::Host(Arc::new(call))).map(drop)
    }

    #[export(cuStreamWriteValue32 = 8000, cuStreamWriteValue32_ptsz = 8000)]
    #[export(cuStreamWriteValue32_v2 = 11070, cuStreamWriteValue32_v2_ptsz = 11070)]
    fn write_value(gpu: &mut Gpu, stream: Handle, start: usize, value: u32, _flags: u32) -> Status {
        check_word(gpu, stream, start, Rights::READ_WRITE)?;
        gpu.submit(
            stream,
            Op::Fill {
                start,
                size: 4,
                pattern: value.to_ne_bytes().into(),
            },
        )
        .map(drop)
    }

    #[export(cuStreamWaitValue32 = 8000, cuStreamWaitValue32_ptsz = 8000)]
    #[export(cuStreamWaitValue32_v2 = 11070, cuStreamWaitValue32_v2_ptsz = 11070)]
    fn wait_value(gpu: &mut Gpu, stream: Handle, address: usize, value: u32, flags: u32) -> Status {
        check_word(gpu, stream, address, Rights::READ)?;
        gpu.submit(
            stream,
            Op::WaitValue {
                address,
                value,
                comparison: flags & 3,
            },
        )
        .map(drop)
    }
);
