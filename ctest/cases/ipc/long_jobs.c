/* Sharing as a long job does it: ranges that grow, holders that never unmap, and busy peers. */
#include "support.h"

static const CUmemAllocationHandleType DESCRIPTOR = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

TEST(a_handle_lasts_until_one_of_its_own_segments_goes)
{
    struct peer peer = peer_start(NULL);
    use_device(0);
    struct share first = {.kind = VMM, .size = PAGE, .seed = 1};
    first.ptr = vmm_reserve(8 * PAGE) + PAGE;
    vmm_map(first.ptr, PAGE, DESCRIPTOR);
    write_pattern(first.ptr, PAGE, first.seed);
    CHECK_OK(gpumem_ipc_export(first.ptr, &first.handle));

    doing("the range grows at both ends before the first map");
    struct share whole = {.kind = VMM, .size = PAGE, .seed = 2, .ptr = first.ptr - PAGE};
    vmm_map(whole.ptr, PAGE, DESCRIPTOR);
    vmm_map(first.ptr + PAGE, PAGE, DESCRIPTOR);
    write_pattern(whole.ptr, PAGE, whole.seed);
    CHECK_OK(gpumem_ipc_export(whole.ptr, &whole.handle));
    ON_PEER(peer, step_receive, &first);
    ON_PEER(peer, step_map, &whole);

    doing("a segment of only the later handle is replaced, under its mapping");
    CHECK_OK(cuMemUnmap(DEVICE_ADDRESS(whole.ptr), PAGE));
    vmm_map(whole.ptr, PAGE, DESCRIPTOR);
    struct share replaced = {.kind = VMM, .size = PAGE, .seed = 3, .ptr = whole.ptr};
    write_pattern(replaced.ptr, PAGE, replaced.seed);
    CHECK_OK(gpumem_ipc_export(replaced.ptr, &replaced.handle));
    ON_PEER(peer, step_receive, &replaced);
    ON_PEER(peer, step_check, &whole);
    ON_PEER(peer, step_unmap, &whole);
    ON_PEER(peer, step_receive, &first);
    whole.status = first.status = GPUMEM_ERR_STALE_HANDLE;
    ON_PEER(peer, step_refused, &whole);

    CHECK_OK(cuMemUnmap(DEVICE_ADDRESS(first.ptr), PAGE));
    ON_PEER(peer, step_refused, &first);
    peer_finish(peer);
}

enum { GROWTH_STEPS = 80 };

static void step_grow(void *state)
{
    struct share *share = state;
    use_device(0);
    if (share->ptr == NULL) {
        share->ptr = vmm_reserve(GROWTH_STEPS * PAGE);
    }
    vmm_map(share->ptr + share->size, PAGE, DESCRIPTOR);
    write_pattern(share->ptr + share->size, KIB, ++share->seed);
    share->size += PAGE;
    CHECK_OK(gpumem_ipc_export(share->ptr, &share->handle));
}

TEST(a_growing_range_costs_the_importer_only_its_new_segments, .modes = INTERCEPT_ON,
     .env = {"GPUMEM_IPC_CACHE_BYTES=16M"})
{
    struct peer exporter = peer_start(NULL);
    use_device(0);
    for (unsigned flags = 0; flags <= GPUMEM_MAP_FOREVER; flags++) {
        doing("flags %u", flags);
        struct share share = {0};
        void *first_base = NULL;
        uint64_t maps = on_simulator() ? SIM(calls)("cuMemMap") : 0;
        while (share.size < GROWTH_STEPS * PAGE) {
            void *base;
            size_t size;
            ON_PEER(exporter, step_grow, &share);
            CHECK_OK(gpumem_ipc_map(&share.handle, 0, flags, &base, &size));
            first_base = first_base != NULL ? first_base : base;
            CHECK_EQ(base, first_base);
            CHECK_EQ(size, share.size);
            CHECK_PATTERN(base, KIB, 1);
            CHECK_PATTERN((char *)base + size - PAGE, KIB, share.seed);
            CHECK_OK(flags == 0 ? gpumem_ipc_unmap(base) : 0);
        }
        if (on_simulator()) {
            CHECK_EQ(SIM(calls)("cuMemMap") - maps, GROWTH_STEPS);
        }
    }
    peer_finish(exporter);
}

TEST(a_mapping_in_use_never_shows_the_exporters_next_buffer, .modes = INTERCEPT_ON)
{
    const size_t sizes[] = {512, 64 * KIB, MIB, PAGE, PAGE + 64 * KIB};
    struct peer peer = peer_start(NULL);
    use_device(0);
    for (size_t i = 0; i < 2 * COUNT(sizes); i++) {
        size_t size = sizes[i / 2];
        /* This one keeps the page allocated. */
        char *neighbour = cuda_alloc(size);
        struct share old = share_new(PLAIN, size, 1);
        ON_PEER(peer, step_map, &old);
        doing("%zu bytes, %s", size, i % 2 ? "cudaFreeAsync" : "cudaFree");
        CHECK_OK(i % 2 ? cudaFreeAsync(old.ptr, NULL) : cudaFree(old.ptr));
        CHECK_OK(cudaDeviceSynchronize());
        CHECK_UNKNOWN(old.ptr);
        CHECK_EQ(cudaFree(old.ptr), cudaErrorInvalidValue);
        (void)cudaGetLastError();

        struct share next = share_new(PLAIN, size, 2);
        ON_PEER(peer, step_check, &old);
        old.seed = 3;
        ON_PEER(peer, step_write, &old);
        ON_PEER(peer, step_receive, &next);
        ON_PEER(peer, step_unmap, &old);
        WAIT_UNTIL(!driver_has_mapped(old.ptr));
        step_free(&next);
        CHECK_OK(cudaFree(neighbour));
    }
    peer_finish(peer);
}

TEST(a_holder_that_never_unmaps_costs_no_later_mapping_its_unmap, .modes = INTERCEPT_ON)
{
    struct peer exporter = peer_start(NULL);
    use_device(0);
    for (int round = 0; round < 3 * 4; round++) {
        struct share share = made_by(exporter, (enum kind)(round / 4), PAGE, 1);
        /* A held map, a counted one, both of the same buffer, and a counted one again. */
        if (round % 2 == 0) {
            share.flags = GPUMEM_MAP_HELD;
            step_map(&share);
        }
        if (round % 4 != 0) {
            share.flags = 0;
            step_receive(&share);
        }
        ON_PEER(exporter, step_free_and_trim, &share);
        WAIT_UNTIL(stats().mappings_in_use + stats().mappings_idle == 0);
        WAIT_UNTIL(!driver_has_mapped(share.mapped));
    }
    peer_finish(exporter);
}

TEST(nothing_waits_for_a_kernel_because_of_another_buffer, .modes = INTERCEPT_ON,
     .env = {"GPUMEM_IPC_CACHE_MAX=2"})
{
    struct peer exporter = peer_start(NULL);
    struct gate gate;
    void *base;
    use_device(0);
    struct share plain = made_by(exporter, PLAIN, 2 * PAGE, 1);
    struct share block = made_by(exporter, NCCL, PAGE, 2);
    step_receive(&plain);
    step_receive(&block);
    gate_close(&gate);
    ON_PEER(exporter, step_free, &plain);

    doing("the first of these has the freed buffer's address, and the later ones evict");
    for (int round = 0; round < 2 * EXPORTABLE_KINDS; round++) {
        struct share share = made_by(exporter, (round + PLAIN) % EXPORTABLE_KINDS, 2 * PAGE, 3);
        CHECK_OK(gpumem_ipc_map(&share.handle, 0, 0, &base, NULL));
        CHECK_OK(gpumem_ipc_unmap(base));
    }
    CHECK_OK(gpumem_trim());

    doing("the background thread goes on closing what it can");
    CHECK_OK(gpumem_ipc_map(&block.handle, 0, GPUMEM_MAP_FOREVER, &base, NULL));
    ON_PEER(exporter, step_free_and_trim, &block);
    WAIT_UNTIL(!driver_has_mapped(base));
    CHECK(driver_has_mapped(plain.mapped));
    gate_open(&gate);
    WAIT_UNTIL(!driver_has_mapped(plain.mapped));
    peer_finish(exporter);
}

TEST(idle_mappings_are_bounded_in_bytes, .modes = INTERCEPT_ON, .env = {"GPUMEM_IPC_CACHE_BYTES=9M"})
{
    struct peer exporter = peer_start(NULL);
    use_device(0);
    for (uint32_t i = 1; i <= 6; i++) {
        struct share share = made_by(exporter, i % 2 ? NCCL : PLAIN, 2 * PAGE, i);
        step_receive(&share);
        CHECK_EQ(stats().mappings_idle, i < 2 ? i : 2);
    }
    doing("a buffer beyond the bound goes by itself");
    struct share large = made_by(exporter, NCCL, 5 * PAGE, 7);
    step_receive(&large);
    CHECK(!driver_has_mapped(large.mapped));
    CHECK_EQ(stats().mappings_idle, 2);
    peer_finish(exporter);
}

static struct gate peers_gate;

static void step_start_kernel(void *unused)
{
    (void)unused;
    gate_close(&peers_gate);
}

static void step_end_kernel(void *unused)
{
    (void)unused;
    gate_open(&peers_gate);
}

TEST(a_peer_that_cannot_let_go_is_named_when_memory_runs_out, .modes = INTERCEPT_ON,
     .exclusive = true)
{
    const size_t size = 512 * MIB;
    struct peer peer = peer_start(NULL);
    use_device(0);
    for (enum kind kind = NCCL; kind <= PLAIN; kind++) {
        void *again;
        struct share share = {.kind = kind, .size = KIB, .seed = 1, .ptr = buffer_new(kind, size).ptr};
        write_pattern(share.ptr, share.size, share.seed);
        CHECK_OK(gpumem_ipc_export(share.ptr, &share.handle));
        ON_PEER(peer, step_receive, &share);
        ON_PEER(peer, step_start_kernel, &share);
        /* A kernel does not keep a peer from letting go of VMM memory. */
        if (kind == NCCL) {
            peer_stop(peer);
        }
        char *rest = cuda_alloc(free_device_bytes() - size / 2);
        step_free(&share);
        CHECK_EQ(cudaMalloc(&again, size), cudaErrorMemoryAllocation);
        (void)cudaGetLastError();
        CHECK_LOGGED("warning", format_text("%zu bytes by pid %d", size, (int)peer.pid));

        if (kind == NCCL) {
            peer_resume(peer);
        } else {
            ON_PEER(peer, step_end_kernel, &share);
        }
        WAIT_UNTIL(free_device_bytes() > size);
        CHECK_OK(cudaFree(cuda_alloc(size)));
        CHECK_OK(cudaFree(rest));
        if (kind == NCCL) {
            ON_PEER(peer, step_end_kernel, &share);
        }
    }
    peer_finish(peer);
}

static struct share unanswered;

static void map_from_stopped_exporter(int thread)
{
    void *base;
    (void)thread;
    CHECK_EQ(gpumem_ipc_map(&unanswered.handle, 0, 0, &base, NULL), GPUMEM_ERR_PEER);
    CHECK_CONTAINS(gpumem_last_error(), "GPUMEM_IPC_TIMEOUT");
}

TEST(threads_that_wait_for_a_stopped_exporter_share_one_timeout, .modes = INTERCEPT_ON,
     .env = {"GPUMEM_IPC_TIMEOUT=1s", "GPUMEM_LOG=off"})
{
    enum { THREADS = 16 };
    struct peer exporter = peer_start(NULL);
    use_device(0);
    unanswered = made_by(exporter, NCCL, PAGE, 1);
    peer_stop(exporter);
    double started = now();
    run_threads(THREADS, map_from_stopped_exporter);
    /* One after another they would take 16 s. */
    CHECK_LE(now() - started, THREADS / 2);
    peer_kill(exporter);
}

TEST(a_first_map_of_cuda_malloc_memory_needs_no_answer, .modes = INTERCEPT_ON)
{
    struct peer exporter = peer_start(NULL);
    struct share first = made_by(exporter, PLAIN, PAGE, 1);
    struct share second = made_by(exporter, PLAIN, PAGE, 2);
    step_receive(&first);
    peer_stop(exporter);
    step_receive(&second);
    peer_kill(exporter);
}

TEST(a_pool_mapping_that_has_vanished_is_not_freed_as_another_buffer, .needs = SIMULATOR)
{
    struct peer exporter = peer_start(NULL);
    struct share share = made_by(exporter, POOL, PAGE, 1);
    step_map(&share);
    CHECK_OK(cudaFree(share.mapped));
    char *successor = cuda_alloc(PAGE);
    CHECK_EQ(successor, share.mapped);
    step_unmap(&share);
    CHECK_OK(gpumem_trim());
    CHECK(driver_has_mapped(successor));
    step_receive(&share);
    peer_finish(exporter);
}

TEST(a_small_buffer_maps_beside_a_kernel_in_the_place_of_a_freed_one, .modes = INTERCEPT_ON)
{
    const size_t sizes[] = {64 * KIB, 256 * KIB, 4 * KIB, 4 * KIB, MIB};
    struct peer exporter = peer_start(NULL);
    struct gate gate;
    use_device(0);
    /* This one keeps the page allocated. */
    struct share neighbour = made_by(exporter, PLAIN, KIB, 1);
    step_receive(&neighbour);
    struct share share = made_by(exporter, PLAIN, 64 * KIB, 1);
    step_receive(&share);
    gate_close(&gate);
    for (uint32_t i = 0; i < COUNT(sizes); i++) {
        doing("%zu bytes", sizes[i]);
        ON_PEER(exporter, step_free, &share);
        share = made_by(exporter, PLAIN, sizes[i], 2 + i);
        step_receive(&share);
    }
    step_map(&share);
    gate_open(&gate);
    CHECK_OK(gpumem_trim());
    step_check(&share);
    peer_finish(exporter);
}

TEST(memory_that_the_cpu_cannot_read_is_not_called_host_memory)
{
    CUmemGenericAllocationHandle handle;
    CUmemAllocationProp properties = vmm_properties(CU_MEM_HANDLE_TYPE_NONE);
    CUmemAccessDesc gpu = {{.type = CU_MEM_LOCATION_TYPE_DEVICE}, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    CUmemAccessDesc cpu = {{.type = CU_MEM_LOCATION_TYPE_HOST_NUMA}, gpu.flags};
    use_device(0);
    properties.location = cpu.location;
    if (cuMemCreate(&handle, PAGE, &properties, 0) != CUDA_SUCCESS) {
        skip("needs VMM memory on a host NUMA node");
    }
    char *range = vmm_reserve(PAGE);
    CHECK_OK(cuMemMap(DEVICE_ADDRESS(range), PAGE, 0, handle, 0));
    CHECK_OK(cuMemSetAccess(DEVICE_ADDRESS(range), PAGE, &gpu, 1));
    CHECK_TYPE(range, MPL_GPU_POINTER_DEV, 0);

    int ends[2];
    CHECK_OK(pipe(ends));
    for (int round = 0; round < 2; round++) {
        cpu.flags = round == 0 ? gpu.flags : CU_MEM_ACCESS_FLAGS_PROT_NONE;
        doing("CPU access %d gave %d", cpu.flags, cuMemSetAccess(DEVICE_ADDRESS(range), PAGE, &cpu, 1));
        bool is_readable = write(ends[1], range, 1) == 1;
        CHECK_TYPE(range, is_readable ? MPL_GPU_POINTER_REGISTERED_HOST : MPL_GPU_POINTER_DEV, 0);
    }
}

TEST(a_pool_allocation_that_would_crash_its_importer_is_refused, .modes = INTERCEPT_ON,
     .exclusive = true, .env = {"GPUMEM_SIM_MEMORY=32G"})
{
    const size_t most = 5216 * MIB;
    struct peer peer = peer_start(NULL);
    use_device(0);
    /* The others then start inside one of the pool's chunks. */
    buffer_new(POOL, 31 * MIB);
    struct share share = {.kind = POOL, .size = KIB, .seed = 1, .ptr = buffer_new(POOL, most).ptr};
    write_pattern(share.ptr, share.size, share.seed);
    CHECK_OK(gpumem_ipc_export(share.ptr, &share.handle));
    ON_PEER(peer, step_receive, &share);

    char *larger = buffer_new(POOL, most + MIB).ptr;
    CHECK_EQ(gpumem_ipc_can_export(larger), 0);
    CHECK_REFUSED(gpumem_ipc_export(larger, &share.handle), GPUMEM_ERR_LIMIT, "5216 MiB");
    peer_finish(peer);
}

TEST(a_handle_of_the_first_protocol_is_refused_with_the_cause, .modes = INTERCEPT_ON)
{
    enum { PROTOCOL_AT = 3 };
    void *base;
    use_device(0);
    struct share share = share_new(PLAIN, PAGE, 1);
    /* A process of protocol 1 looks at this byte in the same way. */
    CHECK_EQ(share.handle.bytes[PROTOCOL_AT], 3);
    share.handle.bytes[PROTOCOL_AT] = 1;
    CHECK_REFUSED(gpumem_ipc_map(&share.handle, 0, 0, &base, NULL), GPUMEM_ERR_INVALID_ARGUMENT,
                  "same version of gpumem");
}
