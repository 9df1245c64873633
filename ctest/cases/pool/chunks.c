/* What the pool does that the driver's does not: sharing, caching, and living with faults. */
#include "support.h"

#include <dlfcn.h>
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

CASE(hooks_see_blocks_and_handles_name_the_chunk)
{
    use_device(0);
    record_frees(0);
    char *first = block(1000, NULL), *second = block(1000, NULL);
    CHECK_BOUNDS(second, first, PAGE);
    CUdeviceptr base;
    size_t size;
    CHECK_OK(cuMemGetAddressRange(&base, &size, DEVICE_ADDRESS(second)));
    CHECK(base == DEVICE_ADDRESS(first) && size == PAGE);

    struct share share = {.size = 1000, .seed = 3};
    struct peer peer = peer_start(NULL);
    write_pattern(first, share.size, share.seed);
    CHECK_OK(gpumem_ipc_export(second, &share.handle));
    CHECK_OK(cudaFreeAsync(second, NULL));
    CHECK_FREED(second, 1000);
    ON_PEER(peer, step_receive, &share);
    CHECK_OK(cudaFree(first));
    CHECK_FREED(first, 1000);
    CHECK_OK(cudaDeviceSynchronize());
    CHECK_NOTHING_FREED();
    share.status = GPUMEM_ERR_STALE_HANDLE;
    ON_PEER(peer, step_refused, &share);
    peer_finish(peer);
}

CASE(a_hook_for_exports_hears_of_the_chunk_with_its_last_block)
{
    gpumem_ipc_handle_t handle;
    use_device(0);
    record_frees(GPUMEM_HOOK_EXPORTED_ONLY);
    char *first = block(KIB, NULL), *second = block(KIB, NULL);
    CHECK_OK(gpumem_ipc_export(first, &handle));
    CHECK_OK(cudaFreeAsync(first, NULL));
    CHECK_NOTHING_FREED();
    CHECK_OK(cudaFreeAsync(second, NULL));
    CHECK_FREED(first, PAGE);
}

CASE(ucxs_free_hook_alone_is_told_the_blocks_range)
{
    void *hooks = dlopen(fixture("libucm-mock.so"), RTLD_NOW);
    size_t (*size_at_free)(CUdeviceptr) = dlsym(hooks, "size_at_free");
    use_device(0);
    char *first = block(1000, NULL), *second = block(3000, NULL);
    CHECK_EQ(size_at_free(DEVICE_ADDRESS(first)), 1000);
    CHECK_EQ(size_at_free(DEVICE_ADDRESS(second)), 3000);
    CHECK_EQ(size_at_free(DEVICE_ADDRESS(cuda_alloc(5000))), 5000);
    size_t size;
    CHECK_OK(cuMemGetAddressRange(NULL, &size, DEVICE_ADDRESS(first)));
    CHECK_EQ(size, PAGE);
}

CASE(a_chunk_is_kept_only_when_asked_for_again_and_until_idle, .idle_ms = 1000)
{
    use_device(0);
    CHECK(!driver_has_mapped(use_once(16 * MIB)));
    char *kept = use_once(16 * MIB);
    CHECK_EQ(stats().pool_cached_bytes, 16 * MIB);
    CHECK(use_once(16 * MIB) == kept);
    CHECK(stats().pool_hits == 1 && stats().pool_reserved_bytes == 0);
    WAIT_UNTIL(!driver_has_mapped(kept));
}

CASE_WITH(spare_chunks_obey_the_budget_and_count_as_free, "GPUMEM_CACHE_MAX=40M", .keeps_all = true,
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
    CHECK_EQ(stats().pool_cached_bytes, 38 * MIB);
    CHECK_OK(gpumem_trim());
    CHECK_EQ(stats().pool_cached_bytes, 0);
}

CASE(growing_requests_do_not_leave_every_size_reserved)
{
    use_device(0);
    keep_everything();
    for (size_t size = 4 * MIB; size <= 100 * MIB; size += 4 * MIB) {
        use_once(size);
        CHECK_LE(stats().pool_reserved_bytes, 2 * size);
    }
}

CASE_WITH(sizes_that_keep_changing_share_chunks_as_far_as_slack_is_allowed, "GPUMEM_POOL_SLACK=1G",
          .exclusive = true)
{
    uint64_t random = random_start(0), misses_at_half = 0;
    use_device(0);
    keep_everything();
    for (int i = 0; i < 1000; i++) {
        misses_at_half = i == 500 ? stats().pool_misses : misses_at_half;
        use_once(2 * MIB + random_below(&random, 1000 * MIB));
    }
    CHECK_LE(stats().pool_misses - misses_at_half, 20);
}

CASE_WITH(a_spare_chunk_serves_a_smaller_request, "GPUMEM_POOL_SLACK=20M", .keeps_all = true)
{
    use_device(0);
    char *spare = use_once(100 * MIB);
    CHECK(use_once(80 * MIB) == spare);
    CHECK(use_once(78 * MIB) != spare);
}

/* Each request replaces the chunk of the one before. */
static void keep_changing_sizes(void)
{
    for (size_t i = 0; i < 20; i++) {
        use_once(40 * MIB + i * PAGE);
    }
}

CASE(with_changing_sizes_a_chunk_goes_by_itself_until_its_size_comes_back)
{
    use_device(0);
    keep_everything();
    keep_changing_sizes();
    char *ptr = use_once(200 * MIB);
    WAIT_UNTIL(!driver_has_mapped(ptr));
    CHECK_EQ(stats().pool_reserved_bytes, 0);

    /* A request that the old chunk would have served gets one like it. */
    use_once(196 * MIB);
    ptr = use_once(2 * KIB);
    WAIT_UNTIL(!driver_has_mapped(ptr));
    CHECK_EQ(stats().pool_reserved_bytes, 200 * MIB);
}

CASE(a_chunk_that_goes_by_itself_waits_for_its_work)
{
    struct gate gate;
    use_device(0);
    keep_everything();
    cudaStream_t other = new_stream();
    keep_changing_sizes();
    gate_close(&gate);
    char *busy = block(200 * MIB, gate.stream), *idle = block(300 * MIB, other);
    CHECK_OK(cudaMemsetAsync(busy, 1, 200 * MIB, gate.stream));
    CHECK_OK(cudaFreeAsync(busy, gate.stream));
    CHECK_OK(cudaFreeAsync(idle, other));
    WAIT_UNTIL(!driver_has_mapped(idle));
    CHECK(driver_has_mapped(busy));
    gate_open(&gate);
    WAIT_UNTIL(!driver_has_mapped(busy));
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

CASE_WITH(threads_and_resets_meet_chunks_that_go_by_themselves, "GPUMEM_POOL_SLACK=0", .exclusive = true)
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

CASE(a_trim_forgets_that_sizes_have_changed)
{
    cudaMemPool_t pool;
    use_device(0);
    keep_everything();
    keep_changing_sizes();
    CHECK_OK(cudaDeviceGetDefaultMemPool(&pool, 0));
    CHECK_OK(cudaMemPoolTrimTo(pool, 0));
    use_once(200 * MIB);
    sleep_ms(200);
    CHECK_EQ(stats().pool_reserved_bytes, 200 * MIB);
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

CASE_WITH(a_setting_allows_more_slack, "GPUMEM_POOL_SLACK=1G")
{
    use_device(0);
    keep_everything();
    char *large = use_once(1000 * MIB);
    CHECK(block(40 * MIB, NULL) == large);
}

CASE_WITH(a_setting_forbids_slack_however_the_sizes_change, "GPUMEM_POOL_SLACK=0")
{
    uint64_t random = random_start(0);
    use_device(0);
    keep_everything();
    for (int i = 0; i < 200; i++) {
        size_t size = 33 * MIB + random_below(&random, 200 * MIB), chunk_size;
        char *ptr = block(size, NULL);
        CHECK_OK(cuMemGetAddressRange(NULL, &chunk_size, DEVICE_ADDRESS(ptr)));
        CHECK_LE(chunk_size, size + PAGE + 512);
        CHECK_OK(cudaFree(ptr));
    }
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
        sleep_ms(on_simulator() ? 0 : 1);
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
    CHECK_EQ(stats().pool_reserved_bytes, PAGE);
}

/* The real driver may crash on such a handle. */
CASE(a_destroyed_stream_is_never_asked_about, .needs = SIMULATOR)
{
    uint64_t held;
    use_device(0);
    for (int id_fails = 0; id_fails < 2; id_fails++) {
        cudaStream_t stream = new_stream();
        CHECK_OK(SIM(hold)(stream, &held));
        CHECK_OK(cudaFreeAsync(block(4 * MIB, stream), stream));
        CHECK_OK(SIM(fail)("cuStreamGetId", (uint64_t)id_fails, CUDA_ERROR_UNKNOWN));
        CHECK_OK(cudaStreamDestroy(stream));
        uint64_t before = SIM(calls)("cuStreamQuery");
        CHECK_OK(gpumem_trim());
        CHECK_EQ(SIM(calls)("cuStreamQuery"), before);
        CHECK_OK(SIM(release)(held));
    }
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
    CHECK_EQ(stats().pool_hits, 2);
    CHECK_PATTERN(third, KIB, 5);
    CHECK_OK(cudaFreeAsync(third, NULL));
    CHECK_OK(cudaStreamSynchronize(NULL));
    CHECK(!driver_has_mapped(third));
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
