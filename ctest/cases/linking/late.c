/* gpumem is opened in a program that has long been using CUDA. */
#include "opened.h"

static void expect_gpumem_absent(void)
{
    CHECK(dlopen("libgpumem.so.1", RTLD_LAZY | RTLD_NOLOAD) == NULL);
}

static gpumem_stats_t stats(void)
{
    gpumem_stats_t result;
    CHECK_OK(GPUMEM(gpumem_get_stats)(&result, sizeof result));
    return result;
}

TEST(memory_older_than_gpumem_is_classified)
{
    static char registered[8 * KIB];
    struct {
        void *ptr;
        int type;
    } older[] = {
        {NULL, MPL_GPU_POINTER_DEV},
        {NULL, MPL_GPU_POINTER_DEV},
        {NULL, MPL_GPU_POINTER_MANAGED},
        {NULL, MPL_GPU_POINTER_REGISTERED_HOST},
        {registered, MPL_GPU_POINTER_REGISTERED_HOST},
    };
    CHECK_OK(cudaMalloc(&older[0].ptr, 1000));
    CHECK_OK(cudaMallocAsync(&older[1].ptr, 1000, NULL));
    CHECK_OK(cudaMallocManaged(&older[2].ptr, 1000, cudaMemAttachGlobal));
    CHECK_OK(cudaMallocHost(&older[3].ptr, 1000));
    CHECK_OK(cudaHostRegister(registered, 1000, cudaHostRegisterDefault));
    CHECK_OK(cudaDeviceSynchronize());
    expect_gpumem_absent();

    start_mpl_with_hook();
    /* A host neighbour, asked first, must not hide the registered bytes of its page. */
    CHECK_EQ(type_of(registered + 1000), MPL_GPU_POINTER_UNREGISTERED_HOST);
    for (size_t i = 0; i < COUNT(older); i++) {
        void *base;
        uintptr_t size;
        doing("buffer %zu", i);
        CHECK_EQ(type_of((char *)older[i].ptr + 999), older[i].type);
        CHECK_OK(GPUMEM(MPL_gpu_get_buffer_bounds)((char *)older[i].ptr + 999, &base, &size));
        CHECK_EQ(base, older[i].ptr);
        CHECK_EQ(size, 1000);
    }
    CHECK_OK(cudaFreeHost(older[3].ptr));
    CHECK_OK(cudaHostUnregister(registered));
    CHECK_EQ(type_of(older[3].ptr), MPL_GPU_POINTER_UNREGISTERED_HOST);
    CHECK_EQ(type_of(registered), MPL_GPU_POINTER_UNREGISTERED_HOST);
    CHECK_EQ(hook_calls, 0);
}

TEST(a_capture_older_than_gpumem_survives, .modes = INTERCEPT_ON, .keeps_all = true)
{
    void *block;
    cudaStream_t stream;
    cudaGraph_t graph;
    CHECK_OK(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    /* Relaxed mode is the hardest to notice, and a context event still invalidates it. */
    CHECK_OK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed));
    expect_gpumem_absent();
    for (int i = 0; i < 3; i++) {
        CHECK_OK(GPUMEM(ncclMemAlloc)(&block, MIB));
        CHECK_OK(GPUMEM(ncclMemFree)(block));
        sleep_ms(10);
    }
    CHECK_OK(cudaStreamEndCapture(stream, &graph));
    WAIT_UNTIL(stats().pending_bytes == 0);
}

TEST(the_cache_works_and_knows_older_contexts, .modes = INTERCEPT_ON, .keeps_all = true)
{
    void *block;
    void *again;
    CHECK_OK(cudaFree(NULL));
    expect_gpumem_absent();
    CHECK_OK(GPUMEM(ncclMemAlloc)(&block, MIB));
    CHECK_OK(GPUMEM(ncclMemFree)(block));
    WAIT_UNTIL(stats().pending_bytes == 0);
    CHECK_OK(GPUMEM(ncclMemAlloc)(&again, MIB));
    CHECK_EQ(stats().hits, 1);
}

enum { BUSY_THREADS = 4 };
static _Atomic int threads_busy;
static _Atomic bool hook_is_in;

static void install_or_keep_busy(int index)
{
    if (index == BUSY_THREADS) {
        WAIT_UNTIL(threads_busy == BUSY_THREADS);
        expect_gpumem_absent();
        start_mpl_with_hook();
        hook_is_in = true;
        return;
    }
    for (int round = 0, rounds_with_hook = 0; rounds_with_hook < 10; round++) {
        void *ptr;
        CHECK_OK(cudaMalloc(&ptr, KIB));
        bool must_fire = hook_is_in;
        CHECK_OK(cudaFree(ptr));
        if (must_fire) {
            expect_one_hook_call(ptr);
            rounds_with_hook++;
        }
        CHECK_LE(hook_calls, 1);
        hook_calls = 0;
        threads_busy += round == 10;
    }
}

static void install_under_load(void *unused)
{
    (void)unused;
    CHECK_OK(cudaFree(NULL));
    run_threads(BUSY_THREADS + 1, install_or_keep_busy);
    CHECK_EQ(GPUMEM(gpumem_is_intercepting)(), 1);
}

/* While other cases make contexts on a GPU, the threads' first rounds can outlast the wait. */
TEST(interception_installs_while_threads_run, .modes = INTERCEPT_ON, .exclusive = true)
{
    for (long round = 0; round < heavy_rounds(8, 100); round++) {
        IN_NEW_PROCESS(NULL, install_under_load, &round);
    }
}

TEST(the_program_goes_on_after_dlclose)
{
    void *block;
    void *plain;
    gpumem_ipc_handle_t handle;
    CHECK_OK(cudaMalloc(&plain, MIB));
    expect_gpumem_absent();
    for (int round = 0; round < 3; round++) {
        void *library = dlopen("libgpumem.so.1", RTLD_NOW);
        CHECK(library != NULL);
#define CALL(name) ((__typeof__(name) *)dlsym(library, #name))
        CHECK_OK(CALL(ncclMemAlloc)(&block, MIB));
        CHECK_OK(CALL(gpumem_ipc_export)(block, &handle));
        CHECK_OK(CALL(ncclMemFree)(block));
#undef CALL
        /* Its threads are at work, and the driver's entry points lead into it. */
        CHECK_OK(dlclose(library));
        CHECK_OK(cudaFree(plain));
        sleep_ms(10);
        CHECK_OK(cudaMalloc(&plain, MIB));
    }
}
