//! Allocation in one process.

use crate::support::*;

#[test]
fn small_allocations_share_pages_and_addresses_are_reused() {
    on_gpu(&[], || {
        let all: Vec<usize> = (0..100_000).map(|_| get!(cuMemAlloc_v2(100))).collect();
        assert_eq!((all[1] - all[0], used()), (512, 50 * MIB));
        assert_eq!(
            [memory_type(all[0] + 99), memory_type(all[0] + 100)],
            [2, 0]
        );
        assert_eq!(cu!(cuMemFree_v2(all[0] + 1)), INVALID_VALUE);
        all.iter()
            .step_by(2)
            .for_each(|&address| ok!(cuMemFree_v2(address)));
        assert_eq!(get!(cuMemAlloc_v2(100)), all[0]);
        all.iter()
            .skip(1)
            .step_by(2)
            .for_each(|&address| ok!(cuMemFree_v2(address)));
        ok!(cuMemFree_v2(all[0]));
        assert_eq!((used(), counts().bytes), (0, 0));
        assert_eq!(get!(cuMemAlloc_v2(8 * MIB)), all[0]);
    });
}

#[test]
fn a_full_device_refuses_and_scattered_pages_still_serve() {
    on_gpu(&[("GPUMEM_SIM_MEMORY", "8M")], || {
        let pages: [usize; 4] = std::array::from_fn(|_| get!(cuMemAlloc_v2(2 * MIB)));
        for size in [1, 1 << 40, usize::MAX] {
            assert_eq!(cu!(cuMemAlloc_v2(&mut 0usize, size)), OUT_OF_MEMORY);
        }
        pages
            .iter()
            .for_each(|&page| ok!(cuMemsetD8_v2(page, 9, 2 * MIB)));
        ok!(cuMemFree_v2(pages[0]));
        ok!(cuMemFree_v2(pages[2]));
        let address = map(get!(cuMemCreate(4 * MIB, &properties(0), 0)), 4 * MIB);
        let mut bytes = [1u8; 8];
        ok!(cuMemsetD32_v2(address + 2 * MIB - 4, 0x0403_0201, 1));
        ok!(cuMemcpyDtoH_v2(&mut bytes, address + 2 * MIB - 4, 8));
        assert_eq!((bytes, byte_at(pages[1])), ([1, 2, 3, 4, 0, 0, 0, 0], 9));
    });
}

#[test]
fn only_managed_and_pinned_memory_is_open_to_the_cpu() {
    on_gpu(&[], || {
        let (_reader, writer) = std::io::pipe().unwrap();
        let descriptor = std::os::fd::AsRawFd::as_raw_fd(&writer);
        // SAFETY: the kernel checks the address.
        let readable =
            |address: usize| unsafe { libc::write(descriptor, address as *const _, 1) == 1 };
        let addresses = [
            get!(cuMemAlloc_v2(8)),
            get!(cuMemAllocManaged(8, 1)),
            get!(cuMemHostAlloc(8, 0)),
        ];
        assert_eq!(addresses.map(readable), [false, true, true]);
        assert_eq!(addresses.map(memory_type), [2, 2, 1]);
    });
}

#[test]
fn a_mapping_is_whole_and_keeps_its_allocation_alive() {
    on_gpu(&[], || {
        let before = counts();
        let handle = get!(cuMemCreate(4 * MIB, &properties(0), 0));
        let start = get!(cuMemAddressReserve(8 * MIB, 0, 0, 0));
        assert_eq!(cu!(cuMemMap(start, 2 * MIB, 0, handle, 0)), NOT_SUPPORTED);
        ok!(cuMemMap(start, 4 * MIB, 0, handle, 0));
        ok!(cuMemRelease(handle));
        assert_eq!(cu!(cuMemRelease(handle)), INVALID_VALUE);
        assert_eq!(get!(cuMemRetainAllocationHandle(start + 5)), handle);
        ok!(cuMemRelease(handle));
        assert_eq!(cu!(cuMemUnmap(start, 2 * MIB)), INVALID_VALUE);
        assert_eq!(cu!(cuMemAddressFree(start, 8 * MIB)), INVALID_VALUE);
        assert_eq!(used(), 4 * MIB);
        ok!(cuMemUnmap(start, 8 * MIB));
        ok!(cuMemAddressFree(start, 8 * MIB));
        assert_eq!(counts(), before);
    });
}

/// Maps a new page for device 0 into a reservation.
fn map_page_at(address: usize) {
    let handle = get!(cuMemCreate(2 * MIB, &properties(0), 0));
    ok!(cuMemMap(address, 2 * MIB, 0, handle, 0));
    ok!(cuMemRelease(handle));
    assert_eq!(grant(address, 2 * MIB, 0), 0);
}

#[test]
fn a_hint_joins_two_reservations_for_a_copy_and_an_unmap() {
    on_gpu(&[], || {
        let first = get!(cuMemAddressReserve(2 * MIB, 0, 0, 0));
        let (border, beyond) = (first + 2 * MIB, first + 4 * MIB);
        assert_eq!(get!(cuMemAddressReserve(2 * MIB, 0, beyond, 0)), beyond);
        assert_eq!(get!(cuMemAddressReserve(2 * MIB, 0, border, 0)), border);
        assert_ne!(get!(cuMemAddressReserve(2 * MIB, 0, border, 0)), border);
        map_page_at(first);
        let write = || cu!(cuMemcpyHtoD_v2(border - 1, &[7u8, 8], 2));
        assert_eq!(write(), INVALID_VALUE);
        map_page_at(border);
        assert_eq!((write(), byte_at(border - 1), byte_at(border)), (0, 7, 8));
        let range_start = 11;
        assert_eq!(get!(cuPointerGetAttribute(range_start, border + 1)), border);
        ok!(cuMemUnmap(first, 4 * MIB));
        assert_eq!((write(), used()), (INVALID_VALUE, 0));
    });
}

#[test]
fn a_dma_buf_has_no_unmapped_address() {
    on_gpu(&[], || {
        let export = |address: usize, size: usize| {
            cu!(cuMemGetHandleForAddressRange(
                &mut 0i32, address, size, 1, 0
            ))
        };
        let range = get!(cuMemAddressReserve(8 * MIB, 0, 0, 0));
        for offset in [0, 2 * MIB, 6 * MIB] {
            map_page_at(range + offset);
        }
        assert_eq!(export(range + MIB, 3 * MIB), 0);
        assert_eq!(export(range + MIB, 4 * MIB), INVALID_VALUE);
        assert_eq!(export(range, 8 * MIB), INVALID_VALUE);
        let plain = get!(cuMemAlloc_v2(4 * MIB - 100));
        assert_eq!(export(plain, 4 * MIB), 0);
        assert_eq!(export(plain, 5 * MIB), INVALID_VALUE);
    });
}

#[test]
fn a_reset_ends_only_what_the_context_owns() {
    on_gpu(&[], || {
        let mut global = 0usize;
        ok!(cuModuleGetGlobal_v2(
            &mut global,
            0,
            get!(cuModuleLoadData(c"")),
            c"table"
        ));
        let vmm = map(get!(cuMemCreate(2 * MIB, &properties(0), 0)), 2 * MIB);
        let addresses = [
            get!(cuMemAlloc_v2(8)),
            get!(cuMemHostAlloc(8, 0)),
            global,
            vmm,
            get!(cuMemAllocAsync(8, 0)),
        ];
        ok!(cuDevicePrimaryCtxReset(0));
        assert_eq!(addresses.map(memory_type), [0, 0, 0, 2, 2]);
        assert_eq!(cu!(cuMemAlloc_v2(&mut 0usize, 8)), CONTEXT_IS_DESTROYED);
        let (context, mut id) = (use_device(0), 0u64);
        ok!(cuCtxGetId(context, &mut id));
        assert_eq!(id, 2);
    });
}

#[test]
fn a_memory_scanner_can_read_only_the_pages_in_use() {
    on_gpu(&[], || {
        let readable = || {
            let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
            let size = |line: &str| {
                let (start, end) = line.split(' ').next()?.split_once('-')?;
                Some(usize::from_str_radix(end, 16).ok()? - usize::from_str_radix(start, 16).ok()?)
            };
            maps.lines()
                .filter(|line| line.contains(" rw-s "))
                .filter_map(size)
                .sum::<usize>()
        };
        let (before, address) = (readable(), get!(cuMemAlloc_v2(64 * MIB)));
        assert!(before < 8 * MIB);
        assert_eq!(readable(), before + 64 * MIB);
        ok!(cuMemFree_v2(address));
        assert_eq!(readable(), before);
    });
}
