/* Pointer queries: across threads, and as the number of live allocations grows. */
#include "bench.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include <gpumem/mpl_gpu.h>

enum { WORKING_SET = 1024, MAX_THREADS = 8, MAX_LIVE = 100000, SMALL_BYTES = 512 };

struct sweep {
    void (*query_all)(void *sweep);
    void *function;
    char **pointers;
    size_t count;
};

static void query_runtime(void *context)
{
    const struct sweep sweep = *(struct sweep *)context;
    __typeof__(cuda.get_attributes) query = sweep.function;
    uint64_t attributes[16];
    for (size_t i = 0; i < sweep.count; i++) {
        OK(query(attributes, sweep.pointers[i]));
    }
}

static void query_mpl(void *context)
{
    const struct sweep sweep = *(struct sweep *)context;
    __typeof__(&MPL_gpu_query_pointer_attr) query = sweep.function;
    MPL_pointer_attr_t attributes;
    for (size_t i = 0; i < sweep.count; i++) {
        OK(query(sweep.pointers[i], &attributes));
    }
}

static int answer_nothing(const void *pointer, MPL_pointer_attr_t *attributes)
{
    (void)pointer;
    (void)attributes;
    return 0;
}

static struct sweep stock(void)
{
    return (struct sweep){.query_all = query_runtime, .function = cuda.get_attributes};
}

static struct sweep gpumem(void)
{
    return (struct sweep){.query_all = query_mpl, .function = symbol("MPL_gpu_query_pointer_attr")};
}

static struct sweep empty(void)
{
    return (struct sweep){.query_all = query_mpl, .function = answer_nothing};
}

static void shuffle(char **pointers, size_t count)
{
    unsigned seed = 1;
    for (size_t i = count - 1; i > 0; i--) {
        size_t other = rand_r(&seed) % (i + 1);
        char *moved = pointers[other];
        pointers[other] = pointers[i];
        pointers[i] = moved;
    }
}

/* Half on the heap and half on the device, each inside its own buffer of 512 bytes to 4 MiB. */
static char **mixed_pointers(void)
{
    static char *pointers[WORKING_SET];
    if (pointers[0] != NULL) {
        return pointers;
    }
    for (size_t i = 0; i < WORKING_SET; i += 2) {
        size_t size = (size_t)SMALL_BYTES << (i / 2 % 14);
        void *host = malloc(size);
        void *device;
        OK(host == NULL);
        OK(cuda.malloc(&device, size));
        pointers[i] = (char *)host + size / 2;
        pointers[i + 1] = (char *)device + size / 2;
    }
    shuffle(pointers, WORKING_SET);
    return pointers;
}

struct race {
    struct sweep sweep;
    size_t threads;
    atomic_size_t started;
    atomic_size_t finished;
    double times[MAX_THREADS];
};

/* Each thread queries from before the first starts timing until the last has stopped. */
static void *run_racer(void *context)
{
    struct race *race = context;
    int (*cudaSetDevice)(int) = symbol("cudaSetDevice");
    OK(cudaSetDevice(0));
    size_t index = race->started++;
    while (race->started < race->threads) {
        race->sweep.query_all(&race->sweep);
    }
    race->times[index] = time_each(race->sweep.query_all, &race->sweep) / race->sweep.count;
    race->finished++;
    while (race->finished < race->threads) {
        race->sweep.query_all(&race->sweep);
    }
    return NULL;
}

static double mixed(struct sweep sweep, size_t threads)
{
    sweep.pointers = mixed_pointers();
    sweep.count = WORKING_SET;
    struct race race = {.sweep = sweep, .threads = threads};
    pthread_t racers[MAX_THREADS];
    for (size_t i = 1; i < threads; i++) {
        OK(pthread_create(&racers[i], NULL, run_racer, &race));
    }
    run_racer(&race);
    for (size_t i = 1; i < threads; i++) {
        OK(pthread_join(racers[i], NULL));
    }
    return median(race.times, threads);
}

static char *live[MAX_LIVE];
static size_t live_count;
static double resident_growth;

static double resident_bytes(void)
{
    size_t pages;
    FILE *statm = fopen("/proc/self/statm", "r");
    if (statm == NULL || fscanf(statm, "%*u %zu", &pages) != 1) {
        fail("cannot read /proc/self/statm");
    }
    fclose(statm);
    return (double)pages * sysconf(_SC_PAGESIZE);
}

/* The allocations stay, so the benchmarks that use them come last, the smaller count first.
 * They need fresh workers: heap that was freed earlier would hide the growth. */
static void grow_to(size_t count)
{
    if (live_count >= count) {
        return;
    }
    double before = resident_bytes();
    for (; live_count < count; live_count++) {
        OK(cuda.malloc((void **)&live[live_count], SMALL_BYTES));
    }
    resident_growth += resident_bytes() - before;
    shuffle(live, live_count);
}

static double among(struct sweep sweep, size_t count, size_t queried)
{
    grow_to(count);
    sweep.pointers = live;
    sweep.count = queried;
    return time_each(sweep.query_all, &sweep) / queried;
}

static double mixed_stock(size_t threads)
{
    return mixed(stock(), threads);
}

static double mixed_gpumem(size_t threads)
{
    return mixed(gpumem(), threads);
}

static double mixed_empty(size_t threads)
{
    return mixed(empty(), threads);
}

static double all_stock(size_t count)
{
    return among(stock(), count, count);
}

static double all_gpumem(size_t count)
{
    return among(gpumem(), count, count);
}

static double some_gpumem(size_t count)
{
    return among(gpumem(), count, 1000);
}

static double host_bytes(size_t count)
{
    grow_to(count);
    return resident_growth / live_count;
}

BENCHMARK(query, .order = 30, .name = "query",
          .title = "one query, over 1,024 mixed host and device pointers", .unit = "ns",
          .argument_unit = "threads", .arguments = {1, MAX_THREADS},
          .subjects = {{"stock", "cudaPointerGetAttributes", &without_gpumem, mixed_stock},
                       {"gpumem", "MPL_gpu_query_pointer_attr", &with_gpumem, mixed_gpumem},
                       {"floor", "an empty function", &without_gpumem, mixed_empty}})

BENCHMARK(scale, .order = 90, .name = "query-scale", .fresh_workers = true,
          .title = "one query, over live 512-byte allocations in random order", .unit = "ns",
          .argument_unit = "allocations", .arguments = {1000, MAX_LIVE},
          .subjects = {{"stock", "cudaPointerGetAttributes, all", &without_gpumem, all_stock},
                       {"gpumem", "MPL_gpu_query_pointer_attr, all", &with_gpumem, all_gpumem},
                       {"gpumem", "MPL_gpu_query_pointer_attr, 1,000 of them", &with_gpumem,
                        some_gpumem}})

BENCHMARK(memory, .order = 91, .name = "query-memory",
          .title = "resident host memory for each allocation; the difference is gpumem's",
          .unit = "bytes", .argument_unit = "allocations", .arguments = {MAX_LIVE},
          .quick_argument = 1000,
          .subjects = {{"stock", "the driver", &without_gpumem, host_bytes},
                       {"gpumem", "the driver and gpumem", &with_gpumem, host_bytes}})
