/* Interception beside a profiler, on an unknown driver, and after another library displaces it. */
#include "support.h"

/* By dlsym, so that gpumem's exported cuMemFree_v2 does not see it. */
static void free_behind_our_back(void *ptr)
{
    CHECK_OK(DRIVER(cuMemFree_v2)(DEVICE_ADDRESS(ptr)));
}

static void expect_frees_to_be_seen(void)
{
    CHECK_EQ(gpumem_is_intercepting(), 1);
    char *ptr = cuda_alloc(KIB);
    CHECK_TYPE(ptr, MPL_GPU_POINTER_DEV, 0);
    free_behind_our_back(ptr);
    CHECK_FREED(ptr, KIB);
    CHECK_UNKNOWN(ptr);
}

TEST(the_setting_decides_and_the_reason_is_given)
{
    CHECK_EQ(gpumem_is_intercepting(), intercept_mode());
    if (intercept_mode()) {
        record_frees(0);
        expect_frees_to_be_seen();
    } else {
        CHECK_CONTAINS(gpumem_last_error(), "GPUMEM_INTERCEPT");
    }
}

TEST(a_profiler_and_gpumem_both_see_every_call, .needs = SIMULATOR, .modes = INTERCEPT_ON)
{
    record_frees(0);
    for (int session = 0; session < 2; session++) {
        expect_frees_to_be_seen();
        CHECK_OK(SIM(profiler_attach)());
        expect_frees_to_be_seen();
        char *ptr = cuda_alloc(KIB);
        uint64_t profiled = SIM(profiler_calls)();
        uint64_t calls = SIM(calls)(NULL);
        free_behind_our_back(ptr);
        CHECK_FREED(ptr, KIB);
        CHECK_EQ(SIM(profiler_calls)() - profiled, SIM(calls)(NULL) - calls);
        CHECK_NE(SIM(calls)(NULL), calls);
        CHECK_OK(SIM(profiler_detach)());
    }
    expect_frees_to_be_seen();
}

/* Replaces a shared buffer unseen. The peer must get the new bytes, and the hook must fire late. */
static void expect_no_old_data(struct peer peer, struct share old)
{
    free_behind_our_back(old.ptr);
    CHECK_EQ(cuda_alloc(PAGE), old.ptr);
    struct share new = old;
    new.seed++;
    write_pattern(new.ptr, PAGE, new.seed);

    CHECK_BOUNDS(new.ptr, new.ptr, PAGE);
    CHECK_FREED(old.ptr, PAGE);
    CHECK_OK(gpumem_ipc_export(new.ptr, &new.handle));
    ON_PEER(peer, step_receive, &new);
    old.status = GPUMEM_ERR_STALE_HANDLE;
    ON_PEER(peer, step_refused, &old);
    CHECK_EQ(gpumem_is_intercepting(), 0);
    peer_finish(peer);
}

TEST(an_unknown_driver_is_reported_and_asked_instead, .needs = SIMULATOR, .modes = INTERCEPT_ON,
     .env = {"GPUMEM_SIM_STUBS=unknown"}, .keeps_all = true)
{
    struct peer peer = peer_start(LIST("GPUMEM_SIM_STUBS"));
    CHECK_EQ(gpumem_is_intercepting(), 0);
    CHECK_CONTAINS(gpumem_last_error(), "not what gpumem knows");
    CHECK_LOGGED("warning", "intercept");
    CHECK_OK(ncclMemFree(nccl_alloc(PAGE)));
    CHECK_EQ(stats().cached_blocks, 0);

    record_frees(0);
    struct share share = share_new(PLAIN, PAGE, 1);
    ON_PEER(peer, step_receive, &share);
    expect_no_old_data(peer, share);
}

static void displace_after_sharing(const char *entry)
{
    struct peer peer = peer_start(NULL);
    record_frees(0);
    struct share share = share_new(PLAIN, PAGE, 1);
    ON_PEER(peer, step_receive, &share);
    CHECK_BOUNDS(share.ptr, share.ptr, PAGE);
    CHECK_OK(SIM(displace)(entry));
    expect_no_old_data(peer, share);
    CHECK_LOGGED("warning", "intercept");
}

TEST(displacing_the_free_never_sends_old_data, .needs = SIMULATOR, .modes = INTERCEPT_ON)
{
    displace_after_sharing("cuMemFree_v2");
}

TEST(displacing_everything_never_sends_old_data, .needs = SIMULATOR, .modes = INTERCEPT_ON)
{
    displace_after_sharing(NULL);
}

TEST(displacing_the_capture_calls_stops_the_cache, .needs = SIMULATOR, .modes = INTERCEPT_ON,
     .keeps_all = true)
{
    cudaGraph_t graph;
    char *block = nccl_alloc(PAGE);
    cudaStream_t stream = new_stream();
    CHECK_OK(SIM(displace)("cuStreamBeginCapture_v2"));
    CHECK_OK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    CHECK_OK(ncclMemFree(block));
    WAIT_UNTIL(stats().cached_blocks == 0);
    CHECK_OK(cudaStreamEndCapture(stream, &graph));
    CHECK_EQ(gpumem_is_intercepting(), 0);
    CHECK_LOGGED("warning", "intercept");
}
