/* Each entry point, with each of its driver calls failing in turn, in a fresh process each time. */
#include "triton.h"

#define FD GPUMEM_GSAN_HANDLE_FD

static void *ptr;
static gpumem_gsan_shared_t shared;
static gpumem_gsan_handle_t handle;
static size_t size;
static gpumem_kernel_t kernel;
static int number;
static char bytes[GPUMEM_TMA_DESCRIPTOR_SIZE];

static void nothing(void)
{
}

static void allocated(void)
{
    configure_rank(0, 2);
    ptr = gsan_alloc(1, 0);
}

static void emptied(void)
{
    allocated();
    gsan_free(ptr);
}

static void in_own_context(void)
{
    emptied();
    new_context(0);
}

static void exported(void)
{
    allocated();
    CHECK_OK(gpumem_gsan_export(ptr, FD, &shared));
    CHECK_OK(gpumem_gsan_export_state(0, FD, &handle, &size));
}

static void loaded(void)
{
    kernel = load_kernel(0, 0);
}

static void with_block(void)
{
    CHECK_OK(gpumem_block_alloc(&ptr, 1, 0));
}

#define OPERATIONS(X)                                                                              \
    X(first_alloc, nothing, gpumem_gsan_alloc(&ptr, 1, 0, NULL, 0))                                \
    X(later_alloc, emptied, gpumem_gsan_alloc(&ptr, 1, 0, NULL, 0))                                \
    X(alloc_in_own_context, in_own_context, gpumem_gsan_alloc(&ptr, 1, 0, NULL, 0))                \
    X(free, allocated, gpumem_gsan_free(ptr, NULL))                                                \
    X(bases, nothing, gpumem_gsan_get_bases(&ptr, &(void *){NULL}))                                \
    X(fabric_query, nothing, gpumem_gsan_supports_fabric(0, &number))                              \
    X(reset, emptied, gpumem_gsan_reset())                                                         \
    X(export, allocated, gpumem_gsan_export(ptr, FD, &shared))                                     \
    X(import, exported, gpumem_gsan_import(&shared, 0, &ptr))                                      \
    X(export_state, nothing, gpumem_gsan_export_state(0, FD, &handle, &size))                      \
    X(import_state, exported, gpumem_gsan_import_state(&handle, size, 1, 0))                       \
    X(properties, nothing, gpumem_kernel_device_properties(0, &(gpumem_device_properties_t){0}))   \
    X(load, nothing, gpumem_kernel_load("f", "text", 4, 100 * KIB, 0, &kernel))                    \
    X(unload, loaded, gpumem_kernel_unload(kernel.module))                                         \
    X(occupancy, loaded, gpumem_kernel_max_active_clusters(kernel.function, 99999, 2, 1, 1, &number)) \
    X(fifo, nothing, gpumem_kernel_set_printf_fifo_size(MIB))                                      \
    X(tma_1d, with_block, gpumem_kernel_tma_1d(ptr, 64, 64, 1, bytes, sizeof bytes))               \
    X(tma_2d, with_block, gpumem_kernel_tma_2d(ptr, 8, 64, 8, 64, 1, bytes, sizeof bytes))         \
    X(current_device, nothing, gpumem_current_device(&number))                                     \
    X(synchronize, nothing, gpumem_device_synchronize(0))                                          \
    X(copy, with_block, gpumem_copy(ptr, bytes, sizeof bytes, 0))                                  \
    X(block_alloc, with_block, gpumem_block_alloc(&ptr, 1, 0))                                     \
    X(block_free, with_block, gpumem_block_free(ptr, 0))

struct attempt {
    uint64_t nth;
    bool completed;
    int refusals;
};

static void try_once(struct attempt *attempt, void (*prepare)(void), int (*operation)(void))
{
    doing("failing driver call %d", (int)attempt->nth);
    use_device(0);
    CHECK_OK(gpumem_device_count(&number));
    CHECK_OK(gpumem_device_synchronize(0));
    prepare();
    bool was_frozen = is_frozen();
    struct usage before = usage_now();

    CHECK_OK(SIM(fail)(NULL, attempt->nth, CUDA_ERROR_UNKNOWN));
    int status = operation();
    attempt->completed = SIM(fail_pending)();
    CHECK_OK(SIM(fail)(NULL, 0, 0));
    if (status == GPUMEM_SUCCESS) {
        /* A failure in giving something back is only a warning. */
        log_discard();
    } else {
        attempt->refusals++;
        CHECK_EQ(status, GPUMEM_ERR_DRIVER);
        CHECK_LOGGED("error", "CUDA_ERROR_UNKNOWN");
        CHECK_NO_LEAKS(before);
        CHECK_EQ(usage_now().driver.events, before.driver.events);
        CHECK_EQ(is_frozen(), was_frozen);
        CHECK_OK(operation());
    }
    /* No work touched memory that had gone, and the tree offers no range that is still mapped. */
    gsan_alloc(1, 0);
    CHECK_OK(cudaDeviceSynchronize());
}

static void fail_each_call(step_fn *step)
{
    struct attempt attempt = {0};
    while (!attempt.completed) {
        attempt.nth++;
        IN_NEW_PROCESS(NULL, step, &attempt);
    }
    CHECK(attempt.refusals > 0);
}

#define DEFINE_CASE(name, prepare, call)                                        \
    static int run_##name(void)                                                 \
    {                                                                           \
        return call;                                                            \
    }                                                                           \
    static void step_try_##name(void *attempt)                                  \
    {                                                                           \
        try_once(attempt, prepare, run_##name);                                 \
    }                                                                           \
    TEST(driver_failures_in_##name, .needs = SIMULATOR, .modes = INTERCEPT_ON,  \
         .env = {SMALL_STATE, "GPUMEM_CACHE=off"})                              \
    {                                                                           \
        fail_each_call(step_try_##name);                                        \
    }
OPERATIONS(DEFINE_CASE)

TEST(a_free_whose_wait_fails_unmaps_nothing, .needs = SIMULATOR, .env = {SMALL_STATE})
{
    allocated();
    write_pattern(ptr, PAGE, 1);
    record_frees(0);
    CHECK_OK(SIM(fail)("cuStreamSynchronize", 1, CUDA_ERROR_LAUNCH_FAILED));
    gsanFree(ptr, 0, 0, NULL);
    CHECK_LOGGED("error", "cuStreamSynchronize");
    CHECK_NOTHING_FREED();
    CHECK_PATTERN(ptr, PAGE, 1);
}
