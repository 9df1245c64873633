/* Hooks fire once, however the program is built and however it calls the free. */
#include "opened.h"

#ifndef BACKEND
#define BACKEND ANY_BACKEND
#endif

static int by_call(void *ptr)
{
    return (int)cudaFree(ptr);
}

static int by_driver_handle(void *ptr)
{
    return (int)DRIVER(cuMemFree_v2)((CUdeviceptr)ptr);
}

static void *entry_point(const char *name, cuuint64_t flags)
{
    void *function = NULL;
    /* By its exported name, which cuda.h hides under per-thread default streams. */
    __typeof__(cuGetProcAddress) *look_up = driver_symbol("cuGetProcAddress_v2");
    CHECK_OK(look_up(name, &function, 12000, flags, NULL));
    CHECK(function != NULL);
    return function;
}

static int by_proc_address(void *ptr)
{
    CUresult (*function)(CUdeviceptr) = entry_point("cuMemFree", CU_GET_PROC_ADDRESS_DEFAULT);
    return (int)function((CUdeviceptr)ptr);
}

static int by_global_lookup(void *ptr)
{
    int (*function)(void *) = dlsym(RTLD_DEFAULT, "cudaFree");
    return function(ptr);
}

static int in_stream_order(void *ptr)
{
    return (int)cudaFreeAsync(ptr, NULL) + (int)cudaDeviceSynchronize();
}

static int in_per_thread_stream_order(void *ptr)
{
    CUresult (*function)(CUdeviceptr, CUstream) =
        entry_point("cuMemFreeAsync", CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM);
    return (int)function((CUdeviceptr)ptr, NULL) + (int)cudaDeviceSynchronize();
}

static const struct way {
    const char *name;
    int (*free)(void *ptr);
    bool stream_ordered;
} ways[] = {
    {"cudaFree", by_call, false},
    {"dlsym on the driver", by_driver_handle, false},
    {"cuGetProcAddress", by_proc_address, false},
    {"dlsym in the global scope", by_global_lookup, false},
    {"cudaFreeAsync", in_stream_order, true},
    {"cuMemFreeAsync_ptsz", in_per_thread_stream_order, true},
};

static void *allocate(const struct way *way)
{
    void *ptr;
    CHECK_OK(way->stream_ordered ? cudaMallocAsync(&ptr, MIB, NULL) : cudaMalloc(&ptr, MIB));
    CHECK_OK(cudaDeviceSynchronize());
    return ptr;
}

static void free_and_expect_hook(const struct way *way, void *ptr)
{
    CHECK_OK(way->free(ptr));
    expect_one_hook_call(ptr);
    /* A stream-ordered block's chunk may stay for the next one. */
    if (way->stream_ordered) {
        CHECK_OK(GPUMEM(gpumem_trim)());
    }
    CHECK_EQ(type_of(ptr), MPL_GPU_POINTER_UNREGISTERED_HOST);
}

TEST(hooks_fire_once_for_every_way_to_free, .needs = BACKEND, .modes = INTERCEPT_ON)
{
    void *older[COUNT(ways)];
    for (size_t i = 0; i < COUNT(ways); i++) {
        older[i] = allocate(&ways[i]);
    }
    start_mpl_with_hook();
    CHECK_EQ(GPUMEM(gpumem_is_intercepting)(), 1);

    for (size_t i = 0; i < COUNT(ways); i++) {
        doing("%s of memory older than gpumem", ways[i].name);
        free_and_expect_hook(&ways[i], older[i]);
        doing("%s", ways[i].name);
        void *ptr = allocate(&ways[i]);
        CHECK_EQ(type_of(ptr), MPL_GPU_POINTER_DEV);
        free_and_expect_hook(&ways[i], ptr);
    }
}

TEST(hooks_fire_once_by_the_next_send, .needs = BACKEND, .modes = INTERCEPT_OFF)
{
    start_mpl_with_hook();
    for (const struct way *way = ways; !way->stream_ordered; way++) {
        MPL_gpu_ipc_mem_handle_t handle;
        void *base;
        uintptr_t size;
        doing("%s", way->name);
        void *ptr = allocate(way);
        CHECK_OK(GPUMEM(MPL_gpu_ipc_handle_create)(ptr, &handle));
        CHECK_OK(way->free(ptr));
        CHECK_EQ(allocate(way), ptr);
        CHECK_OK(GPUMEM(MPL_gpu_get_buffer_bounds)(ptr, &base, &size));
        expect_one_hook_call(ptr);
    }
}

TEST(a_capture_on_the_default_stream_survives, .needs = BACKEND, .modes = INTERCEPT_ON,
     .keeps_all = true)
{
    void *block;
    cudaGraph_t graph;
    CHECK_OK(cudaFree(NULL));
    CHECK_OK(GPUMEM(ncclMemAlloc)(&block, MIB));
    CHECK_OK(cudaStreamBeginCapture(cudaStreamPerThread, cudaStreamCaptureModeGlobal));
    CHECK_OK(GPUMEM(ncclMemFree)(block));
    sleep_ms(20);
    CHECK_OK(cudaStreamEndCapture(cudaStreamPerThread, &graph));
}
