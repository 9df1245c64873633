//! Events.

use super::prelude::*;
use crate::model::stream::Event;
use crate::model::work::TaskId;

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
        let (context, _) = gpu.current()?;
        out.set_with(|| {
            Ok(gpu.events.add(Event {
                context,
                tasks: Vec::new(),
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
        let (context, on) = (gpu.events.get(event)?.context, gpu.stream(stream)?.1);
        ensure(context == on.context, INVALID_HANDLE)?;
        let tasks = vec![gpu.submit(stream, Op::Nothing)?];
        *gpu.events.get(event)? = Event {
            context,
            tasks,
            capture: on.capture,
        };
        Ok(())
    }

    #[export(cuEventRecordWithFlags = 11010, cuEventRecordWithFlags_ptsz = 11010)]
    fn record_with_flags(gpu: &mut Gpu, event: Handle, stream: Handle, _flags: u32) -> Status {
        record(gpu, event, stream)
    }

    #[export(cuCtxRecordEvent = 12050)]
    fn record_context(gpu: &mut Gpu, context: Handle, event: Handle) -> Status {
        let (context, _) = gpu.context(context)?;
        ensure(gpu.events.get(event)?.context == context, INVALID_HANDLE)?;
        gpu.captures.forbid(|capture| capture.context == context)?;
        let tasks = gpu.work.of_context(context);
        *gpu.events.get(event)? = Event {
            context,
            tasks,
            capture: 0,
        };
        Ok(())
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
        gpu.wait_for(&tasks);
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
