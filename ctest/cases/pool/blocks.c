/* What the pool does that the driver's does not: sharing, caching, and living with faults. */
#include "support.h"

#include <pthread.h>

#define CASE(id, ...) TEST(id, .modes = INTERCEPT_ON, .env = {"GPUMEM_POOL=on"}, ##__VA_ARGS__)
#define CASE_WITH(id, setting, ...) \
    TEST(id, .modes = INTERCEPT_ON, .env = {"GPUMEM_POOL=on", setting}, ##__VA_ARGS__)

static char *block(size_t size, cudaStream_t stream)
{
    void *ptr;
    CHECK_OK(cudaMallocAsync(&ptr, size, stream));
    return ptr;
}

static char *use_once(size_t size)
{
    char *ptr = block(size, NULL);
    CHECK_OK(cudaFreeAsync(ptr, NULL));
    CHECK_OK(cudaStreamSynchronize(NULL));
    return ptr;
}

static void keep_everything(void)
{
    cudaMemPool_t pool;
    CHECK_OK(cudaDeviceGetDefaultMemPool(&pool, 0));
    CHECK_OK(cudaMemPoolSetAttribute(pool, cudaMemPoolAttrReleaseThreshold, &(uint64_t){UINT64_MAX}));
}

CASE(an_allocation_that_needs_a_thresholds_memory_ends_the_reservation, .exclusive = true)
{
    use_device(0);
    keep_everything();
    size_t before = free_device_bytes(), fifth = before / 5 / PAGE * PAGE;
    use_once(fifth);
    CHECK_LE(free_device_bytes(), before - fifth);
    char *most = cuda_alloc(4 * fifth + fifth / 2);
    CHECK_LE(fifth / 4, free_device_bytes());
    CHECK_OK(cudaFree(most));
    CHECK_LE(before - fifth / 4, free_device_bytes());
}

CASE(a_block_has_its_own_range_id_handle_and_free_hook)
{
    uint64_t id, next_id;
    use_device(0);
    record_frees(0);
    char *first = block(1000, NULL), *second = block(1000, NULL);
    CHECK_BOUNDS(second + 8, second, 1000);
    CUdeviceptr base;
    size_t size;
    CHECK_OK(cuMemGetAddressRange(&base, &size, DEVICE_ADDRESS(second + 8)));
    CHECK(base == DEVICE_ADDRESS(second) && size == 1000);

    struct share share = {.size = 1000, .seed = 3};
    struct peer peer = peer_start(NULL);
    keep_everything();
    write_pattern(second, share.size, share.seed);
    CHECK_OK(gpumem_buffer_id(second, &id));
    CHECK_OK(gpumem_ipc_export(second, &share.handle));
    ON_PEER(peer, step_receive, &share);
    CHECK_OK(cudaFreeAsync(second, NULL));
    CHECK_FREED(second, 1000);
    CHECK(block(1000, NULL) == second);
    CHECK_OK(gpumem_buffer_id(second, &next_id));
    CHECK_NE(id, next_id);
    share.status = GPUMEM_ERR_STALE_HANDLE;
    ON_PEER(peer, step_refused, &share);
    CHECK_OK(cudaFree(first));
    CHECK_FREED(first, 1000);
    peer_finish(peer);
}

CASE(a_block_is_kept_only_when_asked_for_again_and_until_idle, .idle_ms = 3000)
{
    use_device(0);
    char *first = use_once(16 * MIB);
    WAIT_UNTIL(!driver_has_mapped(first));
    char *kept = use_once(16 * MIB);
    WAIT_UNTIL(stats().pool_cached_bytes == 16 * MIB);
    CHECK(use_once(16 * MIB) == kept);
    CHECK_EQ(stats().pool_hits, 1);
    WAIT_UNTIL(stats().pool_reserved_bytes == 0);
    WAIT_UNTIL(!driver_has_mapped(kept));
}

CASE_WITH(spare_blocks_obey_the_budget_and_count_as_free, "GPUMEM_CACHE_MAX=40M", .keeps_all = true,
          .exclusive = true)
{
    use_device(0);
    use_once(KIB);
    CHECK_OK(gpumem_trim());
    size_t before = free_device_bytes();
    char *oldest = use_once(16 * MIB);
    use_once(18 * MIB);
    CHECK_EQ(stats().pool_cached_bytes, 34 * MIB);
    CHECK_EQ(free_device_bytes(), before);
    CHECK(driver_has_mapped(oldest));
    use_once(20 * MIB);
    use_once(42 * MIB);
    CHECK_EQ(stats().pool_cached_bytes, 36 * MIB);
    CHECK_OK(gpumem_trim());
    CHECK_EQ(stats().pool_cached_bytes, 0);
}

CASE(growing_requests_do_not_leave_every_size_reserved)
{
    use_device(0);
    keep_everything();
    for (size_t size = 4 * MIB; size <= 100 * MIB; size += 4 * MIB) {
        use_once(size);
        CHECK_LE(stats().pool_reserved_bytes, 2 * size + 32 * MIB);
    }
}

CASE(blocks_that_would_waste_much_are_the_drivers)
{
    use_device(0);
    for (int i = 0; i < 100; i++) {
        block(MIB + 4 * KIB, NULL);
    }
    CHECK_EQ(stats().pool_misses, 32);
}

CASE(the_driver_takes_over_from_much_pending_memory)
{
    struct gate gate;
    size_t total;
    use_device(0);
    CHECK_OK(cudaMemGetInfo(&(size_t){0}, &total));
    cudaStream_t producer = new_stream();
    use_once(KIB);
    gate_close(&gate);
    for (size_t freed = 0; freed < total / 64; freed += 8 * MIB) {
        CHECK_OK(cudaFreeAsync(block(8 * MIB, producer), gate.stream));
    }
    CHECK_LE(stats().pool_reserved_bytes, total / 256 + 8 * MIB);
    gate_open(&gate);
}

static void free_on_own_stream(int unused)
{
    (void)unused;
    use_device(0);
    CHECK_OK(cudaFreeAsync(block(4 * MIB, cudaStreamPerThread), cudaStreamPerThread));
}

CASE(a_block_that_an_ended_thread_freed_returns_beside_endless_work, .idle_ms = 100)
{
    struct gate gate;
    use_device(0);
    use_once(KIB);
    gate_close(&gate);
    run_threads(3, free_on_own_stream);
    WAIT_UNTIL(stats().pool_reserved_bytes + stats().pool_cached_bytes == 0);
    gate_open(&gate);
}

CASE(a_block_with_no_room_for_its_copy_outlives_a_reset, .exclusive = true)
{
    use_device(0);
    char *ptr = block(64 * MIB, NULL);
    write_pattern(ptr, 64 * MIB, 9);
    cuda_alloc(free_device_bytes() - 32 * MIB);
    CHECK_OK(cudaDeviceReset());
    use_device(0);
    CHECK_PATTERN(ptr, 64 * MIB, 9);
    CHECK_OK(cudaFreeAsync(ptr, NULL));
    WAIT_UNTIL(!driver_has_mapped(ptr));
}

static void use_changing_sizes(int index)
{
    uint64_t random = random_start((uint64_t)index);
    use_device(0);
    cudaStream_t stream = new_stream();
    for (int round = 0; round < 100; round++) {
        size_t size = 33 * MIB + random_below(&random, 300 * MIB);
        unsigned char *ptr = (unsigned char *)block(size, stream), last;
        CHECK_OK(cudaMemsetAsync(ptr + size - 1, round, 1, stream));
        CHECK_OK(cudaMemcpyAsync(&last, ptr + size - 1, 1, cudaMemcpyDefault, stream));
        CHECK_OK(cudaFreeAsync(ptr, stream));
        CHECK_OK(cudaStreamSynchronize(stream));
        CHECK_EQ(last, round);
    }
}

CASE(threads_and_resets_meet_blocks_of_changing_sizes, .exclusive = true)
{
    for (int round = 0; round < 3; round++) {
        use_device(0);
        keep_everything();
        run_threads(4, use_changing_sizes);
        CHECK_OK(cudaFreeAsync(block(400 * MIB, NULL), NULL));
        CHECK_OK(cudaDeviceReset());
        CHECK_EQ(stats().pool_reserved_bytes + stats().pool_cached_bytes, 0);
    }
}

CASE(two_sizes_that_take_turns_do_not_replace_each_other)
{
    use_device(0);
    keep_everything();
    for (int i = 0; i < 10; i++) {
        use_once(1000 * MIB);
        use_once(40 * MIB);
    }
    CHECK_EQ(stats().pool_misses, 2);
}

CASE(another_stream_gets_freed_memory_beside_work_that_never_ends)
{
    struct gate gate;
    use_device(0);
    keep_everything();
    cudaStream_t producer = new_stream(), consumer = new_stream();
    use_once(4 * MIB);
    gate_close(&gate);
    for (int i = 0; i < 200; i++) {
        CHECK_OK(cudaFreeAsync(block(4 * MIB, producer), consumer));
        WAIT_UNTIL(cudaStreamQuery(consumer) == cudaSuccess);
    }
    CHECK_LE(stats().pool_reserved_bytes, 40 * MIB);
    gate_open(&gate);
}

CASE(a_plain_free_does_not_hide_the_last_owners_work)
{
    struct gate gate;
    use_device(0);
    cudaStream_t other = new_stream();
    use_once(4 * MIB);
    gate_close(&gate);
    char *busy = block(4 * MIB, gate.stream);
    CHECK_OK(cudaFreeAsync(busy, gate.stream));
    CHECK(block(4 * MIB, gate.stream) == busy);
    CHECK_OK(cudaFree(busy));
    CHECK(block(4 * MIB, other) != busy);
    gate_open(&gate);
}

CASE(a_destroyed_pools_memory_goes_with_no_further_call)
{
    void *ptr;
    cudaMemPool_t pool;
    struct cudaMemPoolProps properties = {.allocType = cudaMemAllocationTypePinned,
                                          .location.type = cudaMemLocationTypeDevice};
    use_device(0);
    CHECK_OK(cudaMemPoolCreate(&pool, &properties));
    CHECK_OK(cudaMallocFromPoolAsync(&ptr, 4 * MIB, pool, NULL));
    CHECK_OK(cudaMemPoolDestroy(pool));
    CHECK_EQ(stats().pool_reserved_bytes, 4 * MIB);
    CHECK_OK(cudaFreeAsync(ptr, NULL));
    WAIT_UNTIL(!driver_has_mapped(ptr));
}

static void churn(int index)
{
    uint64_t random = random_start((uint64_t)index);
    use_device(0);
    cudaStream_t stream = index % 2 ? cudaStreamPerThread : new_stream();
    for (long round = rounds(150, 20000); round > 0; round--) {
        size_t size = 4 + 4 * random_below(&random, round % 8 ? 16 * KIB : 400 * KIB);
        unsigned char *ptr = (unsigned char *)block(size, stream), ends[2];
        CHECK_OK(cudaMemsetAsync(ptr, index, size, stream));
        CHECK_OK(cudaMemcpyAsync(&ends[0], ptr, 1, cudaMemcpyDefault, stream));
        CHECK_OK(cudaMemcpyAsync(&ends[1], ptr + size - 1, 1, cudaMemcpyDefault, stream));
        CHECK_OK(cudaFreeAsync(ptr, stream));
        CHECK_OK(round % 50 ? 0 : gpumem_trim());
        CHECK_OK(cudaStreamSynchronize(stream));
        CHECK(ends[0] == index && ends[1] == index);
    }
}

CASE(threads_share_the_pool)
{
    run_threads(6, churn);
    CHECK_OK(gpumem_trim());
    gpumem_stats_t now = stats();
    CHECK(now.pool_hits > 0 && now.pool_reserved_bytes + now.pool_cached_bytes == 0);
}

CASE(streams_that_have_ended_leave_nothing_behind, .needs = SIMULATOR)
{
    gpumem_sim_counts_t counts;
    use_device(0);
    for (int i = 0; i < 1000; i++) {
        cudaStream_t stream = new_stream();
        CHECK_OK(cudaFreeAsync(block(512, stream), stream));
        CHECK_OK(cudaStreamDestroy(stream));
    }
    CHECK_OK(SIM(counts)(&counts));
    CHECK_LE(counts.events, 100);
    CHECK_LE(stats().pool_reserved_bytes, PAGE);
}

CASE(blocks_can_be_freed_once_the_interception_is_lost, .needs = SIMULATOR)
{
    use_device(0);
    char *first = block(KIB, NULL), *second = block(KIB, NULL), *third = block(KIB, NULL);
    write_pattern(third, KIB, 5);
    CHECK_OK(SIM(displace)("cuMemMap"));
    CHECK(!gpumem_is_intercepting());
    CHECK_LOGGED("warning", "displaced");
    CHECK_OK(cudaFree(first));
    CHECK_OK(cudaFreeAsync(second, NULL));
    CHECK_EQ(cudaFreeAsync(first, NULL), cudaErrorInvalidValue);
    use_once(KIB);
    CHECK_EQ(stats().pool_hits + stats().pool_misses, 3);
    CHECK_PATTERN(third, KIB, 5);
    CHECK_OK(cudaFreeAsync(third, NULL));
    CHECK_OK(cudaStreamSynchronize(NULL));
    WAIT_UNTIL(!driver_has_mapped(third));
}

CASE(a_peers_new_context_reaches_a_block_once_the_interception_is_lost, .needs = SIMULATOR, .devices = 2)
{
    struct cudaMemAccessDesc access = {.location = {.type = cudaMemLocationTypeDevice, .id = 1},
                                       .flags = cudaMemAccessFlagsProtReadWrite};
    cudaMemPool_t pool;
    use_device(0);
    CHECK_OK(cudaDeviceGetDefaultMemPool(&pool, 0));
    CHECK_OK(cudaMemPoolSetAccess(pool, &access, 1));
    char *ptr = block(PAGE, NULL);
    CHECK_OK(SIM(displace)("cuMemMap"));
    CHECK(!gpumem_is_intercepting());
    CHECK_LOGGED("warning", "displaced");
    for (int is_own = 0; is_own < 2; is_own++) {
        is_own ? (void)new_context(1) : use_device(1);
        CUstream stream = new_stream();
        CHECK_OK(SIM(write_later)(stream, (uintptr_t)ptr, KIB, 7, 0));
        CHECK_OK(cuStreamSynchronize(stream));
    }
}

/* The program repeats a call that fails, as it could under stock. */
#define TWICE(call) CHECK((call) == CUDA_SUCCESS || (call) == CUDA_SUCCESS)

static void use_every_path(CUstream stream)
{
    CUdeviceptr small, large;
    TWICE(cuMemAllocAsync(&small, KIB, NULL));
    TWICE(cuMemAllocAsync(&large, 200 * MIB, stream));
    TWICE(cuMemFreeAsync(large, stream));
    TWICE(cuMemAllocAsync(&large, 200 * MIB, NULL));
    TWICE(cuMemFreeAsync(large, NULL));
    TWICE(cuStreamSynchronize(NULL));
    TWICE(cuMemFree(small));
    TWICE(cuCtxSynchronize());
}

CASE(a_failure_of_any_driver_call_leaks_nothing, .needs = SIMULATOR)
{
    gpumem_sim_counts_t counts;
    use_device(0);
    cudaStream_t stream = new_stream();
    for (uint64_t nth = 1, is_reached = true; is_reached; nth++) {
        doing("failing call %lu", nth);
        CHECK_OK(SIM(fail)(NULL, nth, CUDA_ERROR_UNKNOWN));
        use_every_path(stream);
        is_reached = !SIM(fail_pending)();
        CHECK_OK(SIM(fail)(NULL, 0, 0));
        CHECK_OK(gpumem_trim());
        CHECK_OK(SIM(counts)(&counts));
        CHECK_EQ(counts.allocations + stats().pool_live_bytes, 0);
        log_discard();
    }
}
