//! Memory that crosses processes.

use crate::support::*;
use std::io::{BufRead, BufReader, Read, Write};
use std::process::Child;

/// Any 64-byte handle.
#[repr(C)]
#[derive(Clone, Copy)]
struct Handle([u8; 64]);

fn open(handle: Handle) -> Status<usize> {
    // SAFETY: this is the entry point's signature.
    let function = unsafe {
        std::mem::transmute::<*const u8, extern "C" fn(&mut usize, Handle, u32) -> Code>(symbol!(
            cuIpcOpenMemHandle_v2
        ))
    };
    let mut address = 0;
    let code = function(&mut address, handle, 1);
    ensure(code == 0, code).map(|()| address)
}

/// A new buffer full of `byte`, and its IPC handle.
fn exported(size: usize, byte: u32) -> (usize, Handle) {
    let (address, mut handle) = (get!(cuMemAlloc_v2(size)), Handle([0; 64]));
    ok!(cuMemsetD8_v2(address, byte, size));
    ok!(cuIpcGetMemHandle(&mut handle, address + 1));
    (address, handle)
}

fn peer_with(handles: &[Handle], settings: &[(&str, &str)]) -> Child {
    let mut peer = spawn("peer", settings);
    handles
        .iter()
        .for_each(|handle| peer.stdin.as_mut().unwrap().write_all(&handle.0).unwrap());
    peer
}

fn receive() -> Handle {
    let mut handle = Handle([0; 64]);
    std::io::stdin().read_exact(&mut handle.0).unwrap();
    handle
}

/// Tells the parent that this peer is ready, and waits until the parent lets it go.
fn pause() {
    println!("paused");
    std::io::stdin().read_to_end(&mut Vec::new()).unwrap();
}

fn await_pause(peer: &mut Child) {
    let mut lines = BufReader::new(peer.stdout.as_mut().unwrap()).lines();
    assert!(lines.any(|line| line.unwrap().ends_with("paused")));
}

#[test]
fn ipc_reaches_another_node_and_refuses_bad_handles() {
    on_gpu(&[], || {
        if role() == "main" {
            let [(_, first), (_, second), (freed, stale)] =
                [exported(8, 1), exported(8, 2), exported(4 * MIB, 3)];
            ok!(cuMemFree_v2(freed));
            exported(4 * MIB, 4);
            assert_eq!(open(first), Err(INVALID_CONTEXT));
            let elsewhere = format!("other-{}", std::process::id());
            return join(peer_with(
                &[first, second, stale],
                &[("GPUMEM_SIM_NODE", &elsewhere)],
            ));
        }
        let [first, mut second, stale] = std::array::from_fn(|_| receive());
        let address = open(first).unwrap();
        assert_eq!(
            (byte_at(address), byte_at(open(second).unwrap()), used()),
            (1, 2, 0)
        );
        assert_eq!(open(first), Ok(address));
        let closes = std::array::from_fn(|_| cu!(cuIpcCloseMemHandle(address)));
        assert_eq!(closes, [0, 0, INVALID_VALUE]);
        second.0[33] ^= 1;
        assert_eq!([open(second), open(stale)], [Err(INVALID_VALUE); 2]);
    });
}

#[test]
fn memory_returns_when_its_last_holder_is_killed() {
    on_gpu(&[], || {
        if role() == "peer" {
            open(receive()).unwrap();
            exported(2 * MIB, 7);
            return pause();
        }
        let (address, handle) = exported(8 * MIB, 7);
        let mut peer = peer_with(&[handle], &[]);
        await_pause(&mut peer);
        ok!(cuMemFree_v2(address));
        assert_eq!(used(), 10 * MIB);
        peer.kill().unwrap();
        peer.wait().unwrap();
        assert_eq!(used(), 0);
        assert_eq!(byte_at(get!(cuMemAlloc_v2(8 * MIB))), 0);
    });
}

#[test]
fn processes_that_start_together_make_one_node() {
    if role() == "peer" {
        ok!(cuInit(0));
        use_device((std::process::id() % 8) as i32);
        get!(cuMemAlloc_v2(2 * MIB));
        return pause();
    }
    if role().is_empty() {
        return join(spawn("main", &[("GPUMEM_SIM_DEVICES", "8")]));
    }
    let mut peers: Vec<Child> = (0..64).map(|_| spawn("peer", &[])).collect();
    peers.iter_mut().for_each(await_pause);
    ok!(cuInit(0));
    let used_on = |device| (use_device(device), used()).1;
    assert_eq!((0..8).map(used_on).sum::<usize>(), 128 * MIB);
    peers.into_iter().for_each(join);
    assert_eq!((0..8).map(used_on).sum::<usize>(), 0);
}

#[test]
fn descriptors_stay_flat_over_many_exports() {
    on_gpu(&[("GPUMEM_SIM_MEMORY", "32G")], || {
        let descriptors = || std::fs::read_dir("/proc/self/fd").unwrap().count();
        let before = descriptors();
        for _ in 0..10_000 {
            let handle = get!(cuMemCreate(2 * MIB, &properties(DESCRIPTOR), 0));
            let descriptor = get!(cuMemExportToShareableHandle(handle, DESCRIPTOR, 0));
            get!(cuMemImportFromShareableHandle(descriptor, DESCRIPTOR));
            // SAFETY: the export gave this test the descriptor.
            unsafe { libc::close(descriptor as i32) };
        }
        assert_eq!((descriptors(), used()), (before, 20_000 * MIB));
    });
}

#[test]
fn fabric_handles_carry_allocations_and_pools() {
    on_gpu(&[("GPUMEM_SIM_FABRIC", "working")], || {
        if role() == "peer" {
            let [allocation, pool, pointer] = std::array::from_fn(|_| receive());
            assert_eq!(
                byte_at(map(
                    get!(cuMemImportFromShareableHandle(&allocation, FABRIC)),
                    2 * MIB
                )),
                5
            );
            let pool = get!(cuMemPoolImportFromShareableHandle(&pool, FABRIC, 0));
            return assert_eq!(byte_at(get!(cuMemPoolImportPointer(pool, &pointer))), 6);
        }
        let mut handles = [Handle([0; 64]); 3];
        let allocation = get!(cuMemCreate(2 * MIB, &properties(FABRIC), 0));
        ok!(cuMemExportToShareableHandle(
            &mut handles[0],
            allocation,
            FABRIC,
            0
        ));
        ok!(cuMemsetD8_v2(map(allocation, 2 * MIB), 5, 1));
        let pool = get!(cuMemPoolCreate(&properties(FABRIC)));
        let [_, pooled] = std::array::from_fn(|_| get!(cuMemAllocFromPoolAsync(8, pool, 0)));
        ok!(cuMemsetD8_v2(pooled, 6, 1));
        assert_eq!(
            cu!(cuMemPoolExportPointer(&mut handles[2], pooled)),
            INVALID_VALUE
        );
        ok!(cuMemPoolExportToShareableHandle(
            &mut handles[1],
            pool,
            FABRIC,
            0
        ));
        ok!(cuMemPoolExportPointer(&mut handles[2], pooled));
        join(peer_with(&handles, &[]));
    });
}
