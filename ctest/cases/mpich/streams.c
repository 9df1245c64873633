/* Host functions, events and copies. */
#include "adapter.h"

static void count_call(void *calls)
{
    ++*(_Atomic int *)calls;
}

static void check_stream_waits_for_the_host(cudaStream_t stream, int events[2])
{
    void (*init_count)(int *, int) = CALL(void, event_init_count, int *, int);
    bool (*is_complete)(int *) = CALL(bool, event_is_complete, int *);
    int *trigger = &events[0];
    int *done = &events[1];
    _Atomic int calls = 0;
    struct gate gate;
    init_count(trigger, 1);
    init_count(done, 2);

    gate_close(&gate);
    CALL(void, enqueue_trigger, int *, cudaStream_t)(trigger, gate.stream);
    CHECK(!is_complete(trigger));
    gate_open(&gate);
    CHECK(is_complete(trigger));

    CALL(void, enqueue_wait, int *, cudaStream_t)(done, stream);
    CHECK_OK(CALL(int, launch_hostfn, void *, cudaHostFn_t, void *)(stream, count_call, &calls));
    for (int left = 2; left > 0; left--) {
        sleep_ms(10);
        CHECK_EQ(calls, 0);
        CALL(void, event_complete, int *)(done);
    }
    WAIT_UNTIL(calls == 1);
    CHECK_OK(cudaStreamSynchronize(stream));
}

TEST(events_order_a_stream_and_the_host, .modes = INTERCEPT_ON)
{
    use_device(0);
    cudaStream_t stream = new_stream();
    int *registered = (int *)buffer_new(REGISTERED, PAGE).ptr;
    int unregistered[2];
    EACH_SERIES(series, 41) {
        CHECK(CALL(bool, stream_is_valid, cudaStream_t)(stream));
        check_stream_waits_for_the_host(stream, registered);
        check_stream_waits_for_the_host(stream, unregistered);
        CHECK_REFUSED(CALL(int, launch_hostfn, cudaStream_t, void *, void *)(stream, NULL, NULL),
                      cudaErrorInvalidValue, "NULL");
    }
}

/* The real driver may crash on a destroyed stream. */
TEST(a_destroyed_stream_is_invalid, .modes = INTERCEPT_ON, .needs = SIMULATOR)
{
    use_device(0);
    use_series(50);
    cudaStream_t stream = new_stream();
    CHECK_OK(cudaStreamDestroy(stream));
    CHECK(!CALL(bool, stream_is_valid, cudaStream_t)(stream));
}

TEST(copies_arrive, .modes = INTERCEPT_ON)
{
    use_device(0);
    char *first = cuda_alloc(PAGE);
    char *second = nccl_alloc(PAGE);
    char *third = cuda_alloc(PAGE);
    EACH_SERIES(series, 42) {
        int request, completed = 0;
        write_pattern(first, PAGE, series);
        CHECK_OK(CALL(int, imemcpy, void *, void *, size_t, int, int, int, int *, bool)(
            second, first, PAGE, 0, 0, 0, &request, true));
        CHECK_OK(CALL(int, test, int *, int *)(&request, &completed));
        CHECK(completed);
        CHECK_OK(CALL(int, fast_memcpy, void *, void *, void *, void *, size_t)(second, NULL, third,
                                                                                NULL, PAGE));
        CHECK_PATTERN(third, PAGE, series);
    }
}

TEST(stream_calls_make_a_context_where_there_is_none, .modes = INTERCEPT_ON)
{
    _Atomic int calls = 0;
    use_series(50);
    for (int round = 1; round <= 2; round++) {
        CHECK_OK(CALL(int, launch_hostfn, void *, cudaHostFn_t, void *)(NULL, count_call, &calls));
        WAIT_UNTIL(calls == round);
        CHECK_OK(cudaDeviceReset());
    }
}

static void free_pinned(void *ptr)
{
    CHECK_OK(CALL(int, free_host, void *)(ptr));
}

static void *stage_through_host_function(cudaStream_t stream, size_t size)
{
    void *buffer;
    CHECK_OK(CALL(int, malloc_host, void **, size_t)(&buffer, size));
    CHECK_OK(CALL(int, launch_hostfn, void *, cudaHostFn_t, void *)(stream, free_pinned, buffer));
    CHECK_OK(cudaStreamSynchronize(stream));
    return buffer;
}

TEST(growing_messages_park_few_buffers, .needs = SIMULATOR, .modes = INTERCEPT_ON)
{
    use_device(0);
    use_series(50);
    cudaStream_t stream = new_stream();
    for (size_t size = 4 * KIB; size <= 64 * 4 * KIB; size += 4 * KIB) {
        stage_through_host_function(stream, size);
    }
    CHECK_LE(stats().pinned_misses, 7);
    CHECK_EQ(usage_now().driver.host_allocations, 0);
}

/* MPIX_Send_enqueue does this, though CUDA allows no call inside a host function. */
TEST(a_buffer_freed_in_a_host_function_is_used_again, .env = {"GPUMEM_CACHE_MAX=0"})
{
    void *buffers[2];
    use_device(0);
    use_series(50);
    cudaStream_t stream = new_stream();
    for (int i = 0; i < 2; i++) {
        buffers[i] = stage_through_host_function(stream, PAGE - i);
    }
    CHECK_EQ(buffers[1], buffers[0]);
    CHECK_OK(CALL(int, malloc_host, void **, size_t)(&buffers[1], KIB));
    free_pinned(buffers[1]);
    CHECK_OK(gpumem_trim());
    CHECK(!driver_holds(buffers[0]));
}
