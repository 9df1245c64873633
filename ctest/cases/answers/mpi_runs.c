/* An MPI gets a handle for the program's own VMM memory only while that handle stays right. */
#include "answers.h"

static const enum caller staging[] = {OPEN_MPI, LIBFABRIC};

CASE(every_caller_gets_the_drivers_range_and_id)
{
    use_device(0);
    char *run = buffer_new(VMM, 3 * PAGE).ptr;
    struct message drivers = describe(NCCL_LIBRARY, run + PAGE + 8);
    CHECK(drivers.base == run + PAGE && drivers.length == PAGE);
    for (enum caller caller = PROGRAM; caller < FUTURE_UCX; caller++) {
        doing("caller %d", caller);
        describe(caller, run);
        struct message found = describe(caller, run + PAGE + 8);
        CHECK(found.base == drivers.base && found.length == PAGE && found.id == drivers.id);
    }
}

CASE(ucx_gets_no_handle_for_memory_that_can_change)
{
    use_device(0);
    /* Even a segment that fills its reservation can be extended by a second reservation. */
    check_refused(UCX, buffer_new(VMM, PAGE).ptr);
    check_refused(UCX, buffer_new(VMM, 3 * PAGE).ptr);
    CHECK(describe(UCX, nccl_alloc(3 * PAGE)).is_capable);
}

CASE(a_message_on_its_way_survives_an_unmap_beside_it)
{
    static const enum caller callers[] = {OPEN_MPI, LIBFABRIC, MPICH_5_0};
    use_device(0);
    for (size_t i = 0; i < COUNT(callers); i++) {
        doing("caller %d", callers[i]);
        struct peer peer = peer_start(NULL);
        char *run = buffer_new(VMM, 5 * PAGE).ptr;
        struct message message = message_new(callers[i], run + 2 * PAGE, 2 * PAGE, 1);
        CHECK_OK(cuMemUnmap(DEVICE_ADDRESS(run), 2 * PAGE));
        CHECK_OK(cuMemUnmap(DEVICE_ADDRESS(run + 4 * PAGE), PAGE));
        ON_PEER(peer, open_and_read, &message);
        ON_PEER(peer, close_it, &message);
        ON_PEER(peer, open_and_read, &message);

        if (callers[i] == MPICH_5_0) {
            struct message next = message_new(callers[i], run + 2 * PAGE, 2 * PAGE, 2);
            CHECK(!same_handle(&next, &message));
            ON_PEER(peer, open_and_read, &next);
            ON_PEER(peer, close_it, &next);
        } else {
            check_refused(callers[i], run + 2 * PAGE);
        }
        CHECK_OK(cuMemUnmap(DEVICE_ADDRESS(run + 2 * PAGE), 2 * PAGE));
        ON_PEER(peer, wait_until_unmapped, &message);
        ON_PEER(peer, close_it, &message);
        vmm_map(run, PAGE, SHAREABLE);
        CHECK_OK(describe(callers[i], run).code);
        peer_finish(peer);
    }
}

/* Gives two pages, each in a reservation of its own. Only the first has memory. */
static char *reserve_in_two_steps(void)
{
    CUdeviceptr first, second;
    /* This keeps the range apart from the last one. */
    vmm_reserve(PAGE);
    CHECK_OK(cuMemAddressReserve(&first, PAGE, 0, 0, 0));
    CHECK_OK(cuMemAddressReserve(&second, PAGE, 0, first + PAGE, 0));
    if (second != first + PAGE) {
        skip("the driver did not take the address hint");
    }
    vmm_map((char *)first, PAGE, SHAREABLE);
    return (char *)first;
}

CASE(a_run_stops_at_imported_memory_in_the_next_reservation)
{
    struct peer peer = peer_start(NULL);
    CUmemGenericAllocationHandle own, imported;
    int fd;
    use_device(0);
    CUmemAllocationProp properties = vmm_properties(SHAREABLE);
    char *range = reserve_in_two_steps();
    CHECK_OK(cuMemCreate(&own, PAGE, &properties, 0));
    CHECK_OK(cuMemExportToShareableHandle(&fd, own, SHAREABLE, 0));
    CHECK_OK(cuMemImportFromShareableHandle(&imported, (void *)(intptr_t)fd, SHAREABLE));
    CHECK_OK(cuMemMap(DEVICE_ADDRESS(range + PAGE), PAGE, 0, imported, 0));
    CHECK_BOUNDS(range, range, PAGE);
    struct message message = message_new(MPICH_4_0, range, PAGE, 1);
    ON_PEER(peer, open_and_read, &message);
    peer_finish(peer);
}

CASE(a_buffer_may_span_reservations_that_were_placed_together)
{
    static const enum caller callers[] = {OPEN_MPI, LIBFABRIC, MPICH_4_0};
    struct peer peer = peer_start(NULL);
    use_device(0);
    for (size_t i = 0; i < 2 * COUNT(callers); i++) {
        enum caller caller = callers[i / 2];
        bool was_sent_before = i % 2;
        doing("caller %d, sent before: %d", caller, was_sent_before);
        char *range = reserve_in_two_steps();
        if (was_sent_before) {
            struct message first = message_new(caller, range, PAGE, 1);
            ON_PEER(peer, open_and_read, &first);
        }
        vmm_map(range + PAGE, PAGE, SHAREABLE);
        if (was_sent_before && caller != MPICH_4_0) {
            check_refused(caller, range + MIB);
            continue;
        }
        struct message across = message_new(caller, range + MIB, PAGE, 2);
        ON_PEER(peer, open_and_read, &across);
    }
    peer_finish(peer);
}

CASE(a_block_that_a_reservation_extends_gets_no_handle)
{
    CUdeviceptr after;
    use_device(0);
    char *block = nccl_alloc(PAGE);
    CHECK_OK(cuMemAddressReserve(&after, PAGE, 0, DEVICE_ADDRESS(block + PAGE), 0));
    if (after != DEVICE_ADDRESS(block + PAGE)) {
        skip("the driver did not take the address hint");
    }
    check_refused(OPEN_MPI, block);
    check_refused(UCX, block);
}

static void copy_across_the_end(void *state)
{
    struct message *it = state;
    char bytes[2];
    CHECK_EQ(cuMemcpyDtoH(bytes, DEVICE_ADDRESS(it->opened + PAGE - 1), 2), CUDA_ERROR_INVALID_VALUE);
}

CASE(no_wrong_bytes_come_from_reservations_that_touch_by_chance, .needs = SIMULATOR)
{
    struct peer peer = peer_start(NULL);
    use_device(0);
    char *first = vmm_reserve(PAGE), *second = vmm_reserve(PAGE);
    CHECK_EQ(second, first + PAGE);
    vmm_map(first, PAGE, SHAREABLE);
    vmm_map(second, PAGE, SHAREABLE);
    for (size_t i = 0; i < COUNT(staging); i++) {
        check_refused(staging[i], first);
    }
    /* MPICH has no other way, so such a message must fail, as it does on stock. */
    struct message lower = message_new(MPICH_5_0, first, PAGE, 1);
    struct message other = message_new(MPICH_5_0, buffer_new(VMM, PAGE).ptr, PAGE, 2);
    ON_PEER(peer, open_and_read, &lower);
    ON_PEER(peer, open_and_read, &other);
    ON_PEER(peer, copy_across_the_end, &lower);
    peer_finish(peer);
}

static void allocate_as_much(void *state)
{
    use_device(0);
    CHECK_OK(cudaFree(cuda_alloc(((struct message *)state)->length)));
}

CASE(a_third_rank_gets_the_memory_that_a_receiver_still_maps, .needs = SIMULATOR,
     .env = {"GPUMEM_MALLOC_CACHE=off"})
{
    struct peer receiver = peer_start(NULL), third = peer_start(NULL);
    size_t available, total;
    use_device(0);
    CHECK_OK(cuMemGetInfo(&available, &total));
    size_t size = available / PAGE * 6 / 10 * PAGE;
    char *range = vmm_reserve(size);
    for (int round = 0; round < 10; round++) {
        vmm_map(range, size, SHAREABLE);
        struct message message = message_new(OPEN_MPI, range, KIB, 1);
        ON_PEER(receiver, open_and_read, &message);
        CHECK_OK(cuMemUnmap(DEVICE_ADDRESS(range), size));
        ON_PEER(third, allocate_as_much, &message);
    }
    peer_finish(receiver);
    peer_finish(third);
}

CASE(only_a_second_message_from_the_programs_segment_gets_a_handle)
{
    CUipcMemHandle handle;
    use_device(0);
    char *run = buffer_new(VMM, 2 * PAGE).ptr;
    CHECK_OK(CALL_BY(OPEN_MPI, cuIpcGetMemHandle, &handle, nccl_alloc(PAGE), 0));
    CHECK_EQ(CALL_BY(OPEN_MPI, cuIpcGetMemHandle, &handle, run, 0), CUDA_ERROR_INVALID_VALUE);
    CHECK_OK(CALL_BY(OPEN_MPI, cuIpcGetMemHandle, &handle, run, 0));
    CHECK_OK(CALL_BY(OPEN_MPI, cuIpcGetMemHandle, &handle, run + PAGE, 0));
    CHECK_OK(CALL_BY(MPICH_4_0, cuIpcGetMemHandle, &handle, buffer_new(VMM, PAGE).ptr, 0));
}

CASE(a_message_from_a_large_arena_takes_the_mpis_other_way, .needs = SIMULATOR)
{
    enum { SEGMENTS = 500 };
    use_device(0);
    char *middle = buffer_new(VMM, SEGMENTS * PAGE).ptr + SEGMENTS / 2 * PAGE;
    for (size_t i = 0; i < COUNT(staging); i++) {
        CUipcMemHandle handle;
        check_refused(staging[i], middle);
        uint64_t before = SIM(calls)(NULL);
        CHECK_EQ(CALL_BY(staging[i], cuIpcGetMemHandle, &handle, middle, 0), CUDA_ERROR_INVALID_VALUE);
        CHECK(SIM(calls)(NULL) - before < SEGMENTS / 10);
    }
    CHECK_OK(describe(MPICH_4_0, middle).code);
}
