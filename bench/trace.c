/* What GPUMEM_TRACE costs, on the call that has least else to do. */
#include "bench.h"

#include <glob.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static char setting[PATH_MAX];
static const struct setup with_trace = {"libgpumem-preload.so", setting, NULL};

__attribute__((constructor)) static void name_trace(void)
{
    const char *folder = getenv("TMPDIR");
    snprintf(setting, sizeof setting, "GPUMEM_TRACE=%s/gpumem-bench-%d-trace",
             folder != NULL && *folder != '\0' ? folder : "/tmp", getpid());
}

/* The worker goes on writing to the open file, and leaves nothing behind. */
static void unlink_trace(void)
{
    char pattern[PATH_MAX];
    glob_t found;
    /* A launcher's rank is added to the name. */
    snprintf(pattern, sizeof pattern, "%s*", getenv("GPUMEM_TRACE"));
    if (glob(pattern, 0, NULL, &found) == 0) {
        unlink(found.gl_pathv[0]);
        globfree(&found);
    }
}

static void pair(void *size)
{
    void *block;
    OK(cuda.malloc(&block, *(size_t *)size));
    OK(cuda.free(block));
}

static double untraced(size_t size)
{
    return time_each(pair, &size);
}

static double traced(size_t size)
{
    pair(&size);
    unlink_trace();
    return time_each(pair, &size);
}

/* Measures from under this many more frames, all of which the trace must walk. */
__attribute__((noinline)) static double under(size_t frames, measure_fn *measure)
{
    volatile double time = frames == 0 ? measure(2 * MIB) : under(frames - 1, measure);
    return time;
}

static double untraced_under(size_t frames)
{
    return under(frames, untraced);
}

static double traced_under(size_t frames)
{
    return under(frames, traced);
}

BENCHMARK(trace, .order = 80, .name = "trace", .unit = "ns", .argument_unit = "bytes",
          .title = "cudaMalloc + cudaFree, traced to a file in TMPDIR: two records and a stack",
          .arguments = {2 * MIB},
          .subjects = {{"stock", "cudaMalloc", &without_gpumem, untraced},
                       {"gpumem", "preload cache", &with_preload_cache, untraced},
                       {"gpumem", "preload cache, GPUMEM_TRACE", &with_trace, traced}})

BENCHMARK(trace_deep, .order = 81, .name = "trace-deep", .unit = "ns", .argument_unit = "frames",
          .title = "The same pair of 2 MiB, from deeper in the stack", .arguments = {30, 100},
          .subjects = {{"stock", "cudaMalloc", &without_gpumem, untraced_under},
                       {"gpumem", "preload cache", &with_preload_cache, untraced_under},
                       {"gpumem", "preload cache, GPUMEM_TRACE", &with_trace, traced_under}})
