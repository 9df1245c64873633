//! Events.

use super::prelude::*;
use crate::model::stream::Event;
use crate::model::work::TaskId;

const INTERPROCESS: u32 = 4;

/// The context of an event that the host may wait for, and the work that it stands for.
fn outstanding(gpu: &mut Gpu, event: Handle) -> Status<(Handle, Vec<TaskId>)> {
    let event = gpu.events.get(event)?;
    let (context, tasks, capture) = (event.context, event.tasks.clone(), event.capture);
    if let Some(capture) = gpu.captures.open.get_mut(&capture) {
        return Err(capture.invalidate(CAPTURED_EVENT));
    }
    gpu.forbid_in_strict_capture()?;
    Ok((context, tasks))
}

entry_points!(
    #[export(cuEventCreate = 2000)]
    fn create(gpu: &mut Gpu, out: Out<Handle>, flags: u32) -> Status {
        ensure(flags < 8, INVALID_VALUE)?;
        gpu.wait_for_frees(0)?;
        let (context, _) = gpu.current()?;
        out.set_with(|| {
            Ok(gpu.events.add(Event {
                context,
                flags,
                tasks: Vec::new(),
                stream: Some(0),
                capture: 0,
            }))
        })
    }

    #[export(cuEventDestroy = 2000, cuEventDestroy_v2 = 4000)]
    fn destroy(gpu: &mut Gpu, event: Handle) -> Status {
        gpu.events.remove(event).map(drop)
    }

    #[export(cuEventRecord = 2000, cuEventRecord_ptsz = 7000)]
    fn record(gpu: &mut Gpu, event: Handle, stream: Handle) -> Status {
        let (context, (stream, on)) = (gpu.events.get(event)?.context, gpu.stream(stream)?);
        ensure(context == on.context, INVALID_HANDLE)?;
        let tasks = vec![gpu.submit(stream, Op::Nothing)?];
        let event = gpu.events.get(event)?;
        (event.tasks, event.stream, event.capture) = (tasks, Some(stream), on.capture);
        Ok(())
    }

    #[export(cuEventRecordWithFlags = 11010, cuEventRecordWithFlags_ptsz = 11010)]
    fn record_with_flags(gpu: &mut Gpu, event: Handle, stream: Handle, _flags: u32) -> Status {
        record(gpu, event, stream)
    }

    #[export(cuCtxRecordEvent = 12050)]
    fn record_context(gpu: &mut Gpu, context: Handle, event: Handle) -> Status {
        gpu.wait_for_frees(context)?;
        let (context, _) = gpu.context(context)?;
        ensure(gpu.events.get(event)?.context == context, INVALID_HANDLE)?;
        gpu.captures.forbid(|capture| capture.context == context)?;
        let tasks = gpu.work_of(context);
        let event = gpu.events.get(event)?;
        (event.tasks, event.stream, event.capture) = (tasks, None, 0);
        Ok(())
    }

    #[export(cuCtxWaitEvent = 12050)]
    fn wait_context(gpu: &mut Gpu, context: Handle, event: Handle) -> Status {
        let (context, _) = gpu.context(context)?;
        let event = gpu.events.get(event)?;
        let (mut tasks, id) = (event.tasks.clone(), event.capture);
        if let Some(capture) = gpu.captures.open.get_mut(&id) {
            return Err(capture.invalidate(STREAM_CAPTURE_UNSUPPORTED));
        }
        gpu.captures.forbid(|capture| capture.context == context)?;
        tasks.extend(&gpu.context(context)?.1.awaited);
        tasks.retain(|&task| !gpu.work.all_done(&[task]));
        tasks.sort_unstable();
        tasks.dedup();
        gpu.context(context)?.1.awaited = tasks;
        Ok(())
    }

    // Open MPI makes these handles and never opens one, so no call here does.
    #[export(cuIpcGetEventHandle = 4010)]
    fn export_event(gpu: &mut Gpu, out: Out<[u8; 64]>, event: Handle) -> Status {
        ensure(
            gpu.events.get(event)?.flags & INTERPROCESS != 0,
            INVALID_HANDLE,
        )?;
        let mut handle = [0; 64];
        handle[..8].copy_from_slice(&event.to_ne_bytes());
        out.set(handle)
    }

    #[export(cuEventQuery = 2000)]
    fn query(gpu: &mut Gpu, event: Handle) -> Status {
        let (context, tasks) = outstanding(gpu, event)?;
        ensure(gpu.work.all_done(&tasks), NOT_READY)?;
        gpu.fault(context)
    }

    #[export(cuEventSynchronize = 2000)]
    fn synchronize(gpu: &mut Gpu, event: Handle) -> Status {
        let (context, tasks) = outstanding(gpu, event)?;
        let stream = gpu.events.get(event)?.stream;
        gpu.wait_for(&tasks);
        gpu.memory.remove_spent(stream);
        gpu.fault(context)
    }

    #[export(cuStreamWaitEvent = 3020, cuStreamWaitEvent_ptsz = 7000)]
    fn wait(gpu: &mut Gpu, stream: Handle, event: Handle, _flags: u32) -> Status {
        let event = gpu.events.get(event)?;
        let (tasks, id) = (event.tasks.clone(), event.capture);
        let captured = gpu.captures.open.contains_key(&id);
        let (handle, waiting) = gpu.stream(stream)?;
        match gpu.capture_of(handle)? {
            Some(_) if waiting.capture == id => {}
            Some(capture) if captured => return Err(capture.invalidate(STREAM_CAPTURE_MERGE)),
            Some(capture) if !tasks.is_empty() => {
                return Err(capture.invalidate(STREAM_CAPTURE_ISOLATION));
            }
            None if captured => gpu.streams.get(handle)?.capture = id,
            _ => drop(gpu.submit_after(handle, &tasks, Op::Nothing)?),
        }
        Ok(())
    }
);
