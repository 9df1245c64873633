/* Stream-ordered allocation from gpumem's blocks, beside the driver's own pool. */
#include "bench.h"

#include <stdlib.h>

enum { NON_BLOCKING = 1, LARGEST_RANDOM = 64 * 1024 };

static const struct setup with_pool = {"libgpumem.so.1", "GPUMEM_POOL=on", NULL};

struct job {
    size_t size;
    void *stream;
};

static void *stream_with(unsigned flags)
{
    static void *streams[2];
    int (*create)(void **, unsigned) = symbol("cudaStreamCreateWithFlags");
    OK(streams[flags] == NULL ? create(&streams[flags], flags) : 0);
    return streams[flags];
}

static void pair(void *context)
{
    struct job *job = context;
    void *block;
    OK(cuda.malloc_async(&block, job->size, job->stream));
    OK(cuda.free_async(block, job->stream));
}

static void pair_and_wait(void *job)
{
    pair(job);
    OK(cuda.synchronize_context());
}

static double time_pairs(void (*call)(void *), size_t size, void *stream)
{
    double time = time_each(call, &(struct job){size, stream});
    OK(cuda.synchronize_context());
    return time;
}

static double on_non_blocking(size_t size)
{
    return time_pairs(pair, size, stream_with(NON_BLOCKING));
}

static double on_blocking(size_t size)
{
    return time_pairs(pair, size, stream_with(0));
}

static double on_legacy(size_t size)
{
    return time_pairs(pair, size, NULL);
}

static double with_waits(size_t size)
{
    return time_pairs(pair_and_wait, size, stream_with(NON_BLOCKING));
}

static struct {
    void **blocks;
    size_t count;
    void *stream;
    uint64_t random;
} crowd;

static size_t below(size_t bound)
{
    crowd.random = crowd.random * 6364136223846793005u + 1442695040888963407u;
    return (crowd.random >> 33) % bound;
}

static void replace_one(void *unused)
{
    (void)unused;
    void **block = &crowd.blocks[below(crowd.count)];
    OK(cuda.free_async(*block, crowd.stream));
    OK(cuda.malloc_async(block, 1 + below(LARGEST_RANDOM), crowd.stream));
}

/* The counts rise, so each case adds to the last. Replacing them all first makes the holes. */
static double among_live_blocks(size_t count)
{
    if (crowd.count < count) {
        crowd.stream = stream_with(NON_BLOCKING);
        crowd.blocks = realloc(crowd.blocks, count * sizeof *crowd.blocks);
        while (crowd.count < count) {
            OK(cuda.malloc_async(&crowd.blocks[crowd.count++], 1 + below(LARGEST_RANDOM), crowd.stream));
        }
        for (size_t i = 0; i < count; i++) {
            replace_one(NULL);
        }
    }
    return time_each(replace_one, NULL);
}

/* With no MPI loaded, the default leaves these calls to the driver and only follows them. */
#define SUBJECTS(measure)                                           \
    .subjects = {{"stock", "the driver", &without_gpumem, measure}, \
                 {"gpumem", "GPUMEM_POOL=on", &with_pool, measure}, \
                 {"gpumem", "preloaded, no MPI", &with_preload_cache, measure}}

#define PAIRS(place, id, text, measure)                                                            \
    BENCHMARK(measure, .order = place, .name = id, .unit = "ns", .argument_unit = "bytes",         \
              .title = "cudaMallocAsync + cudaFreeAsync " text, .arguments = {4 * KIB, 16 * MIB}, \
              SUBJECTS(measure))

PAIRS(45, "pool-pair", "on a non-blocking stream", on_non_blocking)
PAIRS(46, "pool-blocking", "on a blocking stream", on_blocking)
PAIRS(47, "pool-legacy", "on the legacy stream", on_legacy)
PAIRS(48, "pool-waiting", "+ cudaDeviceSynchronize", with_waits)

BENCHMARK(crowd, .order = 49, .name = "pool-crowd", .unit = "ns", .argument_unit = "blocks",
          .title = "cudaFreeAsync + cudaMallocAsync among live blocks of 1 B to 64 KiB",
          .arguments = {1000, 100000}, .fresh_workers = true, SUBJECTS(among_live_blocks))

static void random_pair(void *context)
{
    struct job *largest = context;
    pair(&(struct job){1 + below(largest->size), largest->stream});
}

static double with_changing_sizes(size_t largest)
{
    return time_pairs(random_pair, largest, stream_with(NON_BLOCKING));
}

BENCHMARK(changing, .order = 50, .name = "pool-changing", .unit = "ns", .argument_unit = "bytes",
          .title = "cudaMallocAsync + cudaFreeAsync of random sizes, up to a largest",
          .arguments = {128 * MIB, 1024 * MIB}, SUBJECTS(with_changing_sizes))
