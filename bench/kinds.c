/* Pinned and managed memory under the preload library's cache. */
#include "bench.h"

#include <dlfcn.h>
#include <sched.h>
#include <string.h>

enum { ATTACH_GLOBAL = 1, THREADS = 256 };

static struct {
    int (*malloc_host)(void **, size_t);
    int (*free_host)(void *);
    int (*malloc_managed)(void **, size_t, unsigned);
    int (*launch)(void *, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                  void *, void **, void **);
    void *kernel;
} calls;

static const char ADD_ONE[] =
    ".version 7.0\n.target sm_75\n.address_size 64\n"
    ".visible .entry add_one(.param .u64 words) {\n"
    " .reg .u64 at, offset; .reg .u32 block, thread, word;\n"
    " ld.param.u64 at, [words]; mov.u32 block, %ctaid.x; mov.u32 thread, %tid.x;\n"
    " mad.lo.u32 thread, block, 256, thread; mul.wide.u32 offset, thread, 4; add.u64 at, at, offset;\n"
    " ld.u32 word, [at]; add.u32 word, word, 1; st.u32 [at], word; ret; }\n";

static void look_up_calls(void)
{
    if (calls.kernel == NULL) {
        int (*load)(void **, const void *) = symbol("cuModuleLoadData");
        int (*find)(void **, void *, const char *) = symbol("cuModuleGetFunction");
        void *module;
        calls.malloc_host = symbol("cudaMallocHost");
        calls.free_host = symbol("cudaFreeHost");
        calls.malloc_managed = symbol("cudaMallocManaged");
        calls.launch = symbol("cuLaunchKernel");
        OK(load(&module, ADD_ONE));
        OK(find(&calls.kernel, module, "add_one"));
    }
}

static void pinned_pair(void *size)
{
    void *block;
    OK(calls.malloc_host(&block, *(size_t *)size));
    OK(calls.free_host(block));
}

static void managed_pair(void *size)
{
    void *block;
    OK(calls.malloc_managed(&block, *(size_t *)size, ATTACH_GLOBAL));
    OK(cuda.free(block));
}

static void use_managed(size_t size, bool cpu_first, bool cpu_last)
{
    char *block;
    OK(calls.malloc_managed((void **)&block, size, ATTACH_GLOBAL));
    memset(block, 1, cpu_first ? size : 0);
    OK(calls.launch(calls.kernel, size / 4 / THREADS, 1, 1, THREADS, 1, 1, 0, NULL,
                    (void *[]){&block}, NULL));
    OK(cuda.synchronize_context());
    for (size_t offset = 0; cpu_last && offset < size; offset += 4 * KIB) {
        (void)((volatile char *)block)[offset];
    }
    OK(cuda.free(block));
}

static void cpu_first(void *size)
{
    use_managed(*(size_t *)size, true, false);
}

static void cpu_last(void *size)
{
    use_managed(*(size_t *)size, false, true);
}

struct peer_job {
    int (*pair)(size_t);
    size_t size;
};

static void peer_pair_and_wait(void *context)
{
    struct peer_job *job = context;
    OK(job->pair(job->size));
    OK(cuda.synchronize_context());
}

static double time_peer(const char *name, size_t size)
{
    struct peer_job job = {dlsym(RTLD_DEFAULT, name), size};
    return job.pair == NULL ? NAN : time_each(peer_pair_and_wait, &job);
}

static double time_pinned_peer(size_t size)
{
    return time_peer("peer_pinned_pair", size);
}

static double time_managed_peer(size_t size)
{
    return time_peer("peer_managed_pair", size);
}

#define KIND_BENCHMARK(call, place, id, text, peer, ...)                                           \
    static double time_##call(size_t size)                                                         \
    {                                                                                              \
        look_up_calls();                                                                           \
        return time_each(call, &size);                                                             \
    }                                                                                              \
    BENCHMARK(call, .order = place, .name = id, .title = text, .unit = "ns",                       \
              .argument_unit = "bytes", .arguments = {__VA_ARGS__}, .fresh_workers = true,         \
              .subjects = {{"stock", "the driver", &without_gpumem, time_##call},                  \
                           {"gpumem", "preloaded", &with_preload_cache, time_##call}},             \
              .measure_peer = peer)

KIND_BENCHMARK(pinned_pair, 25, "pinned-pair", "warm cudaMallocHost + cudaFreeHost; peers also wait",
               time_pinned_peer, 4 * KIB, MIB, 64 * MIB)
KIND_BENCHMARK(managed_pair, 26, "managed-pair", "warm cudaMallocManaged + cudaFree; peers also wait",
               time_managed_peer, 4 * KIB, MIB, 64 * MIB)
KIND_BENCHMARK(cpu_first, 27, "managed-cpu-first", "a managed block that the CPU and then a kernel write",
               NULL, 64 * KIB, 256 * KIB, MIB, 4 * MIB, 64 * MIB)
KIND_BENCHMARK(cpu_last, 28, "managed-cpu-last", "a managed block that a kernel writes and the CPU reads",
               NULL, 64 * KIB, 256 * KIB, MIB, 4 * MIB, 64 * MIB)

static double first_pinning(size_t size)
{
    void *block;
    int (*trim)(void) = dlsym(RTLD_DEFAULT, "gpumem_trim");
    look_up_calls();
    double start = now();
    OK(calls.malloc_host(&block, size));
    double time = since(start);
    OK(calls.free_host(block));
    OK(trim == NULL ? 0 : trim());
    return time;
}

/* gpumem pins with as many threads as the caller may use CPUs. */
static double first_pinning_on(int count, size_t size)
{
    cpu_set_t own, chosen;
    OK(sched_getaffinity(0, sizeof own, &own));
    CPU_ZERO(&chosen);
    for (int cpu = 0; cpu < CPU_SETSIZE && CPU_COUNT(&chosen) < count; cpu++) {
        if (CPU_ISSET(cpu, &own)) {
            CPU_SET(cpu, &chosen);
        }
    }
    OK(sched_setaffinity(0, sizeof chosen, &chosen));
    double time = CPU_COUNT(&chosen) == count ? first_pinning(size) : NAN;
    OK(sched_setaffinity(0, sizeof own, &own));
    return time;
}

static double first_pinning_on_one_cpu(size_t size)
{
    return first_pinning_on(1, size);
}

static double first_pinning_on_eight_cpus(size_t size)
{
    return first_pinning_on(8, size);
}

BENCHMARK(first, .order = 29, .name = "pinned-first", .title = "cudaMallocHost with an empty cache",
          .unit = "ns", .argument_unit = "bytes", .arguments = {32 * MIB, GIB, 4 * GIB},
          .subjects = {{"stock", "the driver", &without_gpumem, first_pinning},
                       {"gpumem", "preloaded, one CPU", &with_preload_cache, first_pinning_on_one_cpu},
                       {"gpumem", "preloaded, eight CPUs", &with_preload_cache,
                        first_pinning_on_eight_cpus}})
