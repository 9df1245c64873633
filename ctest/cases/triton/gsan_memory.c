/* Where GSan's memory lies, what it holds, and when it goes. */
#include "triton.h"

#include <dlfcn.h>
#include <pthread.h>

#define REAL_OFFSET (TIB / 2)

TEST(memory_lies_where_triton_3_8_looks, .modes = INTERCEPT_ON)
{
    use_device(0);
    gpumem_gsan_layout_t layout;
    CHECK_OK(gpumem_gsan_get_layout(&layout));
    CHECK_EQ(layout.reserve_size, TIB);
    CHECK_EQ(layout.shadow_cell_size, 24);
    CHECK_EQ(layout.state_stride, GIB);
    char *reserve = reserve_base();
    CHECK_EQ((uintptr_t)reserve % TIB, 0);
    CHECK_EQ((uintptr_t)globals_base() % (32 * GIB), 0);

    char *first = gsan_alloc(1, 0);
    char *odd = gsan_alloc(2 * PAGE + 1, 0);
    CHECK_EQ(first, reserve + REAL_OFFSET);
    CHECK_EQ(odd, first + 4 * PAGE);
    gpumem_gsan_regions_t regions = regions_of(odd + 3 * PAGE - 1);
    CHECK_EQ(regions.real, odd);
    CHECK_EQ(regions.real_size, 3 * PAGE);
    CHECK_EQ(regions.shadow, reserve + 24 * (4 * PAGE / 4));
    CHECK_EQ(regions.shadow_size, 18 * PAGE);
    CHECK_REFUSED(gpumem_gsan_get_regions(odd + 3 * PAGE, &regions), INVALID, "not in a live");
    CHECK_REFUSED(gsanMallocWriteOnce(1, 0, NULL), NULL, "Triton 3.8 has no write-once pool");
    CHECK_REFUSED(gpumem_gsan_select_triton("3.9.0"), GPUMEM_ERR_UNSUPPORTED, "already reserved");
    CHECK_OK(gpumem_gsan_select_triton("3.8.1"));

    write_pattern(odd, regions.real_size, 1);
    CHECK_ZERO(regions.shadow, regions.shadow_size);
    write_pattern(regions.shadow, regions.shadow_size, 2);
    CHECK_PATTERN(odd, regions.real_size, 1);
    gsan_free(odd);
    CHECK_EQ(gsan_alloc(3 * PAGE, 0), odd);
    CHECK_ZERO(regions.shadow, regions.shadow_size);
}

static gpumem_gsan_regions_t allocate_and_free(size_t size)
{
    gpumem_gsan_regions_t regions = regions_of(gsan_alloc(size, 0));
    CHECK_ZERO(regions.shadow, regions.shadow_size);
    write_pattern(regions.shadow, regions.shadow_size, 1);
    gsan_free(regions.real);
    CHECK(!driver_has_mapped(regions.real));
    CHECK_UNKNOWN(regions.shadow);
    return regions;
}

TEST(one_small_shadow_stays_mapped_until_it_is_idle_or_in_the_way,
     .env = {SMALL_STATE}, .idle_ms = 2000)
{
    use_device(0);
    CHECK(!driver_has_mapped(allocate_and_free(PAGE).shadow));
    for (int round = 0; round < 2; round++) {
        CHECK_EQ(driver_has_mapped(allocate_and_free(PAGE).shadow), gpumem_is_intercepting());
    }
    char *shadow = allocate_and_free(2 * PAGE).shadow;
    CHECK_OK(gpumem_trim());
    CHECK(!driver_has_mapped(shadow));
    CHECK(!driver_has_mapped(allocate_and_free(9 * PAGE).shadow));
    allocate_and_free(PAGE);
    WAIT_UNTIL(!driver_has_mapped(shadow));
}

TEST(a_shadow_that_others_can_reach_is_never_kept, .modes = INTERCEPT_ON, .env = {SMALL_STATE})
{
    use_device(0);
    gpumem_gsan_regions_t regions = regions_of(gsan_alloc(PAGE, 0));
    gpumem_ipc_handle_t ticket;
    CHECK_OK(gpumem_ipc_export(regions.shadow, &ticket));
    gsan_free(regions.real);
    CHECK(!driver_has_mapped(regions.shadow));

    gpumem_gsan_shared_t exported;
    CHECK_OK(gpumem_gsan_export(gsan_alloc(PAGE, 0), GPUMEM_GSAN_HANDLE_FD, &exported));
    gsan_free(regions.real);
    CHECK(!driver_has_mapped(regions.shadow));

    CUmemGenericAllocationHandle handle;
    CHECK_EQ(gsan_alloc(PAGE, 0), regions.real);
    CHECK_OK(cuMemRetainAllocationHandle(&handle, regions.shadow));
    gsan_free(regions.real);
    CHECK(!driver_has_mapped(regions.shadow));
}

TEST(triton_3_9_adds_a_write_once_pool, .modes = INTERCEPT_ON)
{
    use_device(0);
    CHECK_REFUSED(gpumem_gsan_select_triton("3.10.0"), GPUMEM_ERR_UNSUPPORTED, "Triton 3.10.0");
    CHECK_OK(gpumem_gsan_select_triton("3.9.0"));
    char *reserve = reserve_base();
    CHECK_EQ((uintptr_t)reserve % (2 * TIB), 0);
    CHECK_EQ(gsan_alloc(1, 0), reserve + REAL_OFFSET);
    CHECK_EQ(gsanMallocWriteOnce(1, 0, NULL), reserve + TIB + REAL_OFFSET);

    gpumem_gsan_regions_t regions = regions_of(gsanMallocWriteOnce(1, 0, NULL));
    CHECK_EQ(regions.pool, GPUMEM_GSAN_POOL_WRITE_ONCE);
    CHECK_EQ(regions.shadow, reserve + TIB + 4 * PAGE);
    CHECK_EQ(regions.shadow_size, 4 * PAGE);
    CHECK_ZERO(regions.shadow, regions.shadow_size);
    CHECK_REFUSED(gsanMallocWriteOnce(128 * GIB, 0, NULL), NULL, "pool of 128 GiB has no room");
}

TEST(buddies_join_and_bad_requests_change_nothing, .env = {SMALL_STATE}, .modes = INTERCEPT_ON)
{
    use_device(0);
    char *left = gsan_alloc(1, 0);
    char *right = gsan_alloc(1, 0);
    CHECK_EQ(right, left + PAGE);
    struct usage before = usage_now();

    CHECK_EQ(gsanMalloc(0, 0, NULL), NULL);
    gsan_free(NULL);
    CHECK_REFUSED(gsanMalloc(-1, 0, NULL), NULL, "negative");
    CHECK_REFUSED(gsanMalloc(1, -1, NULL), NULL, "no device -1");
    CHECK_REFUSED(gsanMalloc(1, 99, NULL), NULL, "no device 99");
    CHECK_REFUSED(gsanMalloc(64 * GIB, 0, NULL), NULL, "pool of 64 GiB has no room");
    void *ptr;
    CHECK_REFUSED(gpumem_gsan_alloc(&ptr, SIZE_MAX, 0, NULL, 0), GPUMEM_ERR_OUT_OF_MEMORY, "room");
    CHECK_REFUSED(gpumem_gsan_alloc(&ptr, 1, 0, NULL, 2), INVALID, "GPUMEM_GSAN_POOL_");
    CHECK_REFUSED(gpumem_gsan_alloc(NULL, 1, 0, NULL, 0), INVALID, "ptr is NULL");
    CHECK_REFUSED(gpumem_gsan_free(left + 1, NULL), INVALID, "inside the allocation");
    CHECK_REFUSED(gpumem_gsan_free(&ptr, NULL), INVALID, "not in a live");
    CHECK_REFUSED(ncclMemFree(left), NCCL_CUDA_ERROR, "ncclMemFree");
    CHECK_NO_LEAKS(before);

    gsan_free(left);
    CHECK_REFUSED(gpumem_gsan_free(left, NULL), INVALID, "not in a live");
    CHECK(has_live_allocations());
    gsan_free(right);
    CHECK(!has_live_allocations());
    CHECK_EQ(gsan_alloc(PAGE + 1, 0), left);
}

TEST(memory_is_in_the_registry, .env = {SMALL_STATE})
{
    use_device(0);
    start_mpl();
    CHECK_UNKNOWN(reserve_base() + REAL_OFFSET);
    char *ptr = gsan_alloc(PAGE, 0);
    char *neighbour = gsan_alloc(PAGE, 0);
    CHECK_TYPE(ptr + 5, MPL_GPU_POINTER_DEV, 0);
    CHECK_TYPE(regions_of(ptr).shadow, MPL_GPU_POINTER_DEV, 0);
    CHECK_BOUNDS(ptr + 5, ptr, PAGE);
    CHECK_BOUNDS(neighbour, neighbour, PAGE);

    struct share share = {.size = PAGE, .seed = 3, .ptr = ptr};
    write_pattern(ptr, PAGE, share.seed);
    CHECK_OK(gpumem_ipc_export(ptr, &share.handle));
    struct peer peer = peer_start(NULL);
    ON_PEER(peer, step_receive, &share);

    record_frees(GPUMEM_HOOK_EXPORTED_ONLY);
    gsan_free(ptr);
    CHECK_FREED(ptr, PAGE);
    CHECK_UNKNOWN(ptr);
    share.status = GPUMEM_ERR_STALE_HANDLE;
    ON_PEER(peer, step_refused, &share);
    peer_finish(peer);
}

TEST(the_block_cache_gives_way, .needs = SIMULATOR, .modes = INTERCEPT_ON,
     .env = {SMALL_STATE, "GPUMEM_SIM_MEMORY=64M", "GPUMEM_CACHE_MAX=64M"}, .keeps_all = true)
{
    use_device(0);
    CHECK_OK(ncclMemFree(nccl_alloc(30 * MIB)));
    wait_until_clean();
    CHECK_EQ(stats().cached_bytes, 30 * MIB);
    gsan_alloc(8 * MIB, 0);
}

TEST(work_runs_on_the_device_asked_for, .devices = 2, .env = {SMALL_STATE}, .modes = INTERCEPT_ON)
{
    use_device(0);
    cudaStream_t on_device_0 = new_stream();
    char *ptr = gsan_alloc(1, 1);
    CHECK_EQ(current_device(), 0);
    CHECK_REFUSED(gsanMalloc(1, 1, on_device_0), NULL, "stream belongs to device 0");
    CHECK_OK(cudaDeviceSynchronize());

    use_device(1);
    CHECK_ZERO(regions_of(ptr).shadow, 6 * PAGE);
    CHECK_EQ(read_global_state(1).reserve_base, reserve_base());
    use_device(0);
    gsan_free(ptr);
    CHECK_EQ(current_device(), 0);
}

TEST(memory_outlives_its_context, .env = {SMALL_STATE})
{
    CUcontext context;
    char *before_reset = gsan_alloc(1, 0);
    CHECK_OK(cuCtxGetCurrent(&context));
    CHECK(context != NULL);
    CHECK_OK(cudaDeviceSynchronize());
    CHECK_OK(cudaDeviceReset());
    gsan_free(gsan_alloc(1, 0));
    gsan_free(before_reset);

    context = new_context(0);
    char *in_own_context = gsan_alloc(1, 0);
    CHECK_ZERO(regions_of(in_own_context).shadow, 6 * PAGE);
    CHECK_OK(cuCtxDestroy(context));
    gsan_free(in_own_context);
}

TEST(a_capture_stays_valid, .env = {SMALL_STATE})
{
    use_device(0);
    cudaStream_t captured = new_stream();
    cudaStream_t other = new_stream();
    CHECK_OK(cudaStreamBeginCapture(captured, cudaStreamCaptureModeGlobal));
    char *ptr = gsanMalloc(1, 0, captured);
    CHECK(ptr != NULL);
    CHECK_OK(gpumem_gsan_free(gsanMalloc(1, 0, other), other));
    CHECK_REFUSED(gpumem_gsan_free(ptr, captured), GPUMEM_ERR_UNSUPPORTED, "during a capture");
    cudaGraph_t graph;
    CHECK_OK(cudaStreamEndCapture(captured, &graph));
    CHECK_ZERO(regions_of(ptr).shadow, 6 * PAGE);
    gsan_free(ptr);
}

struct pending_free {
    void *ptr;
    cudaStream_t stream;
    _Atomic bool finished;
};

static void *run_free(void *argument)
{
    struct pending_free *pending = argument;
    CHECK_OK(gpumem_gsan_free(pending->ptr, pending->stream));
    pending->finished = true;
    return NULL;
}

/* The free must wait in `call`, until the gate opens, and hold nobody else up. */
static void check_free_waits(struct pending_free *pending, struct gate *gate, const char *call)
{
    uint64_t calls = SIM(calls)(call);
    pthread_t thread;
    CHECK_OK(pthread_create(&thread, NULL, run_free, pending));
    WAIT_UNTIL(SIM(calls)(call) > calls);

    cudaStream_t other = new_stream();
    CHECK_OK(gpumem_gsan_free(gsanMalloc(1, 0, other), other));
    CHECK_REFUSED(gpumem_gsan_free(pending->ptr, other), INVALID, "already being freed");
    CHECK(!pending->finished);
    gate_open(gate);
    CHECK_OK(pthread_join(thread, NULL));
    CHECK_OK(cudaDeviceSynchronize());
}

TEST(a_waiting_free_blocks_nobody, .needs = SIMULATOR, .env = {SMALL_STATE})
{
    use_device(0);
    struct pending_free pending = {.ptr = gsan_alloc(1, 0)};
    struct gate gate;
    gate_close(&gate);
    pending.stream = gate.stream;
    check_free_waits(&pending, &gate, "cuStreamSynchronize");
}

TEST(a_free_on_another_stream_waits_for_the_zeroing, .needs = SIMULATOR, .env = {SMALL_STATE})
{
    use_device(0);
    struct gate gate;
    gate_close(&gate);
    struct pending_free pending = {.ptr = gsanMalloc(1, 0, gate.stream), .stream = new_stream()};
    check_free_waits(&pending, &gate, "cuEventSynchronize");
}

static void churn(int index)
{
    use_device(0);
    uint64_t random = random_start((uint64_t)index);
    for (long round = 0; round < rounds(8, 200); round++) {
        char *ptr = gsan_alloc(1 + random_below(&random, 2 * PAGE), 0);
        char *shadow = regions_of(ptr).shadow;
        CHECK_ZERO(shadow, 4 * KIB);
        write_pattern(shadow, 4 * KIB, 1);
        write_pattern(ptr, 4 * KIB, (uint32_t)index + 1);
        CHECK_PATTERN(ptr, 4 * KIB, (uint32_t)index + 1);
        CHECK_OK(gpumem_gsan_free(ptr, NULL));
    }
}

TEST(threads_share_the_tree, .env = {SMALL_STATE}, .modes = INTERCEPT_ON)
{
    run_threads(4, churn);
    CHECK(!has_live_allocations());
    CHECK_EQ(gsan_alloc(8 * PAGE, 0), reserve_base() + REAL_OFFSET);
}

TEST(tritons_own_module_keeps_its_calls, .needs = SIMULATOR, .modes = INTERCEPT_ON)
{
    void *module = dlopen(fixture("libtriton-own-module.so"), RTLD_NOW | RTLD_LOCAL);
    CHECK(module != NULL);
    int (*allocate_and_free)(void) = dlsym(module, "allocate_and_free");
    CHECK_EQ(allocate_and_free(), 10);
    CHECK(!is_frozen());
    gsan_free(gsan_alloc(1, 0));
    CHECK_EQ(allocate_and_free(), 10);
}
