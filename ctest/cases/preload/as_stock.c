/* Calls whose outcome the cache must not change. programs/random.c compares many more with stock. */
#include "preload.h"

#include <sys/wait.h>

enum { SIZE = 3 * MIB };

IN_BOTH_WAIT_MODES(wrong_frees_fail_and_leave_the_cache_sound)
{
    cudaIpcMemHandle_t handle;
    void *nothing = &nothing;
    CHECK_OK(cudaFree(NULL));
    CHECK(has_context(0));
    CHECK_OK(cudaMalloc(&nothing, 0));
    CHECK(nothing == NULL);

    char *ptr = cuda_alloc(SIZE - 1000);
    CHECK_EQ(cudaFree(ptr + 512), cudaErrorInvalidValue);
    CHECK_EQ(cudaFree(ptr + SIZE - 1000), cudaErrorInvalidValue);
    CHECK_OK(cudaFree(ptr));
    CHECK_EQ(cudaGetLastError(), cudaErrorInvalidValue);
    CHECK_UNKNOWN(ptr + SIZE - 1);
    CHECK_EQ(cudaFree(ptr), cudaErrorInvalidValue);
    CHECK_EQ(cuMemFree(DEVICE_ADDRESS(ptr)), CUDA_ERROR_INVALID_VALUE);
    CHECK_EQ(cudaFreeAsync(ptr, NULL), cudaErrorInvalidValue);
    CHECK_EQ(cudaIpcGetMemHandle(&handle, ptr), cudaErrorInvalidValue);

    CHECK_OK(cudaDeviceSynchronize());
    CHECK(cuda_alloc(SIZE) == ptr);
    CHECK(cuda_alloc(SIZE) != ptr);
    write_pattern(ptr, SIZE, 1);
    CHECK_PATTERN(ptr, SIZE, 1);
}

CASE(hooks_and_queries_see_the_size_that_was_asked_for)
{
    const size_t sizes[] = {SIZE - 9000, SIZE - 9000, SIZE, SIZE - 1, SIZE - 20000};
    record_frees(0);
    for (size_t i = 0; i < COUNT(sizes); i++) {
        char *ptr = cuda_alloc(sizes[i]);
        if (sizes[i] < SIZE) {
            CHECK_UNKNOWN(ptr + sizes[i]);
        }
        CHECK_BOUNDS(ptr + sizes[i] - 1, ptr, sizes[i]);
        CHECK_OK(cudaFree(ptr));
        CHECK_FREED(ptr, sizes[i]);
        CHECK_EQ(cudaFree(ptr), cudaErrorInvalidValue);
        CHECK_NOTHING_FREED();
    }
    CHECK_EQ(stats().malloc_hits, COUNT(sizes) - 1);
    CHECK_OK(gpumem_trim());
    CHECK_NOTHING_FREED();
}

struct legacy_share {
    cudaIpcMemHandle_t handle;
    void *opened;
};

static void open_and_check(void *state)
{
    struct legacy_share *share = state;
    CHECK_OK(cudaIpcOpenMemHandle(&share->opened, share->handle, cudaIpcMemLazyEnablePeerAccess));
    CHECK_PATTERN(share->opened, SIZE, 1);
}

static void check_again(void *state)
{
    CHECK_PATTERN(((struct legacy_share *)state)->opened, SIZE, 1);
}

CASE(an_exported_block_is_not_recycled_under_a_peer)
{
    struct peer peer = peer_start(NULL);
    struct legacy_share legacy;
    cached_block(SIZE);
    char *ptr = cuda_alloc(SIZE);
    write_pattern(ptr, SIZE, 1);
    CHECK_OK(cudaIpcGetMemHandle(&legacy.handle, ptr));
    ON_PEER(peer, open_and_check, &legacy);
    CHECK_OK(cudaFree(ptr));
    CHECK_EQ(stats().malloc_cached_blocks, 0);
    write_pattern(cuda_alloc(SIZE), SIZE, 2);
    ON_PEER(peer, check_again, &legacy);

    doing("a mapping of gpumem's that is in use");
    struct share used = share_new(PLAIN, SIZE, 3);
    ON_PEER(peer, step_map, &used);
    step_free(&used);
    CHECK_EQ(stats().malloc_cached_blocks, 0);
    write_pattern(cuda_alloc(SIZE), SIZE, 4);
    ON_PEER(peer, step_check, &used);
    peer_finish(peer);
}

CASE(a_block_whose_mappings_are_idle_is_recycled_under_a_new_handle)
{
    struct peer peer = peer_start(NULL);
    struct share first;
    for (uint32_t seed = 1; seed < 8; seed++) {
        struct share share = share_new(PLAIN, SIZE - KIB * (seed * 3 % 5), seed);
        ON_PEER(peer, step_receive, &share);
        if (seed == 1) {
            first = share;
        }
        CHECK(share.ptr == first.ptr && share.mapped == first.mapped);
        CHECK_EQ(gpumem_ipc_is_current(&first.handle, share.ptr), seed == 1);
        step_free(&share);
        share.status = GPUMEM_ERR_STALE_HANDLE;
        ON_PEER(peer, step_refused, &share);
    }
    peer_finish(peer);
}

IN_BOTH_WAIT_MODES(captures_refuse_or_allow_as_stock)
{
    cudaStream_t stream = new_stream();
    for (int mode = cudaStreamCaptureModeGlobal; mode <= cudaStreamCaptureModeRelaxed; mode++) {
        for (int frees = 0; frees < 2; frees++) {
            doing("mode %d, %s", mode, frees ? "freeing" : "allocating");
            bool allows = mode == cudaStreamCaptureModeRelaxed;
            cudaGraph_t graph;
            void *ptr = cuda_alloc(SIZE);
            cached_block(SIZE);
            CHECK_OK(cudaStreamBeginCapture(stream, mode));
            void *second;
            CHECK_EQ(frees ? cudaFree(ptr) : cudaMalloc(&second, SIZE),
                     allows ? cudaSuccess : cudaErrorStreamCaptureUnsupported);
            CHECK_EQ(cudaStreamEndCapture(stream, &graph),
                     allows ? cudaSuccess : cudaErrorStreamCaptureInvalidated);
            CHECK_EQ(cudaFree(ptr), frees && allows ? cudaErrorInvalidValue : cudaSuccess);
        }
    }
}

CASE(the_idle_timer_leaves_a_capture_valid, .env = {"GPUMEM_CACHE_IDLE=50ms"})
{
    cudaStream_t stream = new_stream();
    cudaGraph_t graph;
    char *ptr = cached_block(SIZE);
    CHECK_OK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    sleep_ms(200);
    CHECK_OK(cudaStreamEndCapture(stream, &graph));
    WAIT_UNTIL(!driver_holds(ptr));
}

IN_BOTH_WAIT_MODES(nothing_outlives_a_reset)
{
    char *live = cuda_alloc(SIZE - 1);
    cached_block(SIZE - 1);
    record_frees(0);
    CHECK_OK(cudaDeviceReset());
    CHECK_FREED(live, SIZE - 1);
    CHECK_EQ(stats().malloc_cached_blocks + stats().malloc_live_blocks, 0);
    CHECK_EQ(cudaFree(live), cudaErrorInvalidValue);
    char *ptr = cuda_alloc(SIZE);
    CHECK_EQ(stats().malloc_hits, 0);
    write_pattern(ptr, SIZE, 1);
    CHECK_OK(cudaFree(ptr));
    CHECK_OK(cudaDeviceSynchronize());
    CHECK(cuda_alloc(SIZE) == ptr);
}

CASE(a_thread_without_a_context_can_free_but_not_allocate)
{
    CUdeviceptr refused;
    char *ptr = cuda_alloc(SIZE);
    cached_block(SIZE);
    CHECK_OK(cuCtxSetCurrent(NULL));
    CHECK_EQ(cuMemAlloc(&refused, SIZE), CUDA_ERROR_INVALID_CONTEXT);
    CHECK_OK(cuMemFree(DEVICE_ADDRESS(ptr)));
    CUcontext current;
    CHECK_OK(cuCtxGetCurrent(&current));
    CHECK(current == NULL);
    CHECK_EQ(stats().malloc_cached_blocks, 2);
}

CASE(a_child_forked_after_first_use_gets_no_cached_block)
{
    char *live = cuda_alloc(SIZE);
    char *cached = cached_block(SIZE);
    pid_t child = fork();
    if (child == 0) {
        CUdeviceptr ptr;
        _exit(cuMemAlloc(&ptr, SIZE) != CUDA_ERROR_NOT_INITIALIZED ||
              cuMemFree(DEVICE_ADDRESS(live)) != CUDA_ERROR_NOT_INITIALIZED);
    }
    CHECK_OK(wait_for_exit(child));
    CHECK(cuda_alloc(SIZE) == cached);
    write_pattern(live, SIZE, 1);
}
