/* The driver fails, or is taken from gpumem, with blocks in the cache. */
#include "preload.h"

enum { SIZE = 4 * MIB };

/* One try may meet the fault and must say so; the next one works. */
#define TWICE_AT_MOST(call, fault)   \
    do {                             \
        int code_ = (call);          \
        if (code_ != 0) {            \
            CHECK_EQ(code_, fault);  \
            CHECK_OK(call);          \
        }                            \
    } while (0)

/* A miss, a free that is kept, a hit, and a free that displaces another block. */
static void run_through_the_cache(int fault)
{
    CUdeviceptr first;
    CUdeviceptr second;
    TWICE_AT_MOST(cuMemAlloc(&first, SIZE - 1), fault);
    TWICE_AT_MOST(cuMemFree(first), fault);
    TWICE_AT_MOST(cuMemAlloc(&first, SIZE), fault);
    TWICE_AT_MOST(cuMemAlloc(&second, SIZE), fault);
    CHECK_NE(first, second);
    TWICE_AT_MOST(cuMemFree(first), fault);
    TWICE_AT_MOST(cuMemFree(second), fault);
    CHECK_OK(gpumem_trim());
}

static void ignore_free(void *base, size_t size, void *user)
{
    (void)base;
    (void)size;
    (void)user;
}

static void fail_each_call(void *state)
{
    int fault = *(int *)state;
    use_device(0);
    if (getenv("WITH_HOOK") != NULL) {
        uint64_t id;
        CHECK_OK(gpumem_free_hook_add(ignore_free, NULL, 0, &id));
    }
    run_through_the_cache(0);
    struct usage before = usage_now();
    uint64_t nth = 1;
    for (bool was_reached = true; was_reached; nth++) {
        doing("call %lu fails with %d", nth, fault);
        CHECK_OK(SIM(fail)(NULL, nth, fault));
        run_through_the_cache(fault);
        was_reached = !SIM(fail_pending)();
        CHECK_OK(SIM(fail)(NULL, 0, 0));
        log_discard();
        CHECK_EQ(stats().malloc_live_blocks, 0);
        CHECK_NO_LEAKS(before);
    }
    CHECK_LE(15, nth);

    uint64_t hits = stats().malloc_hits;
    run_through_the_cache(0);
    CHECK_LE(hits + 1, stats().malloc_hits);
}

CASE(the_nth_driver_call_fails, .needs = SIMULATOR, .env = {"GPUMEM_CACHE_MAX=6M"})
{
    int faults[] = {CUDA_ERROR_UNKNOWN, CUDA_ERROR_OUT_OF_MEMORY};
    for (size_t i = 0; i < COUNT(faults); i++) {
        IN_NEW_PROCESS(NULL, fail_each_call, &faults[i]);
        IN_NEW_PROCESS(LIST("WITH_HOOK=1"), fail_each_call, &faults[i]);
        IN_NEW_PROCESS(LIST("GPUMEM_MALLOC_WAIT=off"), fail_each_call, &faults[i]);
    }
}

IN_BOTH_WAIT_MODES(after_a_kernels_fault_no_allocation_succeeds, .needs = GPU, .exclusive = true)
{
    static const char code[] = ".version 7.0\n.target sm_70\n.address_size 64\n"
                               ".visible .entry fault() { trap; }\n";
    CUmodule module;
    CUfunction fault;
    void *refused;
    char *live = cuda_alloc(SIZE);
    cached_block(SIZE);
    CHECK_OK(cuModuleLoadData(&module, code));
    CHECK_OK(cuModuleGetFunction(&fault, module, "fault"));
    CHECK_OK(cuLaunchKernel(fault, 1, 1, 1, 1, 1, 1, 0, NULL, NULL, NULL));
    cudaError_t error = cudaDeviceSynchronize();
    CHECK_NE(error, cudaSuccess);
    CHECK_EQ(cudaMalloc(&refused, SIZE), error);
    if (getenv("GPUMEM_MALLOC_WAIT") == NULL) {
        CHECK_EQ(cudaFree(live), error);
    }
}

CASE(a_failed_context_is_left_to_the_driver, .needs = SIMULATOR)
{
    char *cached = cached_block(SIZE);
    CHECK_OK(SIM(fail)("cuStreamIsCapturing", 1, CUDA_ERROR_LAUNCH_FAILED));
    CHECK(cuda_alloc(SIZE) != cached);
}

CASE(a_displaced_interception_ends_the_cache, .needs = SIMULATOR,
     .env = {"GPUMEM_CACHE_IDLE=1000s"})
{
    char *live = cuda_alloc(SIZE);
    char *cached = cached_block(SIZE);
    CHECK_OK(SIM(displace)("cuMemFree_v2"));
    uint64_t hits = stats().malloc_hits;
    CHECK_OK(cudaFree(cuda_alloc(SIZE)));
    CHECK_EQ(stats().malloc_hits, hits);
    CHECK_OK(cudaFree(live));
    CHECK_LOGGED("warning", "displaced");
    CHECK(!driver_holds(live));
    WAIT_UNTIL(!driver_holds(cached));
}

CASE(an_export_that_went_unseen_is_not_recycled, .needs = SIMULATOR)
{
    cudaIpcMemHandle_t handle;
    char *ptr = cuda_alloc(SIZE);
    CHECK_OK(SIM(displace)("cuIpcGetMemHandle"));
    CHECK_OK(cudaIpcGetMemHandle(&handle, ptr));
    CHECK_OK(cudaFree(ptr));
    CHECK_LOGGED("warning", "displaced");
    CHECK(!driver_holds(ptr));
}

CASE(a_reset_that_went_unseen_leaves_no_block_to_reuse, .needs = SIMULATOR)
{
    cached_block(SIZE);
    CHECK_OK(SIM(displace)("cuDevicePrimaryCtxReset"));
    CHECK_OK(cudaDeviceReset());
    char *ptr = cuda_alloc(SIZE);
    CHECK_LOGGED("warning", "displaced");
    CHECK_OK(gpumem_trim());
    write_pattern(ptr, SIZE, 1);
}

CASE(a_profiler_does_not_disturb_the_cache, .needs = SIMULATOR)
{
    char *ptr = cached_block(SIZE);
    CHECK_OK(SIM(profiler_attach)());
    CHECK(cached_block(SIZE) == ptr);
    CHECK_OK(SIM(profiler_detach)());
    CHECK(cached_block(SIZE) == ptr);
    CHECK_EQ(stats().malloc_hits, 2);
}
