//! Stream capture, and graphs as the lists of work that it records.

use super::prelude::*;
use crate::model::capture::{Capture, Executable, MODE_GLOBAL, MODE_RELAXED};
use crate::model::stream::Role;
use crate::model::thread::thread_id;

const AUTO_FREE_ON_LAUNCH: u64 = 1;

/// Begins a capture on `stream` into `graph`, or into a new graph if that is 0.
fn begin_into(gpu: &mut Gpu, stream: Handle, graph: Handle, mode: u32) -> Status {
    ensure(mode <= MODE_RELAXED, INVALID_VALUE)?;
    let (origin, stream) = gpu.stream(stream)?;
    ensure(stream.role != Role::Legacy, STREAM_CAPTURE_UNSUPPORTED)?;
    ensure(gpu.capture_of(origin)?.is_none(), ILLEGAL_STATE)?;
    gpu.captures.last_id += 1;
    let (id, context, thread) = (gpu.captures.last_id, stream.context, thread_id());
    let graph = if graph == 0 {
        crate::model::new_handle()
    } else {
        graph
    };
    gpu.captures.open.insert(
        id,
        Capture {
            context,
            origin,
            thread,
            mode,
            graph,
            valid: true,
            ops: Vec::new(),
        },
    );
    gpu.streams.get(origin)?.capture = id;
    Ok(())
}

/// Ends the capture that began on a stream, and returns it if it is valid.
fn finish(gpu: &mut Gpu, stream: Handle) -> Status<Capture> {
    let (handle, stream) = gpu.stream(stream)?;
    let capture = gpu.capture_of(handle)?.ok_or(ILLEGAL_STATE)?;
    if capture.origin != handle {
        return Err(capture.invalidate(STREAM_CAPTURE_UNMATCHED));
    }
    let capture = gpu
        .captures
        .open
        .remove(&stream.capture)
        .ok_or(ILLEGAL_STATE)?;
    ensure(
        capture.mode == MODE_RELAXED || capture.thread == thread_id(),
        STREAM_CAPTURE_WRONG_THREAD,
    )?;
    ensure(capture.valid, STREAM_CAPTURE_INVALIDATED)?;
    Ok(capture)
}

/// Writes a `CUstreamCaptureStatus`, and returns the id and graph of the capture if there is one.
fn report(gpu: &mut Gpu, stream: Handle, status: Out<u32>) -> Status<Option<(u64, Handle)>> {
    let (_, stream) = gpu.stream(stream)?;
    if stream.role == Role::Legacy {
        let blocks = |it: &Capture| {
            gpu.contexts.0[&stream.context]
                .blocking_streams
                .contains(&it.origin)
        };
        ensure(
            !gpu.captures.open.values().any(blocks),
            STREAM_CAPTURE_IMPLICIT,
        )?;
    }
    let capture = gpu.captures.open.get(&stream.capture);
    status.set(capture.map_or(0, |it| if it.valid { 1 } else { 2 }))?;
    Ok(capture.map(|it| (stream.capture, it.graph)))
}

fn frees(ops: &[Op], address: usize) -> bool {
    ops.iter()
        .any(|op| matches!(*op, Op::Free(freed) if freed == address))
}

/// Takes the memory that a graph leaves allocated during the launch call, as a GPU does, however late the graph runs.
fn take_memory_of_results(gpu: &mut Gpu, ops: &[Op]) -> Status {
    for op in ops {
        if let &Op::GraphAllocate {
            address,
            size,
            device,
        } = op
            && !frees(ops, address)
            && !gpu.memory.regions.contains_key(&address)
        {
            gpu.allocate_for_graph(address, size, device)?;
        }
    }
    Ok(())
}

/// Whether an earlier launch left memory that this one would allocate again.
fn leaves_memory(gpu: &Gpu, ops: &[Op]) -> bool {
    let is_live = |address| {
        gpu.memory
            .regions
            .get(&address)
            .is_some_and(|it| it.freed_on.is_none())
    };
    ops.iter().any(|op| matches!(*op, Op::GraphAllocate { address, .. } if is_live(address) && !frees(ops, address)))
}

entry_points!(
    #[export(cuStreamBeginCapture = 10000, cuStreamBeginCapture_ptsz = 10000)]
    fn begin_global(gpu: &mut Gpu, stream: Handle) -> Status {
        begin_into(gpu, stream, 0, MODE_GLOBAL)
    }

    #[export(cuStreamBeginCapture_v2 = 10010, cuStreamBeginCapture_v2_ptsz = 10010)]
    fn begin(gpu: &mut Gpu, stream: Handle, mode: u32) -> Status {
        begin_into(gpu, stream, 0, mode)
    }

    #[export(
        cuStreamBeginCaptureToGraph = 12030,
        cuStreamBeginCaptureToGraph_ptsz = 12030
    )]
    fn begin_to_graph(
        gpu: &mut Gpu,
        stream: Handle,
        graph: Handle,
        _nodes: usize,
        _edges: usize,
        _count: usize,
        mode: u32,
    ) -> Status {
        gpu.graphs.get(graph).map_err(|_| INVALID_VALUE)?;
        begin_into(gpu, stream, graph, mode)
    }

    // The graph's work is replaced, and is not compared with the new.
    #[export(
        cuStreamBeginRecaptureToGraph = 13030,
        cuStreamBeginRecaptureToGraph_ptsz = 13030
    )]
    fn begin_again(
        gpu: &mut Gpu,
        stream: Handle,
        mode: u32,
        graph: Handle,
        _on_mismatch: usize,
        _data: usize,
    ) -> Status {
        begin_to_graph(gpu, stream, graph, 0, 0, 0, mode)?;
        gpu.graphs.get(graph).map(Vec::clear)
    }

    // Any context will do. There is no graphics client, so the captured work never runs.
    #[export(
        cuStreamBeginCaptureToCig = 13010,
        cuStreamBeginCaptureToCig_ptsz = 13010
    )]
    fn begin_for_graphics(gpu: &mut Gpu, stream: Handle, parameters: usize) -> Status {
        ensure(parameters != 0, INVALID_VALUE)?;
        begin_into(gpu, stream, 0, MODE_RELAXED)
    }

    #[export(cuStreamEndCaptureToCig = 13010, cuStreamEndCaptureToCig_ptsz = 13010)]
    fn end_for_graphics(gpu: &mut Gpu, stream: Handle) -> Status {
        finish(gpu, stream).map(drop)
    }

    #[export(cuStreamEndCapture = 10000, cuStreamEndCapture_ptsz = 10000)]
    fn end(gpu: &mut Gpu, stream: Handle, out: Out<Handle>) -> Status {
        out.set_optional(0);
        let capture = finish(gpu, stream)?;
        gpu.graphs
            .0
            .entry(capture.graph)
            .or_default()
            .extend(capture.ops);
        out.set_optional(capture.graph);
        Ok(())
    }

    #[export(cuStreamIsCapturing = 10000, cuStreamIsCapturing_ptsz = 10000)]
    fn is_capturing(gpu: &mut Gpu, stream: Handle, status: Out<u32>) -> Status {
        report(gpu, stream, status).map(drop)
    }

    #[export(cuStreamGetCaptureInfo = 10010, cuStreamGetCaptureInfo_ptsz = 10010)]
    fn info(gpu: &mut Gpu, stream: Handle, status: Out<u32>, id: Out<u64>) -> Status {
        id.set_optional(report(gpu, stream, status)?.unwrap_or_default().0);
        Ok(())
    }

    // Graphs here have no nodes to name, so the list of dependencies is empty.
    #[export(
        cuStreamGetCaptureInfo_v2 = 11030,
        cuStreamGetCaptureInfo_v2_ptsz = 11030
    )]
    fn info_v2(
        gpu: &mut Gpu,
        stream: Handle,
        status: Out<u32>,
        id: Out<u64>,
        graph: Out<Handle>,
        nodes: Out<usize>,
        count: Out<usize>,
    ) -> Status {
        let capture = report(gpu, stream, status)?.unwrap_or_default();
        id.set_optional(capture.0);
        graph.set_optional(capture.1);
        nodes.set_optional(0);
        count.set_optional(0);
        Ok(())
    }

    #[export(
        cuStreamGetCaptureInfo_v3 = 12030,
        cuStreamGetCaptureInfo_v3_ptsz = 12030
    )]
    fn info_v3(
        gpu: &mut Gpu,
        stream: Handle,
        status: Out<u32>,
        id: Out<u64>,
        graph: Out<Handle>,
        nodes: Out<usize>,
        edges: Out<usize>,
        count: Out<usize>,
    ) -> Status {
        edges.set_optional(0);
        info_v2(gpu, stream, status, id, graph, nodes, count)
    }

    #[export(cuThreadExchangeStreamCaptureMode = 10010)]
    fn exchange_mode(gpu: &mut Gpu, mode: Out<u32>) -> Status {
        let wanted = mode.replace(gpu.thread().capture_mode)?;
        ensure(wanted <= MODE_RELAXED, INVALID_VALUE)?;
        gpu.thread().capture_mode = wanted;
        Ok(())
    }

    #[export(cuGraphCreate = 10000)]
    fn create_graph(gpu: &mut Gpu, out: Out<Handle>, flags: u32) -> Status {
        ensure(flags == 0, INVALID_VALUE)?;
        gpu.captures.last_id += 1;
        out.set_with(|| Ok(gpu.graphs.add(Vec::new())))
    }

    #[export(cuGraphDestroy = 10000)]
    fn destroy_graph(gpu: &mut Gpu, graph: Handle) -> Status {
        let ops = gpu.graphs.remove(graph).map_err(|_| INVALID_VALUE)?;
        give_addresses_back(gpu, &ops);
        Ok(())
    }

    #[export(cuGraphInstantiateWithFlags = 11040)]
    fn instantiate(gpu: &mut Gpu, out: Out<Handle>, graph: Handle, flags: u64) -> Status {
        let ops = gpu.graphs.get(graph).map_err(|_| INVALID_VALUE)?.clone();
        let frees_on_launch = flags & AUTO_FREE_ON_LAUNCH != 0;
        out.set_with(|| {
            Ok(gpu.executables.add(Executable {
                ops,
                frees_on_launch,
            }))
        })
    }

    #[export(cuGraphExecDestroy = 10000)]
    fn destroy_executable(gpu: &mut Gpu, executable: Handle) -> Status {
        let destroyed = gpu
            .executables
            .remove(executable)
            .map_err(|_| INVALID_VALUE)?;
        give_addresses_back(gpu, &destroyed.ops);
        Ok(())
    }

    #[export(cuGraphLaunch = 10000, cuGraphLaunch_ptsz = 10000)]
    fn launch(gpu: &mut Gpu, handle: Handle, stream: Handle) -> Status {
        let executable = gpu.executables.0.get(&handle).ok_or(INVALID_VALUE)?;
        ensure(
            executable.frees_on_launch || !leaves_memory(gpu, &executable.ops),
            INVALID_VALUE,
        )?;
        let ops = executable.ops.clone();
        if let Some(device) = ops.iter().find_map(|op| device_without_room(gpu, op)) {
            // After such a failure, a GPU has lost for good the memory that was free.
            let free = gpu.driver.node.free_bytes(gpu.devices[device].physical);
            std::mem::forget((free > 0).then(|| gpu.new_block(device, free)));
            return Err(OUT_OF_MEMORY);
        }
        take_memory_of_results(gpu, &ops)?;
        ops.into_iter()
            .try_for_each(|op| gpu.submit(stream, op).map(drop))
    }
);

/// Lets later allocations have the addresses in a destroyed graph's `ops` that nothing refers to any more.
fn give_addresses_back(gpu: &mut Gpu, ops: &[Op]) {
    for op in ops {
        let &Op::GraphAllocate { address, size, .. } = op else {
            continue;
        };
        let executables = gpu.executables.0.values().map(|it| &it.ops);
        let mut others = gpu.graphs.0.values().chain(executables).flatten();
        let is_in_graph =
            others.any(|op| matches!(*op, Op::GraphAllocate { address: it, .. } if it == address));
        if !is_in_graph && gpu.work.is_empty() && !gpu.memory.regions.contains_key(&address) {
            gpu.memory.space.give(address, size);
        }
    }
}

/// Gives the device on which `op` allocates more than is free. Memory that the graph still has from its last launch is reused.
fn device_without_room(gpu: &Gpu, op: &Op) -> Option<usize> {
    let &Op::GraphAllocate {
        address,
        size,
        device,
    } = op
    else {
        return None;
    };
    let free = gpu.driver.node.free_bytes(gpu.devices[device].physical);
    (!gpu.memory.regions.contains_key(&address) && size > free).then_some(device)
}
