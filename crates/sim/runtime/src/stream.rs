//! Streams, events, capture and graphs.

use crate::call::Call;
use gpumem_sim_common::status::*;

forward! {
    cudaStreamCreateWithFlags => cuStreamCreate(out: usize, flags: u32);
    cudaStreamCreateWithPriority => cuStreamCreateWithPriority(out: usize, flags: u32, priority: i32);
    cudaStreamDestroy => cuStreamDestroy(stream: usize);
    cudaStreamGetFlags, cudaStreamGetFlags_ptsz => cuStreamGetFlags(stream: usize, out: usize);
    cudaStreamQuery, cudaStreamQuery_ptsz => cuStreamQuery(stream: usize);
    cudaStreamSynchronize, cudaStreamSynchronize_ptsz => cuStreamSynchronize(stream: usize);
    cudaStreamWaitEvent, cudaStreamWaitEvent_ptsz =>
        cuStreamWaitEvent(stream: usize, event: usize, flags: u32);
    cudaLaunchHostFunc, cudaLaunchHostFunc_ptsz =>
        cuLaunchHostFunc(stream: usize, function: usize, data: usize);
    cudaStreamAddCallback, cudaStreamAddCallback_ptsz =>
        cuStreamAddCallback(stream: usize, function: usize, data: usize, flags: u32);

    cudaEventCreateWithFlags => cuEventCreate(out: usize, flags: u32);
    cudaEventDestroy => cuEventDestroy(event: usize);
    cudaEventQuery => cuEventQuery(event: usize);
    cudaEventSynchronize => cuEventSynchronize(event: usize);
    cudaEventRecord, cudaEventRecord_ptsz => cuEventRecord(event: usize, stream: usize);
    cudaEventRecordWithFlags, cudaEventRecordWithFlags_ptsz =>
        cuEventRecordWithFlags(event: usize, stream: usize, flags: u32);

    cudaStreamBeginCapture, cudaStreamBeginCapture_ptsz =>
        cuStreamBeginCapture(stream: usize, mode: u32);
    cudaStreamBeginCaptureToGraph, cudaStreamBeginCaptureToGraph_ptsz =>
        cuStreamBeginCaptureToGraph(
            stream: usize, graph: usize, nodes: usize, edges: usize, count: usize, mode: u32) since 12030;
    cudaStreamEndCapture, cudaStreamEndCapture_ptsz => cuStreamEndCapture(stream: usize, out: usize);
    cudaStreamIsCapturing, cudaStreamIsCapturing_ptsz =>
        cuStreamIsCapturing(stream: usize, out: usize);
    cudaStreamGetCaptureInfo, cudaStreamGetCaptureInfo_ptsz =>
        cuStreamGetCaptureInfo(
            stream: usize, status: usize, id: usize, graph: usize, nodes: usize, edges: usize,
            count: usize) since 12030;

    cudaGraphCreate => cuGraphCreate(out: usize, flags: u32);
    cudaGraphDestroy => cuGraphDestroy(graph: usize);
    cudaGraphInstantiate, cudaGraphInstantiateWithFlags =>
        cuGraphInstantiateWithFlags(out: usize, graph: usize, flags: u64);
    cudaGraphExecDestroy => cuGraphExecDestroy(executable: usize);
    cudaGraphLaunch, cudaGraphLaunch_ptsz => cuGraphLaunch(executable: usize, stream: usize);
}

entry_points!(
    #[export(cudaStreamCreate)]
    fn create_stream(call: Call, out: usize) -> Status {
        driver!(call.with_context()?, cuStreamCreate(out, 0u32))
    }

    #[export(cudaEventCreate)]
    fn create_event(call: Call, out: usize) -> Status {
        driver!(call.with_context()?, cuEventCreate(out, 0u32))
    }

    #[export(cudaThreadExchangeStreamCaptureMode)]
    fn exchange_mode(call: Call, mode: usize) -> Status {
        driver!(call.with_driver()?, cuThreadExchangeStreamCaptureMode(mode))
    }
);
