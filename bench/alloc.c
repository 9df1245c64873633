/* Allocation: every allocator goes through the same timing code. */
#include "bench.h"

#include <stdio.h>

#include <gpumem/gpumem.h>

enum { MAX_BURST = 32 };
static const size_t BURST_BYTES = 2 * GIB;
/* Long enough for gpumem's thread to go back to sleep, so that waking it is part of the cost. */
static const double PAUSE_NS = 200e3;
/* A longer pause leaves a colder core, so every subject waits as long as zeroing could take. */
static const double ZEROED_BYTES_PER_NS = 2000;
static const double CLEANING_LIMIT_NS = 20e9;

static const struct setup without_zeroing = {"libgpumem.so.1", "GPUMEM_ZERO=off", NULL};

struct allocator {
    int (*alloc)(void **, size_t);
    /* One of these two. */
    int (*free)(void *);
    int (*sized_free)(void *, size_t);
    /* For gpumem's block cache alone. */
    __typeof__(&gpumem_get_stats) get_stats;
    __typeof__(&gpumem_trim) trim;
};

struct job {
    struct allocator allocator;
    size_t size;
    size_t pairs;
};

static struct allocator stock(void)
{
    return (struct allocator){.alloc = nccl_symbol("pncclMemAlloc"),
                              .free = nccl_symbol("pncclMemFree")};
}

static struct allocator gpumem(void)
{
    return (struct allocator){.alloc = symbol("ncclMemAlloc"),
                              .free = symbol("ncclMemFree"),
                              .get_stats = LOOK_UP(gpumem_get_stats),
                              .trim = LOOK_UP(gpumem_trim)};
}

static int alloc_on_stream(void **pointer, size_t size)
{
    return cuda.malloc_async(pointer, size, NULL);
}

static int free_on_stream(void *pointer)
{
    return cuda.free_async(pointer, NULL);
}

static struct allocator stream_ordered(void)
{
    return (struct allocator){.alloc = alloc_on_stream, .free = free_on_stream};
}

static struct allocator plain(void)
{
    return (struct allocator){.alloc = cuda.malloc, .free = cuda.free};
}

static struct allocator peer(void)
{
    return (struct allocator){.alloc = symbol("peer_alloc"), .sized_free = symbol("peer_free")};
}

static void *take(const struct job *job)
{
    void *block;
    OK(job->allocator.alloc(&block, job->size));
    return block;
}

static void give_back(const struct job *job, void *block)
{
    const struct allocator *allocator = &job->allocator;
    OK(allocator->free != NULL ? allocator->free(block) : allocator->sized_free(block, job->size));
}

static void pair(void *job)
{
    give_back(job, take(job));
}

static gpumem_stats_t stats(const struct job *job)
{
    gpumem_stats_t stats = {0};
    if (job->allocator.get_stats != NULL) {
        OK(job->allocator.get_stats(&stats, sizeof stats));
    }
    return stats;
}

/* Spins, since a sleep would add the cost of a cold core to whatever is timed next. */
static void settle(const struct job *job)
{
    double limit = now() + CLEANING_LIMIT_NS;
    double pause = PAUSE_NS + job->pairs * job->size / ZEROED_BYTES_PER_NS;
    do {
        double end = now() + pause;
        while (now() < end) {
        }
        if (end > limit) {
            fail("freed blocks do not become clean");
        }
    } while (stats(job).pending_bytes != 0);
}

static void empty_cache(const struct job *job)
{
    settle(job);
    if (job->allocator.trim != NULL) {
        OK(job->allocator.trim());
    }
}

static double time_pairs(void *context)
{
    struct job *job = context;
    settle(job);
    double start = now();
    for (size_t i = 0; i < job->pairs; i++) {
        pair(job);
    }
    return since(start) / job->pairs;
}

static double time_with_clean_blocks(struct job *job)
{
    void *blocks[MAX_BURST];
    /* A cache keeps a block only once its size has been asked for again. */
    for (int round = 0; round < 2; round++) {
        for (size_t i = 0; i < job->pairs; i++) {
            blocks[i] = take(job);
        }
        for (size_t i = 0; i < job->pairs; i++) {
            give_back(job, blocks[i]);
        }
    }
    uint64_t misses = stats(job).misses;
    double time = median_sample(time_pairs, job);
    if (stats(job).misses != misses) {
        fputs("gpumem-bench: the cache missed, so there is no warm figure\n", stderr);
        return NAN;
    }
    return time;
}

static double warm(struct job *job)
{
    job->pairs = 1;
    return time_with_clean_blocks(job);
}

static double burst(struct job *job)
{
    job->pairs = BURST_BYTES / job->size < MAX_BURST ? BURST_BYTES / job->size : MAX_BURST;
    return time_with_clean_blocks(job);
}

static double time_first_alloc(void *job)
{
    empty_cache(job);
    double start = now();
    void *block = take(job);
    double time = since(start);
    give_back(job, block);
    return time;
}

static double cold(struct job *job)
{
    return median_sample(time_first_alloc, job);
}

/* A mean, since the few calls that miss the cache are the cost here. */
static double loop(struct job *job)
{
    for (double end = now() + SAMPLE_NS; now() < end;) {
        pair(job);
    }
    size_t pairs = 0;
    double start = now();
    for (; now() < start + 2 * SAMPLE_NS; pairs += 8) {
        for (int i = 0; i < 8; i++) {
            pair(job);
        }
    }
    return since(start) / pairs;
}

static double steady(struct job *job)
{
    /* A neighbour keeps the page that small buffers share, as in any real program. */
    struct job small = {job->allocator, 512, 0};
    void *neighbour = take(&small);
    double time = time_each(pair, job);
    give_back(&small, neighbour);
    return time;
}

static double measure(double (*method)(struct job *), struct allocator allocator, size_t size)
{
    if (allocator.alloc == NULL) {
        return NAN;
    }
    struct job job = {allocator, size, 0};
    double time = method(&job);
    /* The next subject gets an idle GPU. */
    empty_cache(&job);
    OK(cuda.synchronize_context());
    return time;
}

#define MEASURE(method, allocator)                                                                 \
    static double method##_##allocator(size_t size)                                                \
    {                                                                                              \
        return measure(method, allocator(), size);                                                 \
    }

#define PAIR_BENCHMARK(method, place, text)                                                        \
    MEASURE(method, stock)                                                                         \
    MEASURE(method, gpumem)                                                                        \
    MEASURE(method, stream_ordered)                                                                \
    MEASURE(method, peer)                                                                          \
    BENCHMARK(method, .order = place, .name = "alloc-" #method, .title = text, .unit = "ns",       \
              .argument_unit = "bytes", .arguments = {2 * MIB, 64 * MIB, GIB},                     \
              .subjects = {{"stock", "pncclMemAlloc", &without_gpumem, method##_stock},            \
                           {"gpumem", "ncclMemAlloc", &with_gpumem, method##_gpumem},              \
                           {"gpumem", "ncclMemAlloc, GPUMEM_ZERO=off", &without_zeroing,           \
                            method##_gpumem},                                                      \
                           {"peer", "cudaMallocAsync", &without_gpumem, method##_stream_ordered}}, \
              .measure_peer = method##_peer)

PAIR_BENCHMARK(warm, 10, "one allocate + free after a pause, the cached block already clean")
PAIR_BENCHMARK(burst, 11, "up to 32 allocate + free in a row, as many blocks already clean")
PAIR_BENCHMARK(loop, 12, "allocate + free back to back, where cleaning is the limit; a mean")

/* UCX cannot be unloaded, so it gets workers of its own. */
#define UCX_TRANSPORTS "UCX_TLS=self,cuda_copy,cuda_ipc"
static const struct setup with_ucx = {.setting = UCX_TRANSPORTS};
static const struct setup with_gpumem_and_ucx = {"libgpumem.so.1", UCX_TRANSPORTS, NULL};

static double warm_stock_beside_ucx(size_t size)
{
    return start_ucx() ? warm_stock(size) : NAN;
}

static double warm_gpumem_beside_ucx(size_t size)
{
    return start_ucx() ? warm_gpumem(size) : NAN;
}

BENCHMARK(ucx, .order = 14, .name = "alloc-ucx", .title = "as alloc-warm, after ucp_init",
          .unit = "ns", .argument_unit = "bytes", .arguments = {2 * MIB, 64 * MIB, GIB},
          .subjects = {{"stock", "pncclMemAlloc", &with_ucx, warm_stock_beside_ucx},
                       {"gpumem", "ncclMemAlloc", &with_gpumem_and_ucx, warm_gpumem_beside_ucx},
                       {"gpumem", "ncclMemAlloc, without UCX", &with_gpumem, warm_gpumem}})

MEASURE(cold, stock)
MEASURE(cold, gpumem)
BENCHMARK(cold, .order = 13, .name = "alloc-cold", .title = "one allocation with an empty cache",
          .unit = "ns", .argument_unit = "bytes", .arguments = {2 * MIB, 64 * MIB, GIB},
          .subjects = {{"stock", "pncclMemAlloc", &without_gpumem, cold_stock},
                       {"gpumem", "ncclMemAlloc", &with_gpumem, cold_gpumem}})

static void synchronize(void *unused)
{
    (void)unused;
    OK(cuda.synchronize_context());
}

static double idle_synchronize(size_t size)
{
    (void)size;
    return time_each(synchronize, NULL);
}

MEASURE(steady, plain)
MEASURE(steady, stream_ordered)
MEASURE(steady, peer)
BENCHMARK(malloc, .order = 20, .name = "cuda-malloc", .title = "cudaMalloc + cudaFree",
          .unit = "ns", .argument_unit = "bytes", .arguments = {64 * KIB, 2 * MIB, 64 * MIB, GIB},
          .subjects = {{"stock", "cudaMalloc", &without_gpumem, steady_plain},
                       {"gpumem", "cudaMalloc, tracked but not cached", &with_gpumem, steady_plain},
                       {"gpumem", "cudaMalloc, preload cache", &with_preload_cache, steady_plain},
                       {"floor", "idle cuCtxSynchronize", &without_gpumem, idle_synchronize},
                       {"peer", "cudaMallocAsync", &without_gpumem, steady_stream_ordered}},
          .measure_peer = steady_peer, .headline = 2)
