/* The preload library's cudaMalloc cache, and what bounds it. BENCH_OTHER_PRELOAD may name another
 * library to measure beside it, and BENCH_OTHER_SETTING one NAME=value for that library alone. */
#include "bench.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { THREADS = 8, EVENT_DISABLE_TIMING = 2, NOT_READY = 600 };

static const struct setup without_waiting = {"libgpumem-preload.so", "GPUMEM_MALLOC_WAIT=off", NULL};
static struct setup other_preload;

struct job {
    void (*call)(void *job);
    size_t size;
    int (*peer_alloc)(void **, size_t);
    int (*peer_free)(void *, size_t);
};

static void plain_pair(void *job)
{
    void *block;
    OK(cuda.malloc(&block, ((struct job *)job)->size));
    OK(cuda.free(block));
}

static void stream_ordered_pair(void *job)
{
    void *block;
    OK(cuda.malloc_async(&block, ((struct job *)job)->size, NULL));
    OK(cuda.free_async(block, NULL));
}

static void peer_pair(void *context)
{
    struct job *job = context;
    void *block;
    OK(job->peer_alloc(&block, job->size));
    OK(job->peer_free(block, job->size));
}

static void synchronize(void *unused)
{
    (void)unused;
    OK(cuda.synchronize_context());
}

static double alone(struct job job)
{
    double time = time_each(job.call, &job);
    synchronize(NULL);
    return time;
}

struct crowd {
    struct job job;
    atomic_bool is_over;
    atomic_long calls;
};

static void *join_in(void *context)
{
    enum { BATCH = 64 };
    struct crowd *crowd = context;
    int (*set_device)(int) = symbol("cudaSetDevice");
    OK(set_device(0));
    while (!crowd->is_over) {
        /* Counting each quick call would add contention, and a batch of slow ones is too coarse. */
        double start = now();
        crowd->job.call(&crowd->job);
        int calls = now() - start < SAMPLE_NS / 1000 ? BATCH : 1;
        for (int i = 1; i < calls; i++) {
            crowd->job.call(&crowd->job);
        }
        crowd->calls += calls;
    }
    return NULL;
}

/* Counted over an interval, since a median would hide the threads that a lock starves. */
static double together(struct job job)
{
    struct crowd crowd = {.job = job};
    pthread_t threads[THREADS];
    for (int i = 0; i < THREADS; i++) {
        OK(pthread_create(&threads[i], NULL, join_in, &crowd));
    }
    while (crowd.calls < 4 * THREADS) {
        usleep(1000);
    }
    usleep(SAMPLE_NS / 1000);
    long before = crowd.calls;
    double start = now();
    do {
        usleep(2 * SAMPLE_NS / 1000);
    } while (crowd.calls < before + THREADS);
    double time = since(start) * THREADS / (crowd.calls - before);
    crowd.is_over = true;
    for (int i = 0; i < THREADS; i++) {
        OK(pthread_join(threads[i], NULL));
    }
    synchronize(NULL);
    return time;
}

#define MEASURE(method, what)                                                                      \
    static double method##_##what(size_t size)                                                     \
    {                                                                                              \
        return method((struct job){what, size, dlsym(RTLD_DEFAULT, "peer_alloc"),                  \
                                   dlsym(RTLD_DEFAULT, "peer_free")});                             \
    }

#define PAIR_BENCHMARK(method, place, id, text, ...)                                               \
    MEASURE(method, plain_pair)                                                                    \
    MEASURE(method, stream_ordered_pair)                                                           \
    MEASURE(method, peer_pair)                                                                     \
    MEASURE(method, synchronize)                                                                   \
    static struct benchmark method##_benchmark = {                                                 \
        .order = place,                                                                            \
        .name = id,                                                                                \
        .title = text,                                                                             \
        .unit = "ns",                                                                              \
        .argument_unit = "bytes",                                                                  \
        .arguments = {__VA_ARGS__},                                                                \
        .subjects = {{"stock", "cudaMalloc", &without_gpumem, method##_plain_pair},                \
                     {"gpumem", "preloaded", &with_preload_cache, method##_plain_pair},            \
                     {"gpumem", "preloaded, GPUMEM_MALLOC_WAIT=off", &without_waiting,             \
                      method##_plain_pair},                                                        \
                     {"floor", "idle cuCtxSynchronize", &without_gpumem, method##_synchronize},    \
                     {"peer", "cudaMallocAsync", &without_gpumem, method##_stream_ordered_pair}},  \
        .measure_peer = method##_peer_pair};

PAIR_BENCHMARK(alone, 21, "preload-pair", "warm cudaMalloc + cudaFree", 2 * MIB, 64 * MIB, GIB)
PAIR_BENCHMARK(together, 22, "preload-threads", "the same on 8 threads: each thread's time, a mean",
               2 * MIB, 64 * MIB, GIB)

static void add_with_other_preload(struct benchmark *benchmark)
{
    struct subject *end = benchmark->subjects;
    while (end->name != NULL) {
        end++;
    }
    if (other_preload.preload != NULL) {
        *end = (struct subject){"peer", basename(other_preload.preload), &other_preload,
                                benchmark->subjects[0].measure};
    }
    add_benchmark(benchmark);
}

__attribute__((constructor)) static void add_pair_benchmarks(void)
{
    other_preload.preload = getenv("BENCH_OTHER_PRELOAD");
    other_preload.setting = getenv("BENCH_OTHER_SETTING");
    add_with_other_preload(&alone_benchmark);
    add_with_other_preload(&together_benchmark);
}

/* A core's speed can change by half within a second, so a ratio this close to 1 needs both sides
 * on one core, in short turns. */
static double percent_in_one_turn(void *job)
{
    enum { CALLS = 32 };
    double start = now();
    for (int i = 0; i < CALLS; i++) {
        plain_pair(job);
    }
    double pairs = since(start);
    start = now();
    for (int i = 0; i < CALLS; i++) {
        synchronize(NULL);
    }
    return 100 * pairs / since(start);
}

static double percent_of_a_wait(size_t size)
{
    return median_sample(percent_in_one_turn, &(struct job){.size = size});
}

BENCHMARK(ratio, .order = 23, .name = "preload-wait",
          .title = "a warm pair against one idle cuCtxSynchronize in the same process", .unit = "%",
          .argument_unit = "bytes", .arguments = {2 * MIB},
          .subjects = {{"stock", "cudaMalloc", &without_gpumem, percent_of_a_wait},
                       {"gpumem", "preloaded", &with_preload_cache, percent_of_a_wait},
                       {"gpumem", "preloaded, GPUMEM_MALLOC_WAIT=off", &without_waiting,
                        percent_of_a_wait}})

/* The parts of a waiting pair that are not gpumem's, and the other ways to see an idle context. */

static struct {
    int (*get_current)(void **);
    int (*synchronize)(void *);
    int (*record)(void *, void *);
    int (*query)(void *);
    void *context;
    void *event;
} driver;

static void get_current(void *unused)
{
    (void)unused;
    OK(driver.get_current(&driver.context));
}

static void synchronize_named(void *unused)
{
    (void)unused;
    OK(driver.synchronize(driver.context));
}

static void record_and_query(void *unused)
{
    (void)unused;
    OK(driver.record(driver.context, driver.event));
    while (driver.query(driver.event) == NOT_READY) {
    }
}

static void look_up_driver(void)
{
    if (driver.event == NULL) {
        int (*create_event)(void **, unsigned) = symbol("cuEventCreate");
        driver.get_current = symbol("cuCtxGetCurrent");
        driver.synchronize = dlsym(RTLD_DEFAULT, "cuCtxSynchronize_v2");
        driver.record = dlsym(RTLD_DEFAULT, "cuCtxRecordEvent");
        driver.query = symbol("cuEventQuery");
        get_current(NULL);
        OK(create_event(&driver.event, EVENT_DISABLE_TIMING));
    }
}

#define FLOOR(call, needed)                                                                        \
    static double time_##call(size_t threads)                                                      \
    {                                                                                              \
        (void)threads;                                                                             \
        look_up_driver();                                                                          \
        return driver.needed == NULL ? NAN : time_each(call, NULL);                                \
    }

FLOOR(get_current, get_current)
FLOOR(synchronize_named, synchronize)
FLOOR(record_and_query, record)

static double empty_pair(size_t threads)
{
    (void)threads;
    return alone_plain_pair(0);
}

BENCHMARK(floors, .order = 24, .name = "preload-floors", .title = "what a waiting pair must pay for",
          .unit = "ns", .argument_unit = "threads", .arguments = {1},
          .subjects = {{"stock", "idle cuCtxSynchronize", &without_gpumem, alone_synchronize},
                       {"floor", "idle cuCtxSynchronize_v2", &without_gpumem, time_synchronize_named},
                       {"floor", "cuCtxRecordEvent + cuEventQuery", &without_gpumem,
                        time_record_and_query},
                       {"floor", "cuCtxGetCurrent", &without_gpumem, time_get_current},
                       {"floor", "a pair of 0 bytes: the runtime's own cost", &without_gpumem,
                        empty_pair},
                       {"gpumem", "a pair of 0 bytes, preloaded", &with_preload_cache, empty_pair}})
