/* Each shape of the driver's entry points: alone, and under another library's wrapper. */
#include <dlfcn.h>

#include "support.h"

static void use_the_driver(void)
{
    char *ptr = cuda_alloc(KIB);
    CHECK_TYPE(ptr, MPL_GPU_POINTER_DEV, 0);
    CHECK_OK(DRIVER(cuMemFree_v2)(DEVICE_ADDRESS(ptr)));
    CHECK_FREED(ptr, KIB);
    CHECK_UNKNOWN(ptr);
}

/* The peer opens the handle through an entry point that takes a structure by value. */
static void share_with(struct peer peer)
{
    struct share share = share_new(PLAIN, PAGE, 1);
    ON_PEER(peer, step_receive, &share);
    step_free(&share);
    CHECK_FREED(share.ptr, PAGE);
}

static void expect_both_to_see_every_call(void)
{
    struct peer peer = peer_start(NULL);
    record_frees(0);
    use_the_driver();
    share_with(peer);

    /* This free is the first call after the patch, so nothing has judged the new code yet. */
    char *ptr = cuda_alloc(KIB);
    uint64_t frees = SIM(calls)("cuMemFree_v2");
    CHECK_OK(SIM(profiler_attach)());
    CHECK_OK(SIM(wrap)(NULL));
    uint64_t resets = SIM(calls)("cuDevicePrimaryCtxReset_v2");
    CHECK_OK(DRIVER(cuMemFree_v2)(DEVICE_ADDRESS(ptr)));
    CHECK_FREED(ptr, KIB);
    CHECK_EQ(gpumem_is_intercepting(), 1);
    /* The probes went through the wrappers, and no further than gpumem. */
    CHECK_EQ(SIM(calls)("cuMemFree_v2"), frees + 1);
    CHECK_EQ(SIM(calls)("cuDevicePrimaryCtxReset_v2"), resets);

    uint64_t wrapped = SIM(wrapped_calls)();
    use_the_driver();
    CHECK_LE(wrapped + 2, SIM(wrapped_calls)());
    share_with(peer);
    peer_finish(peer);
}

#define ON_SHAPE(name, setting)                                                                \
    TEST(name##_is_intercepted_alone_and_under_a_wrapper, .needs = SIMULATOR,                  \
         .modes = INTERCEPT_ON, .env = {setting})                                              \
    {                                                                                          \
        expect_both_to_see_every_call();                                                       \
    }

ON_SHAPE(shape_a, "GPUMEM_SIM_STUBS=A")
ON_SHAPE(shape_b, "GPUMEM_SIM_STUBS=B")
ON_SHAPE(shape_c, "GPUMEM_SIM_STUBS=C")
ON_SHAPE(driver_535, "GPUMEM_SIM_DRIVER=12020")

TEST(the_block_cache_goes_on_under_a_wrapper, .needs = SIMULATOR, .modes = INTERCEPT_ON,
     .keeps_all = true)
{
    char *block = nccl_alloc(PAGE);
    CHECK_OK(SIM(wrap)(NULL));
    CHECK_OK(ncclMemFree(block));
    CHECK_EQ(stats().cached_blocks, 1);
    CHECK_EQ(gpumem_is_intercepting(), 1);
}

TEST(a_wrapper_that_stops_calling_on_is_noticed_and_named, .needs = SIMULATOR,
     .modes = INTERCEPT_ON)
{
    CHECK_EQ(gpumem_is_intercepting(), 1);
    CHECK_OK(SIM(wrap)("cuMemFree_v2"));
    CHECK_EQ(gpumem_is_intercepting(), 1);
    CHECK_OK(SIM(displace)("cuMemFree_v2"));
    CHECK_EQ(gpumem_is_intercepting(), 0);
    CHECK_LOGGED("warning", "libcuda.so.1 patched \"cuMemFree_v2\"");
}

static void expect_the_cache_to_go_back(const char *entry)
{
    CHECK_OK(ncclMemFree(nccl_alloc(PAGE)));
    CHECK_EQ(stats().cached_blocks, 1);
    WAIT_UNTIL(stats().pending_bytes == 0);
    CHECK_OK(SIM(displace)(entry));
    CHECK_EQ(gpumem_is_intercepting(), 0);
    CHECK_LOGGED("warning", entry);
    WAIT_UNTIL(stats().cached_blocks == 0);
}

TEST(displacement_gives_cached_memory_back, .needs = SIMULATOR, .modes = INTERCEPT_ON,
     .env = {"GPUMEM_CACHE_IDLE=1000s"}, .keeps_all = true)
{
    expect_the_cache_to_go_back("cuMemFree_v2");
}

TEST(a_displaced_access_call_costs_only_the_caches, .needs = SIMULATOR, .modes = INTERCEPT_ON,
     .env = {"GPUMEM_CACHE_IDLE=1000s"}, .keeps_all = true)
{
    expect_the_cache_to_go_back("cuMemSetAccess");
    CHECK_OK(ncclMemFree(nccl_alloc(PAGE)));
    CHECK_EQ(stats().cached_blocks, 0);
    record_frees(0);
    use_the_driver();
}

TEST(probes_that_reach_the_driver_do_no_harm, .needs = SIMULATOR, .modes = INTERCEPT_ON)
{
    CHECK_EQ(gpumem_is_intercepting(), 1);
    char *ptr = cuda_alloc(PAGE);
    write_pattern(ptr, PAGE, 1);
    cudaStream_t stream = new_stream();
    CHECK_OK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    gpumem_sim_counts_t before, after;
    CHECK_OK(SIM(counts)(&before));
    CHECK_OK(SIM(displace)(NULL));
    CHECK_EQ(gpumem_is_intercepting(), 0);
    CHECK_LOGGED("warning", "displaced");
    CHECK_OK(SIM(counts)(&after));
    CHECK_EQ(memcmp(&before, &after, sizeof before), 0);
    cudaGraph_t graph;
    CHECK_OK(cudaStreamEndCapture(stream, &graph));
    CHECK_PATTERN(ptr, PAGE, 1);
}

TEST(an_old_driver_lacks_the_newer_symbols, .needs = SIMULATOR, .modes = INTERCEPT_ON,
     .env = {"GPUMEM_SIM_DRIVER=12040"})
{
    CHECK(dlsym(RTLD_DEFAULT, "cuStreamBeginCaptureToGraph") != NULL);
    CHECK(dlsym(RTLD_DEFAULT, "cuCtxRecordEvent") == NULL);
    CHECK_EQ(gpumem_is_intercepting(), 1);
}
