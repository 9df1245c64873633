/* MPICH's free hook, its mappings, and memory that cannot be exported. */
#include "adapter.h"

#include <pthread.h>

static struct {
    int calls;
    pthread_t thread;
    void *base;
    size_t size;
    struct attr attr;
} seen;

/* Asks what MPICH's hook asks. */
static void hook(void *ptr)
{
    seen.calls++;
    seen.thread = pthread_self();
    CHECK_OK(bounds(ptr, &seen.base, &seen.size));
    seen.attr = query(seen.base);
}

static struct buffer doomed;

static void free_doomed(int thread)
{
    (void)thread;
    use_device(0);
    buffer_free(doomed);
}

static void check_hook_comes_in_the_next_call(enum kind kind)
{
    struct handle handle;
    void *base;
    size_t size;
    seen.calls = 0;
    buffer_free(buffer_new(kind, PAGE));
    doomed = buffer_new(kind, 2 * PAGE);
    CHECK_OK(create_handle(doomed.ptr, &handle));
    run_threads(1, free_doomed);
    struct buffer next = buffer_new(kind, PAGE);
    CHECK_EQ(seen.calls, 0);

    if (!intercept_mode() && next.ptr != doomed.ptr) {
        /* Without interception a free is noticed only when its address next comes up. */
        (void)bounds(doomed.ptr, &base, &size);
        log_discard();
    }
    for (int repeat = 0; repeat < 2; repeat++) {
        CHECK_OK(bounds(next.ptr, &base, &size));
        CHECK_EQ(size, PAGE);
        CHECK_EQ(seen.calls, 1);
    }
    CHECK(pthread_equal(seen.thread, pthread_self()));
    CHECK_EQ(seen.base, doomed.ptr);
    CHECK_EQ(seen.size, 2 * PAGE);
    CHECK_EQ(seen.attr.type, MPL_GPU_POINTER_DEV);
    CHECK_EQ(seen.attr.device, 0);
    buffer_free(next);
}

TEST(the_hook_hears_of_exported_buffers_inside_mpichs_next_call)
{
    use_device(0);
    EACH_SERIES(series, 40) {
        CHECK_OK(CALL(int, free_hook_register, void (*)(void *))(hook));
        for (enum kind kind = 0; kind <= VMM; kind++) {
            doing("%s in series %d", kind_name(kind), series);
            check_hook_comes_in_the_next_call(kind);
        }
        CHECK_OK(CALL(int, finalize, void)());
    }
}

TEST(finalize_drops_the_hook_and_the_waiting_frees, .modes = INTERCEPT_ON)
{
    struct handle handle;
    void *base;
    size_t size;
    use_device(0);
    use_series(40);
    CHECK_OK(CALL(int, free_hook_register, void (*)(void *))(hook));
    char *ptr = cuda_alloc(PAGE);
    CHECK_OK(create_handle(ptr, &handle));
    CHECK_OK(cudaFree(ptr));
    CHECK_OK(CALL(int, finalize, void)());
    CHECK_OK(bounds(cuda_alloc(PAGE), &base, &size));
    CHECK_EQ(seen.calls, 0);
}

static uint64_t mappings(void)
{
    return stats().mappings_in_use + stats().mappings_idle;
}

static void check_only_the_exporter_ends_a_mapping(struct peer exporter, enum kind kind)
{
    struct share shares[2];
    void *mapped[2];
    for (int i = 0; i < 2; i++) {
        shares[i] = (struct share){.kind = kind, .size = PAGE, .seed = i + 1};
        ON_PEER(exporter, step_create, &shares[i]);
        struct handle handle = {.ticket = shares[i].handle};
        CHECK_OK(map_handle(&handle, &mapped[i]));
    }
    /* An RMA window goes on using an address that MPICH's cache has unmapped. */
    CHECK_OK(unmap(mapped[1]));
    CHECK_OK(gpumem_trim());
    for (int i = 0; i < 2; i++) {
        CHECK_PATTERN(mapped[i], PAGE, i + 1);
        ON_PEER(exporter, step_free_and_trim, &shares[i]);
    }
    WAIT_UNTIL(mappings() == 0);
    CHECK_OK(unmap(mapped[0]));
}

TEST(only_the_exporters_free_ends_a_mapping, .modes = INTERCEPT_ON,
     .env = {"GPUMEM_IPC_CACHE_MAX=0"})
{
    use_device(0);
    struct peer exporter = peer_start(NULL);
    EACH_SERIES(series, 40) {
        for (enum kind kind = 0; kind <= VMM; kind++) {
            doing("%s in series %d", kind_name(kind), series);
            check_only_the_exporter_ends_a_mapping(exporter, kind);
        }
    }
    /* As MPICH sets MPL_gpu_info by default, when it leaves all unmapping to the back end. */
    use_series(50);
    ((int *)find_in_adapter("MPL_gpu_info"))[1] = 16;
    use_series(50);
    check_only_the_exporter_ends_a_mapping(exporter, PLAIN);
    peer_finish(exporter);
}

TEST(memory_that_cannot_be_exported_is_staged_or_refused)
{
    use_device(0);
    char *exportable = cuda_alloc(PAGE);
    char *pooled = buffer_new(POOL, PAGE).ptr;
    char *async = buffer_new(ASYNC, PAGE).ptr;
    EACH_SERIES(series, 40) {
        struct handle handle;
        CHECK_REFUSED(create_handle(async, &handle), gpu_error(), "ncclMemAlloc");
        CHECK_REFUSED(create_handle(pooled, &handle), gpu_error(), "ncclMemAlloc");
    }
    use_series(42);
    CHECK(CALL(int, query_pointer_is_dev, void *, void *)(async, NULL));
    CHECK(CALL(int, query_pointer_is_strict_dev, void *, void *)(async, NULL));
    CHECK(!CALL(int, query_pointer_is_dev, void *, void *)(&async, NULL));
    EACH_SERIES(series, 43) {
        int (*is_dev)(struct attr *) = CALL(int, attr_is_dev, struct attr *);
        int (*is_strict)(struct attr *) = CALL(int, attr_is_strict_dev, struct attr *);
        struct attr attr = query(exportable);
        CHECK(is_dev(&attr) && is_strict(&attr));
        attr = query(pooled);
        CHECK(is_dev(&attr) && !is_strict(&attr));
        attr = query(async);
        CHECK(is_dev(&attr) && !is_strict(&attr));
        /* Asked alone, "no" would send a reduction's CPU loop into device memory. */
        attr = query(async);
        CHECK(is_strict(&attr));
        attr = query(&attr);
        CHECK(!is_dev(&attr) && !is_strict(&attr));
    }
}

TEST(a_handle_is_valid_until_its_buffer_goes)
{
    use_device(0);
    EACH_SERIES(series, 43) {
        bool (*is_valid)(struct handle *, void *) =
            CALL(bool, ipc_handle_is_valid, struct handle *, void *);
        bool *specialized_cache = (bool *)find_in_adapter("MPL_gpu_info") + 16;
        struct handle handle;
        char *ptr = cuda_alloc(PAGE);
        CHECK_OK(create_handle(ptr, &handle));
        CHECK_OK(CALL(int, ipc_handle_destroy, void *, void *)(ptr, NULL));
        CHECK(is_valid(&handle, ptr));
        /* MPICH's generic cache would tell only one receiver to remap. */
        *specialized_cache = false;
        CHECK(!is_valid(&handle, ptr));
        *specialized_cache = true;
        CHECK_OK(cudaFree(ptr));
        CHECK(!is_valid(&handle, cuda_alloc(PAGE)));
    }
}
