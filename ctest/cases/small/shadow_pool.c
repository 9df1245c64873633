/* The shadow pool: contents, lookup and lifetime. */
#include "small.h"

_Static_assert(sizeof(CUmemPoolProps) == 88 && offsetof(CUmemPoolProps, handleTypes) == 4 &&
                   offsetof(CUmemPoolProps, location) == 8,
               "src/driver/pool.rs declares this layout");

static const size_t SIZES[] = {1, 24, 1000, 20 * KIB, 128 * KIB, 128 * KIB + 1, 3 * MIB};

static char *alloc_zero_and_dirty(gpumem_shadow_pool_t *pool, size_t size, char byte,
                                  cudaStream_t stream)
{
    void *device;
    void *host;
    CHECK_OK(gpumem_shadow_pool_alloc(pool, size, &device, &host, stream));
    CHECK_EQ(twin_of(pool, device), host);
    CHECK_EQ(((uintptr_t)device | (uintptr_t)host) % 16, 0);
    CHECK(is_filled(host, size, 0));
    CHECK(reads_as(device, size, 0, stream));
    memset(host, byte, size);
    CHECK_OK(cudaMemsetAsync(device, byte, size, stream));
    return device;
}

TEST(shadow_objects_start_as_zero_on_reuse_too_and_empty_pages_go)
{
    use_device(0);
    cudaStream_t stream = new_stream();
    gpumem_shadow_pool_t *pool = pool_new();
    struct usage before = usage_now();
    for (size_t i = 0; i < COUNT(SIZES); i++) {
        size_t size = SIZES[i];
        doing("%zu bytes", size);
        bool shares_a_page = size <= 128 * KIB;
        char *neighbour = alloc_zero_and_dirty(pool, size, 1, stream);
        char *first = alloc_zero_and_dirty(pool, size, 2, stream);
        CHECK_EQ(pool_info(pool).pages, shares_a_page ? 1 : 2);
        CHECK_TYPE(first, MPL_GPU_POINTER_DEV, 0);
        CHECK_OK(gpumem_shadow_pool_free(pool, first, stream));
        /* These go round the page's slots more than once. */
        for (int round = 0; round < (size <= 1000 ? 140 : 8); round++) {
            char *passing = alloc_zero_and_dirty(pool, size, 2, stream);
            CHECK_OK(gpumem_shadow_pool_free(pool, passing, stream));
        }
        char *second = alloc_zero_and_dirty(pool, size, 3, stream);
        CHECK_EQ(pool_info(pool).pages, shares_a_page ? 1 : 2);
        CHECK(reads_as(neighbour, size, 1, stream));
        CHECK(is_filled(twin_of(pool, neighbour), size, 1));

        CHECK_OK(gpumem_shadow_pool_free(pool, neighbour, stream));
        CHECK_OK(gpumem_shadow_pool_free(pool, second, stream));
        gpumem_shadow_pool_info_t info = pool_info(pool);
        CHECK_EQ(info.objects + info.pages + info.device_bytes, 0);
        CHECK_OK(cudaStreamSynchronize(stream));
        CHECK_UNKNOWN(second);
    }
    CHECK_NO_LEAKS(before);
    CHECK_OK(gpumem_shadow_pool_destroy(pool));
}

TEST(shadow_pool_refuses_bad_input, .modes = INTERCEPT_ON)
{
    use_device(0);
    gpumem_shadow_pool_t *pool = pool_new();
    gpumem_shadow_pool_info_t info;
    void *device = &info;
    void *host = &info;
    doing("an empty pool");
    CHECK_INVALID(gpumem_shadow_pool_free(pool, device, NULL), "no object");
    CHECK_INVALID(gpumem_shadow_pool_to_host(pool, device, &host), "no object");
    CHECK_NO_ROOM(gpumem_shadow_pool_alloc(pool, SIZE_MAX, &device, &host, NULL), "host memory");
    CHECK(device == &info && host == &info);

    doing("NULL");
    CHECK_INVALID(gpumem_shadow_pool_create(NULL), "pool is NULL");
    CHECK_INVALID(gpumem_shadow_pool_alloc(NULL, 1, &device, &host, NULL), "pool is NULL");
    CHECK_INVALID(gpumem_shadow_pool_alloc(pool, 1, NULL, &host, NULL), "device is NULL");
    CHECK_INVALID(gpumem_shadow_pool_free(NULL, device, NULL), "pool is NULL");
    CHECK_INVALID(gpumem_shadow_pool_to_host(pool, NULL, NULL), "host is NULL");
    CHECK_INVALID(gpumem_shadow_pool_get_info(pool, NULL), "info is NULL");
    CHECK_INVALID(gpumem_shadow_pool_get_info(NULL, &info), "pool is NULL");
    CHECK_OK(gpumem_shadow_pool_alloc(pool, 0, &device, &host, NULL));
    CHECK(device == NULL && host == NULL);
    CHECK_EQ(twin_of(pool, NULL), NULL);
    CHECK_OK(gpumem_shadow_pool_free(pool, NULL, NULL));
    CHECK_OK(gpumem_shadow_pool_destroy(NULL));

    doing("pointers near objects");
    char *kept = pool_alloc(pool, 64, NULL);
    char *freed = pool_alloc(pool, 64, NULL);
    CHECK_OK(gpumem_shadow_pool_free(pool, freed, NULL));
    CHECK_INVALID(gpumem_shadow_pool_free(pool, freed, NULL), "no object");
    CHECK_INVALID(gpumem_shadow_pool_to_host(pool, freed, &host), "no object");
    CHECK_INVALID(gpumem_shadow_pool_free(pool, kept + 1, NULL), "no object");
    CHECK_INVALID(gpumem_shadow_pool_free(pool, twin_of(pool, kept), NULL), "no object");
    gpumem_shadow_pool_t *other = pool_new();
    CHECK_INVALID(gpumem_shadow_pool_free(other, kept, NULL), "no object");
    CHECK_OK(gpumem_shadow_pool_destroy(other));
    CHECK_EQ(pool_info(pool).objects, 1);
    CHECK_OK(gpumem_shadow_pool_destroy(pool));
}

static void sleep_on_stream(void *unused)
{
    (void)unused;
    sleep_ms(50);
}

TEST(shadow_pool_is_destroyed_with_live_objects_and_unfinished_work)
{
    use_device(0);
    cudaStream_t stream = new_stream();
    CHECK_OK(gpumem_shadow_pool_destroy(pool_new()));
    struct usage before = usage_now();
    gpumem_shadow_pool_t *pool = pool_new();
    for (int i = 0; i < 130; i++) {
        pool_alloc(pool, 32, stream);
    }
    char *large = pool_alloc(pool, LARGE_OBJECT, stream);
    CHECK_EQ(pool_info(pool).pages, 4);
    CHECK_EQ(pool_info(pool).device_bytes, 3 * 64 * 32 + LARGE_OBJECT);
    CHECK_OK(cudaLaunchHostFunc(stream, sleep_on_stream, NULL));
    CHECK_OK(cudaMemsetAsync(large, 1, LARGE_OBJECT, stream));

    CHECK_OK(gpumem_shadow_pool_destroy(pool));
    CHECK_OK(cudaStreamQuery(stream));
    CHECK_UNKNOWN(large);
    CHECK_NO_LEAKS(before);
    struct usage after = usage_now();
    CHECK_EQ(after.driver.streams, before.driver.streams);
    CHECK_EQ(after.driver.events, before.driver.events);
}

TEST(shadow_pool_is_only_destroyed_after_a_device_reset)
{
    use_device(0);
    struct usage before = usage_now();
    gpumem_shadow_pool_t *pool = pool_new();
    gpumem_shadow_pool_t *empty = pool_new();
    void *object = pool_alloc(pool, 64, NULL);
    CHECK_OK(cudaDeviceSynchronize());
    CHECK_OK(cudaDeviceReset());
    CHECK_INVALID(gpumem_shadow_pool_free(pool, object, NULL), "reset");
    CHECK_OK(gpumem_shadow_pool_destroy(empty));
    use_device(0);
    CHECK_INVALID(gpumem_shadow_pool_alloc(pool, 64, &object, NULL, NULL), "reset");
    CHECK_OK(gpumem_shadow_pool_destroy(pool));
    CHECK_UNKNOWN(object);
    CHECK_NO_LEAKS(before);
}

static gpumem_shadow_pool_t *shared_pool;

static void count_objects(void *base, size_t size, void *objects)
{
    (void)base;
    (void)size;
    *(size_t *)objects = pool_info(shared_pool).objects;
}

TEST(shadow_pool_may_be_called_from_a_free_hook, .modes = INTERCEPT_ON)
{
    size_t objects = SIZE_MAX;
    uint64_t id;
    shared_pool = pool_new();
    pool_alloc(shared_pool, 8, NULL);
    CHECK_OK(gpumem_free_hook_add(count_objects, &objects, 0, &id));
    char *large = pool_alloc(shared_pool, LARGE_OBJECT, NULL);
    CHECK_OK(gpumem_shadow_pool_free(shared_pool, large, NULL));
    CHECK_EQ(objects, 1);
    CHECK_OK(gpumem_free_hook_remove(id));
}

static void churn(int thread)
{
    struct {
        char *device;
        size_t size;
    } live[12] = {0};
    use_device(0);
    uint64_t random = random_start(thread);
    cudaStream_t stream = thread % 2 ? new_stream() : cudaStreamPerThread;
    char mark = (char)(thread + 1);
    for (long round = rounds(200, 20000); round > 0; round--) {
        size_t i = random_below(&random, COUNT(live));
        if (live[i].device != NULL) {
            CHECK(reads_as(live[i].device, live[i].size, mark, stream));
            CHECK(is_filled(twin_of(shared_pool, live[i].device), live[i].size, mark));
            /* Still pending when another thread looks for a slot. */
            CHECK_OK(cudaMemsetAsync(live[i].device, 0x7f, live[i].size, stream));
            CHECK_OK(gpumem_shadow_pool_free(shared_pool, live[i].device, stream));
        }
        live[i].size = SIZES[random_below(&random, COUNT(SIZES) - 1)];
        live[i].device = alloc_zero_and_dirty(shared_pool, live[i].size, mark, stream);
    }
    for (size_t i = 0; i < COUNT(live); i++) {
        CHECK_OK(gpumem_shadow_pool_free(shared_pool, live[i].device, stream));
    }
}

TEST(shadow_pool_is_shared_by_threads_on_their_own_streams, .modes = INTERCEPT_ON)
{
    use_device(0);
    struct usage before = usage_now();
    shared_pool = pool_new();
    run_threads(4, churn);
    CHECK_EQ(pool_info(shared_pool).pages, 0);
    CHECK_OK(gpumem_shadow_pool_destroy(shared_pool));
    CHECK_OK(cudaDeviceSynchronize());
    CHECK_NO_LEAKS(before);
}

TEST(small_buffers_are_refused_in_a_forked_child, .needs = SIMULATOR, .modes = INTERCEPT_ON)
{
    gpumem_heap_t *heap = heap_new(MIB);
    gpumem_shadow_pool_t *pool = pool_new();
    pid_t child = fork();
    if (child == 0) {
        void *ptr;
        CHECK_EQ(gpumem_heap_alloc(heap, 1, 0, &ptr), GPUMEM_ERR_NO_DEVICE);
        CHECK_EQ(gpumem_heap_destroy(heap), GPUMEM_ERR_NO_DEVICE);
        CHECK_EQ(gpumem_shadow_pool_alloc(pool, 1, &ptr, NULL, NULL), GPUMEM_ERR_NO_DEVICE);
        CHECK_EQ(gpumem_shadow_pool_destroy(pool), GPUMEM_ERR_NO_DEVICE);
        _exit(0);
    }
    CHECK_EQ(wait_for_exit(child), 0);
    log_discard();
    CHECK_OK(gpumem_heap_destroy(heap));
    CHECK_OK(gpumem_shadow_pool_destroy(pool));
}
