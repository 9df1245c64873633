/* UCX and gpumem both patch the driver's entry points. Each must see every allocation and free.
 *
 *   beside-ucx STEP STEP STEP      the order in which to start ucx, gpumem and cuda
 *
 * It links none of the three, and makes no UCX worker, so no socket opens. Calls go straight to the
 * driver, as a static runtime's do, so only UCX's patch can show them to UCX. */
#include <cuda.h>
#include <dlfcn.h>
#include <gpumem/gpumem.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucm/api/ucm.h>
#include <ucp/api/ucp.h>
#include <ucs/memory/memtype_cache.h>
#include <unistd.h>

#define MIB ((size_t)1 << 20)
#define COUNT(array) (sizeof(array) / sizeof((array)[0]))
#define CHECK(condition) ((condition) ? (void)0 : fail(__LINE__, #condition))
/* Success is 0 in all three. */
#define MUST(call) CHECK((call) == 0)
#define FROM(library, name) ((__typeof__(&name))symbol(library, #name))

enum allocator { PLAIN, NCCL, ALLOCATORS };
enum { ROUNDS = 24, THREADS = 4, THREAD_ROUNDS = 150, PATIENCE_MS = 20000 };

static const size_t sizes[] = {MIB / 16, 2 * MIB, 6 * MIB};

int ncclMemAlloc(void **ptr, size_t size);
int ncclMemFree(void *ptr);

static void *cuda, *gpumem, *ucx;
static CUcontext context;
static ucp_context_h ucp;
/* It is allocated as CUDA starts, so perhaps before either library could see it. */
static void *early;

/* Events on this thread: UCX's with their latest address, and those of gpumem's hook. */
static __thread struct events {
    int count;
    void *address;
} ucx_allocations, ucx_frees, hooked_frees;

static _Noreturn void fail(int line, const char *condition)
{
    printf("FAIL line %d: %s\n", line, condition);
    fflush(stdout);
    _Exit(1);
}

static void *load(const char *name)
{
    void *library = dlopen(name, RTLD_NOW | RTLD_GLOBAL);
    if (library == NULL) {
        fail(__LINE__, dlerror());
    }
    return library;
}

static void *symbol(void *library, const char *name)
{
    void *address = dlsym(library, name);
    if (address == NULL) {
        fail(__LINE__, dlerror());
    }
    return address;
}

static void note(struct events *events, void *address)
{
    *events = (struct events){events->count + 1, address};
}

static void on_ucx_event(ucm_event_type_t type, ucm_event_t *event, void *unused)
{
    (void)unused;
    note(type == UCM_EVENT_MEM_TYPE_ALLOC ? &ucx_allocations : &ucx_frees, event->mem_type.address);
}

static void on_free(void *base, size_t size, void *unused)
{
    (void)size, (void)unused;
    note(&hooked_frees, base);
}

static void start_cuda(void)
{
    cuda = load("libcuda.so.1");
    MUST(FROM(cuda, cuInit)(0));
    MUST(FROM(cuda, cuDevicePrimaryCtxRetain)(&context, 0));
    MUST(FROM(cuda, cuCtxSetCurrent)(context));
    MUST(FROM(cuda, cuMemAlloc_v2)((CUdeviceptr *)&early, 2 * MIB));
}

static void start_gpumem(void)
{
    gpumem = load("libgpumem.so.1");
    MUST(FROM(gpumem, gpumem_free_hook_add)(on_free, NULL, 0, NULL));
    CHECK(FROM(gpumem, gpumem_is_intercepting)());
}

static void start_ucx(void)
{
    ucp_params_t parameters = {
        .field_mask = UCP_PARAM_FIELD_FEATURES | UCP_PARAM_FIELD_MT_WORKERS_SHARED,
        .features = UCP_FEATURE_TAG | UCP_FEATURE_RMA,
        .mt_workers_shared = 1,
    };
    ucx = load("libucp.so.0");
    MUST(FROM(ucx, ucp_init_version)(UCP_API_MAJOR, UCP_API_MINOR, &parameters, NULL, &ucp));
    MUST(FROM(ucx, ucm_set_event_handler)(UCM_EVENT_MEM_TYPE_ALLOC | UCM_EVENT_MEM_TYPE_FREE, 0,
                                          on_ucx_event, NULL));
}

static gpumem_stats_t stats(void)
{
    gpumem_stats_t stats;
    MUST(FROM(gpumem, gpumem_get_stats)(&stats, sizeof stats));
    return stats;
}

/* UCX takes memory that its cache lacks for the host's, and would read it with the CPU. */
static void check_is_device_memory_to_ucx(void *ptr, size_t size)
{
    ucs_memory_info_t info;
    ucp_mem_h memory;
    ucp_mem_attr_t attributes = {.field_mask = UCP_MEM_ATTR_FIELD_MEM_TYPE};
    ucp_mem_map_params_t range = {
        .field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH,
        .address = ptr,
        .length = size,
    };
    MUST(FROM(ucx, ucs_memtype_cache_lookup)(ptr, size, &info));
    MUST(FROM(ucx, ucp_mem_map)(ucp, &range, &memory));
    MUST(FROM(ucx, ucp_mem_query)(memory, &attributes));
    CHECK(attributes.mem_type == UCS_MEMORY_TYPE_CUDA);
    MUST(FROM(ucx, ucp_mem_unmap)(ucp, memory));
}

/* Host memory may come to lie at these addresses. An unknown type makes UCX ask the driver. */
static bool ucx_has_forgotten(void *ptr)
{
    ucs_memory_info_t info;
    ucs_status_t status = FROM(ucx, ucs_memtype_cache_lookup)(ptr, 1, &info);
    return status == UCS_ERR_NO_ELEM || (status == UCS_OK && info.type == UCS_MEMORY_TYPE_UNKNOWN);
}

/* A cached ncclMemAlloc block stays mapped, so UCX hears only of its first map and its release. */
static void *allocate(enum allocator allocator, size_t size)
{
    void *ptr;
    ucx_allocations = (struct events){0};
    if (allocator == NCCL) {
        MUST(FROM(gpumem, ncclMemAlloc)(&ptr, size));
    } else {
        MUST(FROM(cuda, cuMemAlloc_v2)((CUdeviceptr *)&ptr, size));
        CHECK(ucx_allocations.count > 0 && ucx_allocations.address == ptr);
    }
    check_is_device_memory_to_ucx(ptr, size);
    return ptr;
}

static void release(enum allocator allocator, void *ptr)
{
    ucx_frees = hooked_frees = (struct events){0};
    if (allocator == NCCL) {
        MUST(FROM(gpumem, ncclMemFree)(ptr));
    } else {
        MUST(FROM(cuda, cuMemFree_v2)((CUdeviceptr)ptr));
        CHECK(ucx_frees.count > 0 && ucx_frees.address == ptr);
    }
    CHECK(hooked_frees.count == 1 && hooked_frees.address == ptr);
}

static void trim(void)
{
    MUST(FROM(gpumem, gpumem_trim)());
    /* After 50 ms a trim leaves a block that a starved background thread is still zeroing. */
    for (int waited = 0; stats().cached_bytes != 0 && waited < 2000; waited += 50) {
        MUST(FROM(gpumem, gpumem_trim)());
    }
    CHECK(stats().cached_bytes + stats().malloc_cached_bytes == 0);
}

static void wait_for_idle_release(void)
{
    for (int waited = 0; stats().cached_bytes + stats().malloc_cached_bytes != 0; waited++) {
        CHECK(waited < PATIENCE_MS);
        usleep(1000);
    }
}

/* The caches serve, and UCX forgets what they then give back, while a live buffer stays known. */
static void reallocate_then(void (*give_back)(void))
{
    void *freed[ALLOCATORS][ROUNDS];
    void *live[ALLOCATORS] = {allocate(PLAIN, sizes[0]), allocate(NCCL, sizes[0])};
    gpumem_stats_t before = stats();
    for (int round = 0; round < ROUNDS; round++) {
        for (enum allocator allocator = 0; allocator < ALLOCATORS; allocator++) {
            freed[allocator][round] = allocate(allocator, sizes[round % COUNT(sizes)]);
            release(allocator, freed[allocator][round]);
        }
        usleep(1000);
    }
    CHECK(stats().hits > before.hits);
    /* Only the preload library turns the cudaMalloc cache on. */
    if (dlopen("libgpumem-preload.so", RTLD_LAZY | RTLD_NOLOAD) != NULL) {
        CHECK(stats().malloc_hits > before.malloc_hits);
    }
    give_back();
    for (enum allocator allocator = 0; allocator < ALLOCATORS; allocator++) {
        /* The statistics may drop a block before another thread has released it. */
        for (int round = 0, waited = 0; round < ROUNDS; round++) {
            while (!ucx_has_forgotten(freed[allocator][round])) {
                CHECK(waited++ < PATIENCE_MS);
                usleep(1000);
            }
        }
    }
    for (enum allocator allocator = 0; allocator < ALLOCATORS; allocator++) {
        check_is_device_memory_to_ucx(live[allocator], sizes[0]);
        release(allocator, live[allocator]);
    }
}

static void *churn(void *index)
{
    unsigned seed = (uintptr_t)index;
    MUST(FROM(cuda, cuCtxSetCurrent)(context));
    for (int round = 0; round < THREAD_ROUNDS; round++) {
        enum allocator allocator = rand_r(&seed) % ALLOCATORS;
        size_t size = sizes[rand_r(&seed) % COUNT(sizes)];
        void *ptr = allocate(allocator, size);
        if (rand_r(&seed) % 16 == 0) {
            MUST(FROM(gpumem, gpumem_trim)());
            check_is_device_memory_to_ucx(ptr, size);
        }
        release(allocator, ptr);
    }
    return NULL;
}

/* A new handler takes UCX's event lock for writing, which every allocation holds for reading. */
static void churn_in_threads(void)
{
    pthread_t threads[THREADS];
    for (uintptr_t i = 0; i < THREADS; i++) {
        MUST(pthread_create(&threads[i], NULL, churn, (void *)i));
    }
    for (int round = 0; round < THREAD_ROUNDS; round++) {
        MUST(FROM(ucx, ucm_set_event_handler)(UCM_EVENT_MEM_TYPE_FREE, 0, on_ucx_event, threads));
        FROM(ucx, ucm_unset_event_handler)(UCM_EVENT_MEM_TYPE_FREE, on_ucx_event, threads);
        usleep(200);
    }
    for (int i = 0; i < THREADS; i++) {
        MUST(pthread_join(threads[i], NULL));
    }
}

int main(int argc, char **argv)
{
    for (int i = 1; i < argc; i++) {
        if (strcmp(argv[i], "cuda") == 0) {
            start_cuda();
        } else if (strcmp(argv[i], "gpumem") == 0) {
            start_gpumem();
        } else {
            CHECK(strcmp(argv[i], "ucx") == 0);
            start_ucx();
        }
    }
    CHECK(cuda != NULL && gpumem != NULL && ucx != NULL);
    check_is_device_memory_to_ucx(early, 2 * MIB);
    release(PLAIN, early);

    reallocate_then(trim);
    reallocate_then(wait_for_idle_release);
    churn_in_threads();
    reallocate_then(trim);
    CHECK(FROM(gpumem, gpumem_is_intercepting)());
    FROM(ucx, ucp_cleanup)(ucp);
    return 0;
}
