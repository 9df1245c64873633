/* A block has no new owner until the work before its free has ended. */
#include "preload.h"

#include <stdatomic.h>

enum { SIZE = 4 * MIB };

static atomic_bool has_finished;

static void finish_slowly(void *unused)
{
    (void)unused;
    sleep_ms(150);
    has_finished = true;
}

static void check_free_waits_for(cudaStream_t stream, void *ptr)
{
    has_finished = false;
    CHECK_OK(cudaLaunchHostFunc(stream, finish_slowly, NULL));
    CHECK_OK(cudaFree(ptr));
    CHECK(has_finished);
    CHECK_EQ(stats().malloc_cached_bytes, SIZE);
    CHECK_EQ(stats().malloc_pending_bytes, 0);
}

CASE(a_free_waits_for_non_blocking_streams)
{
    cudaStream_t stream = new_stream();
    for (int round = 0; round < 3; round++) {
        check_free_waits_for(stream, cuda_alloc(SIZE));
        /* However long the device has been idle. */
        for (int i = 0; i < 100; i++) {
            cached_block(SIZE);
        }
    }
    record_frees(0);
    check_free_waits_for(stream, cuda_alloc(SIZE));
}

CASE(a_free_waits_for_the_primary_context_and_all_green_ones)
{
    use_device(0);
    CUgreenCtx green;
    CUcontext contexts[] = {NULL, new_green_context(&green), new_green_context(&green)};
    CHECK_OK(cuCtxGetCurrent(&contexts[0]));
    for (size_t working = 0; working < COUNT(contexts); working++) {
        CHECK_OK(cuCtxSetCurrent(contexts[working]));
        cudaStream_t stream = new_stream();
        for (size_t freeing = 0; freeing < COUNT(contexts); freeing++) {
            doing("work in context %zu, a free in context %zu", working, freeing);
            CHECK_OK(cuCtxSetCurrent(contexts[freeing]));
            check_free_waits_for(stream, cuda_alloc(SIZE));
        }
    }
}

CASE(a_free_waits_for_peers_with_access, .devices = 2)
{
    char *ptr = cuda_alloc(SIZE);
    use_device(1);
    if (cudaDeviceEnablePeerAccess(0, 0) != cudaSuccess) {
        skip("needs peer access");
    }
    cudaStream_t stream = new_stream();
    check_free_waits_for(stream, ptr);
}

CASE(on_an_old_driver_a_free_waits_in_either_mode_and_releases_idle_blocks, .needs = SIMULATOR,
     .env = {"GPUMEM_MALLOC_WAIT=off", "GPUMEM_SIM_DRIVER=12000", "GPUMEM_CACHE_IDLE=50ms"})
{
    CUcontext context;
    CUstream stream;
    CUdeviceptr ptr;
    CHECK_OK(cuInit(0));
    CHECK_OK(cuDevicePrimaryCtxRetain(&context, 0));
    CHECK_OK(cuCtxSetCurrent(context));
    CHECK_OK(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
    CHECK_OK(cuMemAlloc(&ptr, SIZE));
    CHECK_OK(cuLaunchHostFunc(stream, finish_slowly, NULL));
    CHECK_OK(cuMemFree(ptr));
    CHECK(has_finished);
    WAIT_UNTIL(!driver_holds((void *)ptr));
}

static void check_not_reused_before(struct gate *gate, char *freed)
{
    use_device(0);
    CHECK_OK(cudaFree(freed));
    sleep_ms(50);
    char *next = cuda_alloc(SIZE);
    CHECK(next != freed);
    CHECK_EQ(stats().malloc_pending_bytes, SIZE);
    write_pattern(next, SIZE, 7);
    gate_open(gate);
    CHECK_PATTERN(next, SIZE, 7);
    CHECK_OK(cudaDeviceSynchronize());
    CHECK(cuda_alloc(SIZE) == freed);
}

CASE(without_waiting_a_block_that_is_still_written_is_not_reused, .env = {"GPUMEM_MALLOC_WAIT=off"})
{
    struct gate gate;
    char *freed = cuda_alloc(SIZE);
    /* The first memset loads a module, which would wait for the gate. */
    CHECK_OK(cudaMemset(freed, 1, SIZE));
    gate_close(&gate);
    CHECK_OK(cudaMemsetAsync(freed, 0x55, SIZE, gate.stream));
    check_not_reused_before(&gate, freed);
}

CASE(without_waiting_a_peers_work_counts_too, .devices = 2, .env = {"GPUMEM_MALLOC_WAIT=off"})
{
    struct gate gate;
    char *freed = cuda_alloc(SIZE);
    use_device(1);
    if (cudaDeviceEnablePeerAccess(0, 0) != cudaSuccess) {
        skip("needs peer access");
    }
    gate_close(&gate);
    check_not_reused_before(&gate, freed);
}

/* Frees a large block under a write that has yet to run, and gives it to its next owner. */
static char *recycle_under_a_write(struct gate *gate)
{
    char *freed = cuda_alloc(8 * SIZE);
    CHECK_OK(cudaMemset(freed, 1, SIZE));
    gate_close(gate);
    CHECK_OK(cudaMemsetAsync(freed, 0x55, SIZE, gate->stream));
    CHECK_OK(cudaFree(freed));
    CHECK_EQ(cuda_alloc(8 * SIZE), freed);
    return freed;
}

CASE(without_waiting_the_gpu_waits_once_much_is_freed, .env = {"GPUMEM_MALLOC_WAIT=off"})
{
    struct gate gate;
    unsigned char last;
    cudaStream_t other = new_stream();
    char *block = recycle_under_a_write(&gate);
    CHECK_OK(cudaMemsetAsync(block, 7, SIZE, other));
    sleep_ms(30);
    CHECK_EQ(cudaStreamQuery(other), cudaErrorNotReady);
    gate_open(&gate);
    CHECK_OK(cudaDeviceSynchronize());
    CHECK_OK(cudaMemcpy(&last, block + SIZE - 1, 1, cudaMemcpyDeviceToHost));
    CHECK_EQ(last, 7);
}

CASE(without_waiting_a_recycled_block_is_shared_or_released_after_the_work,
     .env = {"GPUMEM_MALLOC_WAIT=off"})
{
    cudaStream_t stream = new_stream();
    for (int way = 0; way < 4; way++) {
        doing("way %d", way);
        cudaIpcMemHandle_t drivers;
        gpumem_ipc_handle_t own;
        char *block = cuda_alloc(8 * SIZE);
        has_finished = false;
        CHECK_OK(cudaLaunchHostFunc(stream, finish_slowly, NULL));
        CHECK_OK(cudaFree(block));
        CHECK_EQ(cuda_alloc(8 * SIZE), block);
        if (way == 0) {
            CHECK_OK(cudaIpcGetMemHandle(&drivers, block));
        } else if (way == 1) {
            CHECK_OK(gpumem_ipc_export(block, &own));
        } else if (way == 2) {
            CHECK_OK(cuPointerSetAttribute(&(int){1}, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS,
                                           DEVICE_ADDRESS(block)));
        } else {
            CHECK_OK(cudaFree(block));
            CHECK_OK(gpumem_trim());
        }
        CHECK(has_finished);
    }
}

CASE(without_waiting_a_second_context_leaves_it_to_the_fence, .env = {"GPUMEM_MALLOC_WAIT=off"},
     .devices = 2)
{
    struct gate gate;
    use_device(1);
    use_device(0);
    char *freed = cuda_alloc(8 * SIZE);
    gate_close(&gate);
    CHECK_OK(cudaFree(freed));
    CHECK_NE(cuda_alloc(8 * SIZE), freed);
    gate_open(&gate);
}

CASE(without_waiting_a_loop_needs_few_blocks, .env = {"GPUMEM_MALLOC_WAIT=off"})
{
    for (int i = 0; i < 3000; i++) {
        cached_block(SIZE);
    }
    CHECK_LE(stats().malloc_misses, 20);
}

CASE(without_waiting_a_block_is_found_behind_many_others, .env = {"GPUMEM_MALLOC_WAIT=off"})
{
    char *others[200];
    for (size_t i = 0; i < COUNT(others); i++) {
        others[i] = cuda_alloc(KIB);
    }
    char *first = cached_block(SIZE);
    for (size_t i = 0; i < COUNT(others); i++) {
        CHECK_OK(cudaFree(others[i]));
    }
    CHECK_OK(cudaDeviceSynchronize());
    CHECK(cuda_alloc(SIZE) == first);
}

static void churn(int thread)
{
    uint64_t random = random_start((uint64_t)thread);
    cudaStream_t stream = new_stream();
    for (long round = rounds(200, 20000); round > 0; round--) {
        size_t size = 8 * KIB << random_below(&random, 3);
        uint32_t seed = 1 + (uint32_t)random_below(&random, 1000000);
        char *ptr = cuda_alloc(size);
        write_pattern(ptr, size, seed);
        CHECK_BOUNDS(ptr, ptr, size);
        CHECK_PATTERN(ptr, size, seed);
        CHECK_OK(cudaMemsetAsync(ptr, 0xee, size, stream));
        CHECK_OK(cudaFree(ptr));
        if (random_below(&random, 100) == 0) {
            CHECK_OK(gpumem_trim());
        }
    }
}

IN_BOTH_WAIT_MODES(threads_never_share_a_block)
{
    cached_block(SIZE);
    struct usage before = usage_now();
    run_threads(8, churn);
    CHECK_LE(100, stats().malloc_hits);
    CHECK_EQ(stats().malloc_live_blocks, 0);
    CHECK_NO_LEAKS(before);
}
