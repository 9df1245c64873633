//! The ways to give memory back while a kernel runs.

use crate::support::*;
use std::time::Duration;

const NON_BLOCKING: u32 = 1;
const RELEASE_THRESHOLD: u32 = 4;
const RESERVED_NOW: u32 = 5;

#[test]
fn a_waiting_free_blocks_the_launches_of_other_threads() {
    on_gpu(&[], || {
        let [busy, idle] = [NON_BLOCKING; 2].map(|flags| get!(cuStreamCreate(flags)));
        let [freed, kept] = [8; 2].map(|size| get!(cuMemAlloc_v2(size)));
        let ticket = hold(busy);
        let free = std::thread::spawn(move || ok!(cuMemFree_v2(freed)));
        let launches = std::thread::spawn(move || {
            while memory_type(freed) != 0 {
                ok!(cuMemsetD8Async(kept, 1, 1, idle));
                std::thread::sleep(Duration::from_millis(1));
            }
        });
        // SAFETY: the name is a C string.
        let launched = || unsafe { gpumem_sim_calls(c"cuMemsetD8Async".as_ptr()) };
        let has_stalled = |_| {
            let before = launched();
            std::thread::sleep(Duration::from_millis(100));
            before > 0 && launched() == before
        };
        assert!((0..50).any(has_stalled) && !free.is_finished());
        gpumem_sim_release(ticket);
        free.join().unwrap();
        launches.join().unwrap();
    });
}

#[test]
fn a_stream_ordered_free_needs_a_wait_for_its_own_stream_alone() {
    on_gpu(&[], || {
        let [busy, idle] = [NON_BLOCKING; 2].map(|flags| get!(cuStreamCreate(flags)));
        hold(busy);
        let event = get!(cuEventCreate(0));
        let waits: [&dyn Fn(); 2] = [&|| ok!(cuStreamSynchronize(idle)), &|| {
            ok!(cuEventSynchronize(event))
        }];
        for wait in waits {
            ok!(cuMemFreeAsync(get!(cuMemAlloc_v2(8 * MIB)), idle));
            ok!(cuEventRecord(event, idle));
            ok!(cuEventQuery(event));
            ok!(cuStreamQuery(idle));
            ok!(cuStreamSynchronize(0));
            assert_eq!(used(), 8 * MIB);
            wait();
            assert_eq!(used(), 0);
        }
        assert_eq!(
            cu!(cuMemFreeAsync(get!(cuMemAllocManaged(8, 1)), idle)),
            NOT_SUPPORTED
        );
    });
}

#[test]
fn a_pool_keeps_unused_memory_until_an_allocation_needs_it() {
    on_gpu(&[("GPUMEM_SIM_MEMORY", "16M")], || {
        let pool = get!(cuDeviceGetDefaultMemPool(0));
        ok!(cuMemPoolSetAttribute(pool, RELEASE_THRESHOLD, &u64::MAX));
        for _ in 0..3 {
            ok!(cuMemFreeAsync(get!(cuMemAllocAsync(6 * MIB, 0)), 0));
            ok!(cuStreamSynchronize(0));
            assert_eq!(used(), 6 * MIB);
        }
        hold(get!(cuStreamCreate(NON_BLOCKING)));
        for (size, left) in [(4 * MIB, 6 * MIB), (12 * MIB, 0)] {
            let mut reserved = 0usize;
            get!(cuMemAlloc_v2(size));
            ok!(cuMemPoolGetAttribute(pool, RESERVED_NOW, &mut reserved));
            assert_eq!(reserved, left);
        }
    });
}

#[test]
fn a_host_function_may_not_free_or_wait() {
    extern "C" fn try_calls(codes: &mut [Code; 2]) {
        *codes = [cu!(cuMemFree_v2(0)), cu!(cuCtxSynchronize())];
    }
    extern "C" fn callback(_stream: usize, status: Code, codes: &mut [Code; 2]) {
        if status == 0 {
            try_calls(codes);
        }
    }
    on_gpu(&[], || {
        let [mut first, mut second] = [[0; 2]; 2];
        ok!(cuLaunchHostFunc(
            0,
            try_calls as *const () as usize,
            &mut first
        ));
        ok!(cuStreamAddCallback(
            0,
            callback as *const () as usize,
            &mut second,
            0
        ));
        ok!(cuStreamSynchronize(0));
        assert_eq!([first, second], [[NOT_PERMITTED; 2]; 2]);
    });
}

#[test]
fn a_logical_endpoint_holds_its_memory_until_the_unbind() {
    on_gpu(&[("GPUMEM_SIM_DRIVER", "13030")], || {
        let id = get!(cuLogicalEndpointIdReserve(1));
        ok!(cuLogicalEndpointCreate(id, &[1, 4 * MIB, 0]));
        let address = map(get!(cuMemCreate(2 * MIB, &properties(0), 0)), 2 * MIB);
        let bind = |address| cu!(cuLogicalEndpointBindAddr(id, 0, 0, address, 2 * MIB, 0));
        let plain = get!(cuMemAlloc_v2(2 * MIB));
        assert_eq!(
            [plain, address, address].map(bind),
            [INVALID_VALUE, 0, INVALID_VALUE]
        );
        ok!(cuMemFree_v2(plain));
        ok!(cuMemUnmap(address, 2 * MIB));
        assert_eq!(used(), 2 * MIB);
        ok!(cuLogicalEndpointUnbind(id, 0, 0, 2 * MIB));
        assert_eq!(used(), 0);
    });
}
