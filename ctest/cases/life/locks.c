/* Threads that want gpumem's locks, or the dynamic loader's, at the same moment. */
#include "support.h"

#include <dlfcn.h>

static char *blocks[2];
static _Atomic bool is_constructing;

static void free_in_constructor(void)
{
    is_constructing = true;
    /* The other thread's free starts the first background thread meanwhile. */
    sleep_ms(200);
    CHECK_OK(ncclMemFree(blocks[0]));
}

static void load_or_free(int index)
{
    use_device(0);
    if (index == 0) {
        CHECK(dlopen(fixture("libconstructor.so"), RTLD_NOW) != NULL);
    } else {
        WAIT_UNTIL(is_constructing);
        CHECK_OK(ncclMemFree(blocks[1]));
    }
}

TEST(a_constructor_may_free_while_another_thread_frees, .modes = INTERCEPT_ON, .timeout = 20,
     .keeps_all = true)
{
    CHECK_OK(setenv("SUITE_CONSTRUCTOR", format_text("%p", (void *)free_in_constructor), 1));
    blocks[0] = nccl_alloc(PAGE);
    blocks[1] = nccl_alloc(PAGE);
    run_threads(2, load_or_free);
    CHECK_EQ(stats().cached_blocks, 2);
}

static CUcontext second;

static void work_briefly(void *unused)
{
    (void)unused;
    sleep_ms(20);
}

static void trim_or_destroy(int index)
{
    if (index == 0) {
        CHECK_OK(gpumem_trim());
    } else {
        sleep_ms(5);
        CHECK_OK(cuCtxDestroy(second));
    }
}

/* Locks in opposite orders would cost each round two seconds. */
TEST(a_trim_and_the_end_of_a_context_do_not_stall_each_other, .needs = SIMULATOR,
     .modes = INTERCEPT_ON, .timeout = 30, .keeps_all = true)
{
    for (int round = 0; round < 30; round++) {
        second = new_context(0);
        use_device(0);
        char *block = nccl_alloc(PAGE);
        CHECK_OK(cudaLaunchHostFunc(new_stream(), work_briefly, NULL));
        CHECK_OK(ncclMemFree(block));
        run_threads(2, trim_or_destroy);
        /* A trim leaves a block that a starved background thread is still zeroing. */
        WAIT_UNTIL(gpumem_trim() == GPUMEM_SUCCESS && stats().cached_blocks == 0);
    }
}
