//! The order of work, and capture.

use crate::support::*;

const NON_BLOCKING: u32 = 1;
const GLOBAL: u32 = 0;
const RELAXED: u32 = 2;

fn write_later(stream: usize, address: usize, byte: u8, ms: u32) {
    assert_eq!(
        gpumem_sim_write_later(stream as *mut _, address as u64, 1, byte, ms),
        0
    );
}

#[test]
fn the_legacy_stream_waits_only_for_blocking_streams() {
    on_gpu(&[], || {
        let (address, [blocking, free]) = (
            get!(cuMemAlloc_v2(8)),
            [0, NON_BLOCKING].map(|flags| get!(cuStreamCreate(flags))),
        );
        let ticket = hold(free);
        ok!(cuMemsetD8Async(address, 2, 1, free));
        write_later(blocking, address, 1, 20);
        ok!(cuStreamDestroy_v2(blocking));
        assert_eq!((byte_at(address), cu!(cuStreamQuery(free))), (1, NOT_READY));
        assert_eq!(gpumem_sim_release(ticket), 0);
        ok!(cuStreamSynchronize(free));
        assert_eq!(byte_at(address), 2);
    });
}

#[test]
fn sync_memops_makes_a_memset_wait() {
    on_gpu(&[], || {
        let [plain, flagged] = [8; 2].map(|size| get!(cuMemAlloc_v2(size)));
        let (of_pointer, of_context) = (6, 0x80);
        ok!(cuPointerSetAttribute(&1, of_pointer, flagged));
        let ticket = hold(0);
        ok!(cuMemsetD8_v2(plain, 1, 1));
        assert_eq!(cu!(cuStreamQuery(0usize)), NOT_READY);
        gpumem_sim_release(ticket);
        for address in [flagged, plain] {
            write_later(0, address, 2, 20);
            ok!(cuMemsetD8_v2(address, 1, 1));
            ok!(cuStreamQuery(0usize));
            ok!(cuCtxSetFlags(of_context));
        }
    });
}

#[test]
fn a_context_event_covers_every_stream() {
    on_gpu(&[], || {
        let [first, second, waiter] = [NON_BLOCKING; 3].map(|flags| get!(cuStreamCreate(flags)));
        let (tickets, event) = ([hold(first), hold(second)], get!(cuEventCreate(0)));
        ok!(cuCtxRecordEvent(0, event));
        ok!(cuStreamWaitEvent(waiter, event, 0));
        for ticket in tickets {
            assert_eq!(
                [cu!(cuEventQuery(event)), cu!(cuStreamQuery(waiter))],
                [NOT_READY; 2]
            );
            gpumem_sim_release(ticket);
        }
        assert_eq!(
            [cu!(cuEventQuery(event)), cu!(cuStreamQuery(waiter))],
            [0; 2]
        );
    });
}

#[test]
fn a_host_function_runs_after_the_awaited_value() {
    use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
    extern "C" fn raise(flag: &AtomicBool) {
        flag.store(true, SeqCst);
    }
    on_gpu(&[], || {
        let (word, stream, flag) = (
            get!(cuMemHostAlloc(4, 0)),
            get!(cuStreamCreate(NON_BLOCKING)),
            AtomicBool::new(false),
        );
        ok!(cuStreamWaitValue32_v2(stream, word, 2, 0));
        ok!(cuLaunchHostFunc(stream, raise as *const () as usize, &flag));
        ok!(cuStreamWriteValue32_v2(0, word, 1, 0));
        assert_eq!(
            (cu!(cuStreamQuery(stream)), flag.load(SeqCst)),
            (NOT_READY, false)
        );
        ok!(cuStreamWriteValue32_v2(0, word, 3, 0));
        ok!(cuStreamSynchronize(stream));
        assert!(flag.load(SeqCst));
    });
}

#[test]
fn a_free_waits_for_kernels_and_an_unmap_does_not() {
    on_gpu(&[], || {
        let (plain, stream) = (get!(cuMemAlloc_v2(8)), get!(cuStreamCreate(NON_BLOCKING)));
        write_later(stream, plain, 1, 20);
        ok!(cuMemFree_v2(plain));
        ok!(cuStreamQuery(stream));
        let mapped = map(get!(cuMemCreate(2 * MIB, &properties(0), 0)), 2 * MIB);
        let ticket = hold(stream);
        write_later(stream, mapped, 1, 0);
        ok!(cuMemUnmap(mapped, 2 * MIB));
        gpumem_sim_release(ticket);
        assert_eq!(cu!(cuCtxSynchronize()), ILLEGAL_ADDRESS);
    });
}

#[test]
fn calls_invalidate_a_capture_as_measured() {
    on_gpu(&[], || {
        let [stream, other] = [NON_BLOCKING; 2].map(|flags| get!(cuStreamCreate(flags)));
        let event = get!(cuEventCreate(0));
        // The call, and whether it is refused in global and in relaxed mode.
        let calls: [(&dyn Fn() -> Code, [bool; 2]); 7] = [
            (&|| cu!(cuMemAlloc_v2(&mut 0usize, 8)), [true, false]),
            (&|| cu!(cuMemFree_v2(0)), [true, false]),
            (&|| cu!(cuEventQuery(event)), [true, false]),
            (&|| cu!(cuStreamSynchronize(other)), [true, false]),
            (&|| cu!(cuCtxSynchronize()), [true, true]),
            (&|| cu!(cuCtxRecordEvent(0, event)), [true, true]),
            (
                &|| cu!(cuMemCreate(&mut 0usize, 2 * MIB, &properties(0), 0)),
                [false, false],
            ),
        ];
        let mut expected_id = 0;
        for (call, refusals) in calls {
            for (mode, refused) in [GLOBAL, RELAXED].into_iter().zip(refusals) {
                let mut id = 0u64;
                expected_id += 1;
                ok!(cuStreamBeginCapture_v2(stream, GLOBAL));
                ok!(cuStreamGetCaptureInfo_v3(
                    stream, &mut 0u32, &mut id, 0, 0, 0, 0
                ));
                ok!(cuThreadExchangeStreamCaptureMode(&mut { mode }));
                let outcome = (id, call(), cu!(cuStreamEndCapture(stream, &mut 0usize)));
                assert_eq!(
                    outcome,
                    if refused {
                        (expected_id, 900, 901)
                    } else {
                        (expected_id, 0, 0)
                    }
                );
            }
        }
    });
}

#[test]
fn only_a_global_capture_binds_other_threads() {
    on_gpu(&[], || {
        let stream = get!(cuStreamCreate(NON_BLOCKING));
        for (mode, code) in [(GLOBAL, STREAM_CAPTURE_UNSUPPORTED), (1, 0), (RELAXED, 0)] {
            ok!(cuStreamBeginCapture_v2(stream, mode));
            assert_eq!(
                std::thread::spawn(|| cu!(cuMemFree_v2(0))).join().unwrap(),
                code
            );
            cu!(cuStreamEndCapture(stream, &mut 0usize));
        }
    });
}

#[test]
fn graph_memory_exists_from_launch_to_free() {
    on_gpu(&[], || {
        let (stream, mut graph) = (get!(cuStreamCreate(0)), 0usize);
        ok!(cuStreamBeginCapture_v2(stream, GLOBAL));
        let [kept, freed] = [100; 2].map(|size| get!(cuMemAllocAsync(size, stream)));
        ok!(cuMemsetD8Async(kept, 4, 100, stream));
        ok!(cuMemFreeAsync(freed, stream));
        ok!(cuStreamEndCapture(stream, &mut graph));
        let executable = get!(cuGraphInstantiateWithFlags(graph, 0));
        for _ in 0..2 {
            assert_eq!(memory_type(kept), 0);
            ok!(cuGraphLaunch(executable, stream));
            assert_eq!((byte_at(kept), memory_type(freed)), (4, 0));
            assert_eq!(cu!(cuGraphLaunch(executable, stream)), INVALID_VALUE);
            ok!(cuMemFree_v2(kept));
        }
    });
}

#[test]
fn a_context_wait_delays_all_later_work() {
    on_gpu(&[], || {
        let (address, event) = (get!(cuMemAlloc_v2(8)), get!(cuEventCreate(0)));
        let ticket = hold(get!(cuStreamCreate(NON_BLOCKING)));
        ok!(cuCtxRecordEvent(0, event));
        ok!(cuCtxWaitEvent(0, event));
        let later = get!(cuStreamCreate(NON_BLOCKING));
        ok!(cuMemsetD8Async(address, 1, 1, later));
        assert_eq!(cu!(cuStreamQuery(later)), NOT_READY);
        gpumem_sim_release(ticket);
        ok!(cuStreamQuery(later));
    });
}

#[test]
fn newer_drivers_have_more_ways_to_begin_a_capture() {
    on_gpu(&[("GPUMEM_SIM_DRIVER", "13050")], || {
        let (address, stream) = (get!(cuMemAlloc_v2(8)), get!(cuStreamCreate(NON_BLOCKING)));
        let graph = get!(cuGraphCreate(0));
        ok!(cuStreamBeginRecaptureToGraph(stream, GLOBAL, graph, 0, 0));
        ok!(cuMemsetD8Async(address, 1, 1, stream));
        ok!(cuStreamEndCapture(stream, &mut 0usize));
        assert_eq!(byte_at(address), 0);
        ok!(cuGraphLaunch(
            get!(cuGraphInstantiateWithFlags(graph, 0)),
            stream
        ));
        assert_eq!(byte_at(address), 1);

        ok!(cuStreamBeginCaptureToCig(stream, &[0usize]));
        assert_eq!(cu!(cuCtxSynchronize()), STREAM_CAPTURE_UNSUPPORTED);
        assert_eq!(
            cu!(cuStreamEndCaptureToCig(stream)),
            STREAM_CAPTURE_INVALIDATED
        );
    });
}

#[test]
fn a_graph_node_allocates_or_frees_at_the_launch() {
    // These are words of `CUgraphNodeParams`.
    const KIND: usize = 0;
    const FREED: usize = 2;
    const LOCATION: usize = 3;
    const SIZE: usize = 15;
    const ADDRESS: usize = 16;
    on_gpu(&[("GPUMEM_SIM_DRIVER", "13040")], || {
        let launch = |node: &mut [usize; 32]| {
            let graph = get!(cuGraphCreate(0));
            get!(cuGraphAddNode_v3(graph, 0, 0, 0, node));
            ok!(cuGraphLaunch(
                get!(cuGraphInstantiateWithFlags(graph, 0)),
                0
            ));
        };
        let [mut allocation, mut free] = [[0; 32]; 2];
        (allocation[KIND], allocation[LOCATION], allocation[SIZE]) = (10, 1, 4 * MIB);
        launch(&mut allocation);
        assert_eq!((memory_type(allocation[ADDRESS]), used()), (2, 4 * MIB));
        (free[KIND], free[FREED]) = (11, allocation[ADDRESS]);
        launch(&mut free);
        assert_eq!(used(), 0);
    });
}
