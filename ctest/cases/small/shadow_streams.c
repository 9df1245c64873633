/* The shadow pool across streams, captures and devices. */
#include "small.h"

/* A page holds four of these. */
#define QUARTER (64 * KIB)

/* The first memset of a context loads a kernel, which may wait for other work. */
static gpumem_shadow_pool_t *warm_pool(cudaStream_t stream)
{
    gpumem_shadow_pool_t *pool = pool_new();
    CHECK(reads_as(pool_alloc(pool, LARGE_OBJECT, stream), LARGE_OBJECT, 0, stream));
    return pool;
}

TEST(shadow_slot_goes_to_another_stream_only_after_its_work, .modes = INTERCEPT_ON)
{
    struct gate gate;
    use_device(0);
    cudaStream_t other = new_stream();
    gpumem_shadow_pool_t *pool = warm_pool(other);
    char *slots[4];
    for (size_t i = 0; i < COUNT(slots); i++) {
        slots[i] = pool_alloc(pool, QUARTER, other);
    }
    CHECK_OK(cudaStreamSynchronize(other));

    gate_close(&gate);
    CHECK_OK(cudaMemsetAsync(slots[1], 0xee, QUARTER, gate.stream));
    CHECK_OK(gpumem_shadow_pool_free(pool, slots[1], gate.stream));
    doing("the freeing stream may have it at once");
    CHECK_EQ(pool_alloc(pool, QUARTER, gate.stream), slots[1]);
    CHECK_OK(cudaMemsetAsync(slots[1], 0xee, QUARTER, gate.stream));
    CHECK_OK(gpumem_shadow_pool_free(pool, slots[1], gate.stream));

    doing("another stream neither gets it nor waits");
    char *next = pool_alloc(pool, QUARTER, other);
    CHECK_NE(next, slots[1]);
    CHECK_OK(cudaMemsetAsync(next, 7, QUARTER, other));
    CHECK_OK(cudaStreamSynchronize(other));
    gate_open(&gate);
    CHECK(reads_as(next, QUARTER, 7, other));

    doing("afterwards it does");
    CHECK_OK(gpumem_shadow_pool_free(pool, next, other));
    CHECK_EQ(pool_alloc(pool, QUARTER, other), slots[1]);
    CHECK(reads_as(slots[1], QUARTER, 0, other));
    CHECK_OK(gpumem_shadow_pool_destroy(pool));
}

TEST(shadow_page_is_not_shared_before_it_is_zero, .modes = INTERCEPT_ON)
{
    struct gate gate;
    use_device(0);
    cudaStream_t other = new_stream();
    gpumem_shadow_pool_t *pool = warm_pool(other);
    gate_close(&gate);
    char *waiting = pool_alloc(pool, QUARTER, gate.stream);
    char *running = pool_alloc(pool, QUARTER, other);
    CHECK_OK(cudaMemsetAsync(running, 7, QUARTER, other));
    CHECK_OK(cudaStreamSynchronize(other));
    gate_open(&gate);
    CHECK(reads_as(running, QUARTER, 7, other));
    CHECK(reads_as(waiting, QUARTER, 0, other));
    CHECK_OK(gpumem_shadow_pool_destroy(pool));
}

TEST(shadow_slots_that_are_zeroed_together_stay_with_their_stream, .modes = INTERCEPT_ON)
{
    struct gate gate;
    use_device(0);
    cudaStream_t other = new_stream();
    gpumem_shadow_pool_t *pool = warm_pool(other);
    cudaStream_t freeing = new_stream();
    char *slots[4];
    for (size_t i = 0; i < COUNT(slots); i++) {
        slots[i] = pool_alloc(pool, QUARTER, freeing);
    }
    for (size_t i = 1; i < COUNT(slots); i++) {
        CHECK_OK(gpumem_shadow_pool_free(pool, slots[i], freeing));
    }
    CHECK_OK(cudaStreamSynchronize(freeing));

    /* The frees have been reached, and the memset that follows them has not. */
    cudaEvent_t held;
    gate_close(&gate);
    CHECK_OK(cudaEventCreate(&held));
    CHECK_OK(cudaEventRecord(held, gate.stream));
    CHECK_OK(cudaStreamWaitEvent(freeing, held, 0));
    CHECK_EQ(pool_alloc(pool, QUARTER, freeing), slots[1]);
    char *running = pool_alloc(pool, QUARTER, other);
    CHECK_OK(cudaMemsetAsync(running, 7, QUARTER, other));
    CHECK_OK(cudaStreamSynchronize(other));
    gate_open(&gate);
    CHECK_OK(cudaDeviceSynchronize());
    CHECK(reads_as(running, QUARTER, 7, other));
    CHECK_OK(gpumem_shadow_pool_destroy(pool));
}

static void free_page_under_a_write(gpumem_shadow_pool_t *pool, cudaStream_t idle, bool last)
{
    struct gate gate;
    char *written = pool_alloc(pool, QUARTER, idle);
    char *unused = pool_alloc(pool, QUARTER, idle);
    CHECK_OK(cudaStreamSynchronize(idle));
    gate_close(&gate);
    CHECK_OK(cudaMemsetAsync(written, 0xee, QUARTER, gate.stream));
    CHECK_OK(gpumem_shadow_pool_free(pool, last ? unused : written, last ? idle : gate.stream));
    CHECK_OK(gpumem_shadow_pool_free(pool, last ? written : unused, last ? gate.stream : idle));
    CHECK_EQ(pool_info(pool).pages, 1);

    char *next = pool_alloc(pool, 4 * QUARTER, idle);
    CHECK_OK(cudaMemsetAsync(next, 7, 4 * QUARTER, idle));
    CHECK_OK(cudaStreamSynchronize(idle));
    gate_open(&gate);
    CHECK_OK(cudaDeviceSynchronize());
    CHECK(reads_as(next, 4 * QUARTER, 7, idle));
    CHECK_OK(gpumem_shadow_pool_free(pool, next, idle));
}

TEST(shadow_page_outlives_the_work_of_every_stream, .modes = INTERCEPT_ON)
{
    use_device(0);
    cudaStream_t idle = new_stream();
    gpumem_shadow_pool_t *pool = warm_pool(idle);
    doing("the idle stream frees the last object");
    free_page_under_a_write(pool, idle, false);
    doing("the busy stream frees the last object");
    free_page_under_a_write(pool, idle, true);
    CHECK_OK(gpumem_shadow_pool_destroy(pool));
}

TEST(shadow_pool_leaves_captures_valid)
{
    use_device(0);
    cudaStream_t captured = new_stream();
    cudaStream_t other = new_stream();
    gpumem_shadow_pool_t *pool = warm_pool(other);
    void *object = pool_alloc(pool, 64, captured);
    CHECK_OK(cudaStreamSynchronize(captured));
    CHECK_OK(cudaStreamBeginCapture(captured, cudaStreamCaptureModeGlobal));

    CHECK_REFUSED(gpumem_shadow_pool_alloc(pool, 64, &object, NULL, captured),
                  GPUMEM_ERR_UNSUPPORTED, "captured");
    CHECK_REFUSED(gpumem_shadow_pool_free(pool, object, captured), GPUMEM_ERR_UNSUPPORTED,
                  "captured");
    doing("on a stream beside the capture");
    CHECK_OK(gpumem_shadow_pool_free(pool, pool_alloc(pool, 64, other), other));
    CHECK_OK(gpumem_shadow_pool_free(pool, pool_alloc(pool, LARGE_OBJECT, other), other));
    CHECK_OK(gpumem_shadow_pool_free(pool, object, other));
    CHECK_OK(gpumem_shadow_pool_destroy(pool_new()));
    if (intercept_mode()) {
        CHECK_REFUSED(gpumem_shadow_pool_destroy(pool), GPUMEM_ERR_UNSUPPORTED, "capture");
    }

    cudaGraph_t graph;
    CHECK_OK(cudaStreamEndCapture(captured, &graph));
    CHECK_OK(cudaGraphDestroy(graph));
    CHECK_OK(gpumem_shadow_pool_destroy(pool));
}

TEST(shadow_pool_stays_on_its_device, .devices = 2)
{
    use_device(1);
    cudaStream_t own = new_stream();
    gpumem_shadow_pool_t *pool = pool_new();
    use_device(0);
    void *object = pool_alloc(pool, 64, own);
    CHECK_TYPE(object, MPL_GPU_POINTER_DEV, 1);
    CHECK_INVALID(gpumem_shadow_pool_alloc(pool, 64, &object, NULL, new_stream()), "device 1");
    CHECK_INVALID(gpumem_shadow_pool_free(pool, object, NULL), "device 1");
    CHECK_EQ(current_device(), 0);
    CHECK_OK(gpumem_shadow_pool_destroy(pool));
    CHECK_EQ(current_device(), 0);
}

TEST(shadow_pool_takes_memory_from_the_block_cache, .needs = SIMULATOR,
     .env = {"GPUMEM_SIM_MEMORY=64M", "GPUMEM_CACHE_MAX=64M"}, .keeps_all = true)
{
    use_device(0);
    gpumem_shadow_pool_t *pool = pool_new();
    CHECK_OK(ncclMemFree(nccl_alloc(28 * MIB)));
    CHECK_EQ(stats().cached_blocks, intercept_mode());
    void *object = pool_alloc(pool, 40 * MIB, NULL);
    CHECK_NO_ROOM(gpumem_shadow_pool_alloc(pool, 40 * MIB, &object, NULL, NULL), "OUT_OF_MEMORY");
    CHECK_EQ(pool_info(pool).objects, 1);
    CHECK_OK(gpumem_shadow_pool_destroy(pool));
}
