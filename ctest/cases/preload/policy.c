/* What is kept, for how long, and the settings. */
#include "preload.h"

static size_t held_for(size_t requested)
{
    uint64_t before = stats().malloc_live_bytes;
    char *ptr = cuda_alloc(requested);
    size_t held = stats().malloc_live_bytes - before;
    CHECK_OK(cudaFree(ptr));
    return held;
}

IN_BOTH_WAIT_MODES(a_freed_block_serves_the_next_request_in_its_bin)
{
    char *first = cached_block(2 * MIB + 1);
    CHECK_EQ(stats().malloc_cached_blocks, 1);
    CHECK_EQ(stats().malloc_cached_bytes, 4 * MIB);
    CHECK_UNKNOWN(first);
    CHECK_OK(cudaDeviceSynchronize());
    CHECK(cuda_alloc(MIB) != first);
    CHECK(cuda_alloc(4 * MIB - 10) == first);

    gpumem_stats_t after = stats();
    CHECK_EQ(after.malloc_hits, 1);
    CHECK_EQ(after.malloc_misses, 2);
    CHECK_EQ(after.malloc_live_blocks, 2);
    CHECK_EQ(after.malloc_live_bytes, MIB + 4 * MIB);
    CHECK_EQ(after.malloc_rounding_waste_bytes, 10);
    CHECK_EQ(after.malloc_cached_bytes + after.malloc_pending_bytes, 0);
}

CASE(rounding_is_the_drivers_own_and_a_block_above_the_cap_is_not_kept, .env = {"GPUMEM_CACHE_MAX=1G"})
{
    uint64_t random = random_start(0);
    for (int i = 0; i < 40; i++) {
        size_t requested = MIB + random_below(&random, MIB << i % 8);
        CHECK_EQ(held_for(requested), (requested + PAGE - 1) / PAGE * PAGE);
        CHECK_OK(gpumem_trim());
    }
    CHECK(driver_holds(cached_block(GIB)));
    CHECK(!driver_holds(cached_block(GIB + 1)));
}

CASE(a_warm_pair_waits_once_and_neither_allocates_nor_frees, .needs = SIMULATOR)
{
    cached_block(MIB);
    uint64_t allocations = SIM(calls)("cuMemAlloc_v2") + SIM(calls)("cuMemFree_v2");
    uint64_t waits = SIM(calls)("cuCtxSynchronize") + SIM(calls)("cuCtxSynchronize_v2");
    for (int i = 0; i < 100; i++) {
        cached_block(MIB);
    }
    CHECK_EQ(SIM(calls)("cuMemAlloc_v2") + SIM(calls)("cuMemFree_v2"), allocations);
    CHECK_EQ(SIM(calls)("cuCtxSynchronize") + SIM(calls)("cuCtxSynchronize_v2"), waits + 100);
}

CASE(the_oldest_block_gives_way_to_the_cap, .env = {"CCCL_ALLOC_MAX_CACHED_MB=10"})
{
    char *oldest = cuda_alloc(4 * MIB);
    char *older = cuda_alloc(2 * MIB);
    char *newest = cuda_alloc(6 * MIB);
    CHECK_OK(cudaFree(oldest));
    sleep_ms(30);
    CHECK_OK(cudaFree(older));
    CHECK_OK(cudaFree(newest));
    CHECK_EQ(stats().malloc_cached_bytes, 8 * MIB);
    CHECK(!driver_holds(oldest) && driver_holds(older) && driver_holds(newest));
    CHECK_EQ(held_for(11 * MIB), 0);
    CHECK_EQ(stats().malloc_cached_bytes, 8 * MIB);
}

static void release_when_idle(void *unused)
{
    (void)unused;
    for (int round = 0; round < 2; round++) {
        for (size_t size = KIB; size <= 20 * KIB; size += KIB) {
            cached_block(size);
        }
        char *ptr = cuda_alloc(4 * MIB);
        CHECK_OK(cudaMemsetAsync(ptr, 1, 4 * MIB, new_stream()));
        CHECK_OK(cudaFree(ptr));
        CHECK_LE(4 * MIB, stats().malloc_cached_bytes);
        WAIT_UNTIL(!driver_holds(ptr) && stats().malloc_cached_bytes == 0);
    }
}

CASE(idle_blocks_go_back, .idle_ms = 500)
{
    release_when_idle(NULL);
    IN_NEW_PROCESS(LIST("GPUMEM_MALLOC_WAIT=off"), release_when_idle, &(int){0});
}

CASE(idle_blocks_go_back_while_the_device_is_busy, .idle_ms = 300)
{
    struct gate gate;
    char *ptr = cached_block(4 * MIB);
    gate_close(&gate);
    WAIT_UNTIL(!driver_holds(ptr));
    gate_open(&gate);
}

CASE(each_context_has_its_own_bins)
{
    char *in_primary = cached_block(4 * MIB);
    CUcontext other = new_context(0);
    char *in_other = cached_block(4 * MIB);
    CHECK(in_other != in_primary);
    CHECK(cached_block(4 * MIB) == in_other);
    CHECK_OK(cuCtxDestroy(other));
    CHECK_EQ(stats().malloc_cached_bytes, 0);
    use_device(0);
    write_pattern(cuda_alloc(4 * MIB), 4 * MIB, 1);
}

CASE(each_device_has_its_own_bins_and_cap, .devices = 2, .env = {"GPUMEM_CACHE_MAX=4M"})
{
    use_device(1);
    char *on_second = cuda_alloc(4 * MIB);
    use_device(0);
    CHECK_OK(cudaFree(on_second));
    CHECK_EQ(current_device(), 0);
    CHECK(cached_block(4 * MIB) != on_second);
    CHECK_EQ(stats().malloc_cached_bytes, 8 * MIB);
    use_device(1);
    CHECK(cuda_alloc(4 * MIB) == on_second);
    CHECK_EQ(stats().malloc_hits, 1);
}

struct rounding {
    const char *env[3];
    size_t requested;
    size_t held; /* 0 if it passes through */
};

static void check_rounding(void *state)
{
    const struct rounding *rounding = state;
    CHECK_EQ(held_for(rounding->requested), rounding->held);
    CHECK_EQ(stats().malloc_cached_bytes, rounding->held);
}

CASE(cccl_settings_give_geometric_bins, .needs = SIMULATOR)
{
    struct rounding table[] = {
        {{"CCCL_ALLOC_BIN_GROWTH=8"}, 1, 512},
        {{"CCCL_ALLOC_BIN_GROWTH=8"}, 2 * MIB + 1, 16 * MIB},
        {{"CCCL_ALLOC_BIN_GROWTH=3"}, 1000, 2187},
        {{"CCCL_ALLOC_MIN_BIN=5"}, 1, 32 * KIB},
        {{"CCCL_ALLOC_MAX_BIN=7"}, 2 * MIB, 2 * MIB},
        {{"CCCL_ALLOC_MAX_BIN=7"}, 2 * MIB + 1, 0},
        {{"CCCL_ALLOC_MAX_BIN=13"}, 200 * MIB, GIB},
        {{"CCCL_ALLOC_MAX_BIN=4000000000"}, 5000, 32 * KIB},
        {{"CCCL_ALLOC_MIN_BIN=99", "CCCL_ALLOC_MAX_BIN=99"}, 1, 0},
        {{"CCCL_ALLOC_MAX_CACHED_MB=0"}, 512, 0},
        {{"CCCL_ALLOC_MAX_CACHED_MB=17592186044416"}, MIB, MIB},
    };
    for (size_t i = 0; i < COUNT(table); i++) {
        doing("%s, %zu bytes", table[i].env[0], table[i].requested);
        IN_NEW_PROCESS(table[i].env, check_rounding, &table[i]);
    }
}

CASE(a_bad_setting_is_named_and_ignored, .needs = SIMULATOR, .env = {"CCCL_ALLOC_BIN_GROWTH=1"})
{
    CHECK_EQ(held_for(2 * MIB + 1), 4 * MIB);
    CHECK_LOGGED("warning", "CCCL_ALLOC_BIN_GROWTH");
}

CASE(the_debug_log_has_a_line_for_each_event, .needs = SIMULATOR, .env = {"CCCL_ALLOC_DEBUG=1"})
{
    char *ptr = cuda_alloc(1000);
    CHECK_LOGGED("debug", format_text("miss 1000 of 1024 bytes at %p", (void *)ptr));
    CHECK_OK(cudaFree(ptr));
    CHECK_LOGGED("debug", "keep 1000 of 1024");
    CHECK(cuda_alloc(600) == ptr);
    CHECK_LOGGED("debug", "hit 600 of 1024");
    CHECK_OK(cudaFree(ptr));
    CHECK_LOGGED("debug", "keep 600 of 1024");
    CHECK_OK(gpumem_trim());
    CHECK_LOGGED("debug", "release");
    CHECK_EQ(cudaMalloc((void **)&ptr, 1024 * GIB), cudaErrorMemoryAllocation);
    CHECK_LOGGED("debug", "pass 1099511627776 bytes");
}

IN_BOTH_WAIT_MODES(what_is_reported_free_includes_the_cache_and_can_be_allocated, .exclusive = true)
{
    use_device(0);
    cached_block(MIB);
    CHECK_OK(gpumem_trim());
    size_t before = free_device_bytes();
    cached_block(512 * MIB);
    cached_block(3 * MIB);
    CHECK_EQ(free_device_bytes(), before);
    CHECK_OK(cudaFree(cuda_alloc(before - 64 * MIB)));
    CHECK_EQ(stats().malloc_cached_bytes, 0);

    cached_block(512 * MIB);
    CHECK_OK(ncclMemFree(nccl_alloc(before - 256 * MIB)));
    CHECK_EQ(stats().malloc_cached_bytes, 0);
    CHECK_OK(cudaGetLastError());
}

CASE(blocks_that_share_a_page_with_a_live_one_are_not_reported_free, .exclusive = true)
{
    char *blocks[64];
    for (size_t i = 0; i < COUNT(blocks); i++) {
        blocks[i] = cuda_alloc(256 * KIB);
    }
    for (size_t i = 0; i < COUNT(blocks); i++) {
        if (i % 2 == 0 || i >= 32) {
            CHECK_OK(cudaFree(blocks[i]));
        }
    }
    size_t reported = free_device_bytes();
    CHECK_OK(gpumem_trim());
    CHECK_EQ(reported, free_device_bytes());
}

CASE(a_request_that_needs_the_cached_block_succeeds, .needs = SIMULATOR,
     .env = {"GPUMEM_SIM_MEMORY=70M", "GPUMEM_CACHE_MAX=1G"})
{
    void *ptr;
    cached_block(8 * MIB);
    CHECK_EQ(held_for(65 * MIB), 0);
    CHECK_OK(cudaGetLastError());
    CHECK_EQ(cudaMalloc(&ptr, 71 * MIB), cudaErrorMemoryAllocation);
}
