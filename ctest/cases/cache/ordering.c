/* A block that is freed under unfinished work. Stock NCCL would let that work fault. */
#include "support.h"

/* The write is queued in `writer`; the block is allocated and freed in `owner`. */
static void free_under_a_write(CUcontext owner, CUcontext writer)
{
    struct gate gate;
    CHECK_OK(cuCtxSetCurrent(owner));
    char *block = nccl_alloc(PAGE);
    CHECK_OK(cuCtxSetCurrent(writer));
    /* The first memset of a context loads a kernel, which may wait for other work. */
    CHECK_OK(cudaMemset(block, 1, PAGE));
    CHECK_OK(cudaDeviceSynchronize());
    gate_close(&gate);
    CHECK_OK(cudaMemsetAsync(block, 0xee, PAGE, gate.stream));

    CHECK_OK(cuCtxSetCurrent(owner));
    CHECK_OK(ncclMemFree(block));
    /* Time for the cache to get it wrong. */
    sleep_ms(30);
    CHECK_EQ(stats().pending_bytes, PAGE);
    char *next = nccl_alloc(PAGE);
    CHECK_NE(next, block);
    /* A short pattern, since the block is released once it has waited for a second. */
    write_pattern(next, 4 * KIB, 1);

    CHECK_OK(cuCtxSetCurrent(writer));
    gate_open(&gate);
    CHECK_OK(cuCtxSetCurrent(owner));
    CHECK_PATTERN(next, 4 * KIB, 1);
    wait_until_clean();
    CHECK_EQ(nccl_alloc(PAGE), block);
    CHECK_ZERO(block, PAGE);
}

static CUcontext primary_context(int device)
{
    CUcontext context;
    use_device(device);
    CHECK_OK(cuCtxGetCurrent(&context));
    return context;
}

TEST(reuse_follows_the_work_of_every_context_on_the_device, .modes = INTERCEPT_ON,
     .keeps_all = true)
{
    CUcontext primary = primary_context(0);
    doing("one context");
    free_under_a_write(primary, primary);
    doing("a second context");
    CUcontext second = new_context(0);
    free_under_a_write(primary, second);

    doing("after the second context has gone");
    CHECK_OK(cuCtxDestroy(second));
    free_under_a_write(primary, primary);
}

TEST(reuse_follows_the_work_of_a_peer_device, .needs = SIMULATOR, .modes = INTERCEPT_ON,
     .devices = 2, .keeps_all = true)
{
    free_under_a_write(primary_context(0), primary_context(1));
}

TEST(reuse_follows_earlier_work_with_zeroing_off, .modes = INTERCEPT_ON, .env = {"GPUMEM_ZERO=off"},
     .keeps_all = true)
{
    struct gate gate;
    use_device(0);
    char *block = nccl_alloc(PAGE);
    gate_close(&gate);
    CHECK_OK(ncclMemFree(block));
    sleep_ms(30);
    CHECK_NE(nccl_alloc(PAGE), block);
    gate_open(&gate);
    wait_until_clean();
    CHECK_EQ(nccl_alloc(PAGE), block);
}

TEST(neither_call_waits_for_the_gpu, .env = {"GPUMEM_CACHE_MAX=4M"}, .keeps_all = true)
{
    struct gate gate;
    use_device(0);
    gate_close(&gate);
    /* The first call of all, then past the cap, then a block that the cache can never hold. */
    for (int i = 0; i < 5; i++) {
        CHECK_OK(ncclMemFree(nccl_alloc(PAGE)));
    }
    CHECK_OK(ncclMemFree(nccl_alloc(4 * PAGE)));
    CHECK_LE(stats().cached_bytes, 2 * PAGE);
    gate_open(&gate);
}
