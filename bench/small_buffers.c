/* The range allocator, the heap and the shadow pool. */
#include "bench.h"

#include <stdlib.h>

#include <gpumem/heap.h>
#include <gpumem/shadow_pool.h>
#include <gpumem/space.h>

enum { FEW_RANGES = 1000, LIVE_BUFFERS = 1000 };

static size_t random_below(size_t bound)
{
    static uint64_t state = 1;
    state = state * 6364136223846793005u + 1442695040888963407u;
    return (state >> 32) * bound >> 32;
}

struct range {
    int64_t offset;
    int64_t size;
};

struct scene {
    __typeof__(&gpumem_space_alloc) alloc;
    __typeof__(&gpumem_space_free) free;
    gpumem_space_t *space;
    size_t count;
    struct range *ranges;
    size_t next;
};

/* Frees a random range and allocates one of a random size: first fit stays fragmented for good. */
static void replace_range(void *context)
{
    struct scene *scene = context;
    struct range *range = &scene->ranges[scene->next];
    /* The benchmark's own table is no part of the cost. */
    scene->next = random_below(scene->count);
    __builtin_prefetch(&scene->ranges[scene->next]);
    OK(scene->free(scene->space, range->offset, range->size));
    range->size = 1 + random_below(64 * KIB);
    OK(scene->alloc(scene->space, range->size, 1, &range->offset));
}

static void fragment(struct scene *scene)
{
    scene->ranges = calloc(scene->count, sizeof *scene->ranges);
    for (struct range *range = scene->ranges; range < scene->ranges + scene->count; range++) {
        range->size = 1 + random_below(64 * KIB);
        OK(scene->alloc(scene->space, range->size, 1, &range->offset));
    }
    for (size_t i = 0; i < 3 * scene->count; i++) {
        replace_range(scene);
    }
}

/* Each 256 bytes begin with a range of 64, and have a hole of 100 in which no such range fits. */
static void misalign(struct scene *scene)
{
    int64_t offset;
    OK(scene->alloc(scene->space, scene->count * 256, 64, &offset));
    for (size_t i = 0; i < scene->count; i++) {
        OK(scene->free(scene->space, i * 256 + 65, 100));
    }
}

static void replace_aligned_range(void *context)
{
    struct scene *scene = context;
    int64_t offset;
    OK(scene->free(scene->space, random_below(scene->count) * 256, 64));
    OK(scene->alloc(scene->space, 64, 64, &offset));
}

static double time_space(size_t count, void (*prepare)(struct scene *), void (*step)(void *))
{
    struct scene scene = {LOOK_UP(gpumem_space_alloc), LOOK_UP(gpumem_space_free), .count = count};
    OK(LOOK_UP(gpumem_space_create)(&scene.space, INT64_MAX));
    prepare(&scene);
    double time = time_each(step, &scene);
    LOOK_UP(gpumem_space_destroy)(scene.space);
    free(scene.ranges);
    return time;
}

static double fragmented(size_t count)
{
    return time_space(count, fragment, replace_range);
}

static double few_fragmented(size_t unused)
{
    (void)unused;
    return fragmented(FEW_RANGES);
}

static double misaligned(size_t count)
{
    return time_space(count, misalign, replace_aligned_range);
}

static double few_misaligned(size_t unused)
{
    (void)unused;
    return misaligned(FEW_RANGES);
}

/* NCCL does not export its range allocator, so the baseline is a small space. */
BENCHMARK(space_random, .order = 70, .name = "space-random",
          .title = "free + allocate among ranges of random sizes", .unit = "ns",
          .argument_unit = "ranges", .arguments = {100000}, .quick_argument = 2000,
          .subjects = {{"floor", "gpumem_space with 1,000 ranges", &with_gpumem, few_fragmented},
                       {"gpumem", "gpumem_space", &with_gpumem, fragmented}})

BENCHMARK(space_misaligned, .order = 71, .name = "space-misaligned",
          .title = "free + allocate among holes that are long enough but misaligned", .unit = "ns",
          .argument_unit = "holes", .arguments = {100000}, .quick_argument = 2000,
          .subjects = {{"floor", "gpumem_space with 1,000 holes", &with_gpumem, few_misaligned},
                       {"gpumem", "gpumem_space", &with_gpumem, misaligned}})

struct pair {
    size_t size;
    int (*stock_alloc)(void **, size_t);
    int (*stock_free)(void *);
    int (*memset_async)(void *, int, size_t, void *);
    __typeof__(&gpumem_heap_alloc) heap_alloc;
    __typeof__(&gpumem_heap_free) heap_free;
    __typeof__(&gpumem_shadow_pool_alloc) pool_alloc;
    __typeof__(&gpumem_shadow_pool_free) pool_free;
    gpumem_heap_t *heap;
    gpumem_shadow_pool_t *pool;
};

static void stock_pair(void *context)
{
    struct pair *pair = context;
    void *buffer;
    OK(pair->stock_alloc(&buffer, pair->size));
    OK(pair->stock_free(buffer));
}

static double stock_nccl(size_t size)
{
    struct pair pair = {size, .stock_alloc = nccl_symbol("pncclMemAlloc"),
                        .stock_free = nccl_symbol("pncclMemFree")};
    return pair.stock_alloc == NULL ? NAN : time_each(stock_pair, &pair);
}

static void heap_pair(void *context)
{
    struct pair *pair = context;
    void *buffer;
    OK(pair->heap_alloc(pair->heap, pair->size, 0, &buffer));
    OK(pair->heap_free(pair->heap, buffer));
}

static double time_heap(size_t size, bool with_holes)
{
    struct pair pair = {size, .heap_alloc = LOOK_UP(gpumem_heap_alloc),
                        .heap_free = LOOK_UP(gpumem_heap_free)};
    void *buffers[2 * LIVE_BUFFERS];
    size_t count = with_holes ? 2 * LIVE_BUFFERS : LIVE_BUFFERS;
    OK(LOOK_UP(gpumem_heap_create)(&pair.heap, (count + 1) * size));
    for (size_t i = 0; i < count; i++) {
        OK(pair.heap_alloc(pair.heap, size, 0, &buffers[i]));
    }
    for (size_t i = 0; with_holes && i < count; i += 2) {
        OK(pair.heap_free(pair.heap, buffers[i]));
    }
    double time = time_each(heap_pair, &pair);
    OK(LOOK_UP(gpumem_heap_destroy)(pair.heap));
    OK(LOOK_UP(gpumem_trim)());
    return time;
}

static double packed_heap(size_t size)
{
    return time_heap(size, false);
}

static double heap_with_holes(size_t size)
{
    return time_heap(size, true);
}

BENCHMARK(heap, .order = 72, .name = "heap", .title = "allocate + free beside 1,000 heap buffers",
          .unit = "ns", .argument_unit = "bytes", .arguments = {4 * KIB},
          .subjects = {{"stock", "ncclMemAlloc", &without_gpumem, stock_nccl},
                       {"gpumem", "gpumem_heap, packed", &with_gpumem, packed_heap},
                       {"gpumem", "gpumem_heap, among 1,000 holes", &with_gpumem, heap_with_holes}})

static void zeroed_pair(void *context)
{
    struct pair *pair = context;
    void *device;
    void *volatile host = calloc(1, pair->size);
    OK(cuda.malloc_async(&device, pair->size, NULL));
    OK(pair->memset_async(device, 0, pair->size, NULL));
    OK(cuda.free_async(device, NULL));
    free(host);
}

static double stock_zeroed(size_t size)
{
    struct pair pair = {size, .memset_async = symbol("cudaMemsetAsync")};
    double time = time_each(zeroed_pair, &pair);
    OK(cuda.synchronize_context());
    return time;
}

static void shadow_pair(void *context)
{
    struct pair *pair = context;
    void *device;
    OK(pair->pool_alloc(pair->pool, pair->size, &device, NULL, NULL));
    OK(pair->pool_free(pair->pool, device, NULL));
}

static double shadow_pool(size_t size)
{
    struct pair pair = {size, .pool_alloc = LOOK_UP(gpumem_shadow_pool_alloc),
                        .pool_free = LOOK_UP(gpumem_shadow_pool_free)};
    void *neighbour;
    OK(LOOK_UP(gpumem_shadow_pool_create)(&pair.pool));
    OK(pair.pool_alloc(pair.pool, size, &neighbour, NULL, NULL));
    double time = time_each(shadow_pair, &pair);
    OK(LOOK_UP(gpumem_shadow_pool_destroy)(pair.pool));
    return time;
}

BENCHMARK(shadow_pool, .order = 73, .name = "shadow-pool",
          .title = "allocate + free a zeroed object and its twin, beside a live one", .unit = "ns",
          .argument_unit = "bytes", .arguments = {256, 64 * KIB},
          .subjects = {{"stock", "cudaMallocAsync, memset, calloc", &without_gpumem, stock_zeroed},
                       {"gpumem", "gpumem_shadow_pool", &with_gpumem, shadow_pool}})
