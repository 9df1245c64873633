/* For each entry point that calls the driver, and every N, the Nth driver call fails. */
#include "small.h"

enum { OBJECT_SIZE = 64 };

static cudaStream_t stream;
static cudaStream_t busy;
static gpumem_heap_t *heap;
static gpumem_shadow_pool_t *pool;
static void *object;
static uint64_t held;

static void nothing(void)
{
}

static int create_heap(void)
{
    return gpumem_heap_create(&heap, MIB);
}

static void with_heap(void)
{
    heap = heap_new(MIB);
}

static int destroy_heap(void)
{
    int status = gpumem_heap_destroy(heap);
    heap = status == GPUMEM_SUCCESS ? NULL : heap;
    return status;
}

static int create_pool(void)
{
    return gpumem_shadow_pool_create(&pool);
}

static void with_pool(void)
{
    pool = pool_new();
}

static void with_object(void)
{
    with_pool();
    object = pool_alloc(pool, OBJECT_SIZE, stream);
}

static void with_two_objects(void)
{
    with_object();
    object = pool_alloc(pool, OBJECT_SIZE, stream);
}

static void with_two_pages(void)
{
    with_object();
    pool_alloc(pool, LARGE_OBJECT, stream);
}

/* The page's last object remains; another stream has freed its neighbour and is still busy. */
static void with_a_busy_slot(void)
{
    with_object();
    char *neighbour = pool_alloc(pool, OBJECT_SIZE, stream);
    CHECK_OK(cudaMemsetAsync(neighbour, 1, OBJECT_SIZE, stream));
    CHECK_OK(cudaStreamSynchronize(stream));
    CHECK_OK(SIM(hold)(busy, &held));
    CHECK_OK(gpumem_shadow_pool_free(pool, neighbour, busy));
}

static void release_busy_stream(void)
{
    if (held != 0) {
        CHECK_OK(SIM(release)(held));
        held = 0;
    }
    CHECK_OK(cudaDeviceSynchronize());
}

static void with_a_dirty_slot(void)
{
    with_two_objects();
    CHECK_OK(cudaMemsetAsync(object, 1, OBJECT_SIZE, stream));
    CHECK_OK(gpumem_shadow_pool_free(pool, object, stream));
}

static int alloc_small(void)
{
    return gpumem_shadow_pool_alloc(pool, OBJECT_SIZE, &object, NULL, stream);
}

static int alloc_large(void)
{
    return gpumem_shadow_pool_alloc(pool, LARGE_OBJECT, &object, NULL, stream);
}

static int free_object(void)
{
    return gpumem_shadow_pool_free(pool, object, stream);
}

static int destroy_pool(void)
{
    int status = gpumem_shadow_pool_destroy(pool);
    pool = status == GPUMEM_SUCCESS ? NULL : pool;
    return status;
}

static const struct operation {
    const char *name;
    void (*prepare)(void);
    int (*attempt)(void);
} operations[] = {
    {"create a heap", nothing, create_heap},
    {"destroy a heap", with_heap, destroy_heap},
    {"create a pool", nothing, create_pool},
    {"allocate on a new page", with_pool, alloc_small},
    {"allocate a dirty slot", with_a_dirty_slot, alloc_small},
    {"allocate a large object", with_pool, alloc_large},
    {"free a slot", with_two_objects, free_object},
    {"free a page", with_object, free_object},
    {"free a page that another stream uses", with_a_busy_slot, free_object},
    {"destroy a pool", with_two_pages, destroy_pool},
};

/* A failure must be reported, and leave things so that the same call then succeeds. */
static bool fails_at(const struct operation *operation, uint64_t nth)
{
    struct usage usage = usage_now();
    operation->prepare();
    gpumem_shadow_pool_info_t before = pool ? pool_info(pool) : (gpumem_shadow_pool_info_t){0};
    CHECK_OK(SIM(fail)(NULL, nth, CUDA_ERROR_UNKNOWN));
    int status = operation->attempt();
    bool reached = !SIM(fail_pending)();
    CHECK_OK(SIM(fail)(NULL, 0, 0));
    if (status != GPUMEM_SUCCESS) {
        CHECK(reached);
        CHECK_REFUSED(status, GPUMEM_ERR_DRIVER, "999");
        if (pool != NULL && operation->attempt != destroy_pool) {
            gpumem_shadow_pool_info_t after = pool_info(pool);
            CHECK_OK(memcmp(&before, &after, sizeof before));
        }
        CHECK_OK(operation->attempt());
    }
    /* What the driver refuses to take back is lost, with a warning. */
    char warnings[1024];
    bool refused = log_read(warnings, sizeof warnings) > 0;
    if (refused) {
        CHECK_CONTAINS(warnings, "could not give a resource back");
    }
    if (operation->attempt == alloc_small || operation->attempt == alloc_large) {
        CHECK(reads_as(object, OBJECT_SIZE, 0, stream));
    }
    release_busy_stream();
    CHECK_OK(destroy_heap());
    CHECK_OK(destroy_pool());
    if (!refused) {
        CHECK_NO_LEAKS(usage);
        gpumem_sim_counts_t counts = usage_now().driver;
        CHECK_EQ(counts.streams, usage.driver.streams);
        CHECK_EQ(counts.events, usage.driver.events);
    }
    return reached;
}

/* With the cache off, no background thread takes the failure. */
TEST(small_buffers_survive_the_failure_of_any_driver_call, .needs = SIMULATOR,
     .env = {"GPUMEM_CACHE=off"})
{
    use_device(0);
    stream = new_stream();
    busy = new_stream();
    /* The first block starts what stays for good. */
    with_heap();
    CHECK_OK(destroy_heap());
    for (size_t i = 0; i < COUNT(operations); i++) {
        uint64_t nth = 0;
        do {
            doing("%s, call %d", operations[i].name, (int)nth + 1);
        } while (fails_at(&operations[i], ++nth));
        CHECK_LE(2, nth);
    }
}
