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

BENCHMARK(trace, .order = 90, .name = "trace", .unit = "ns", .argument_unit = "bytes",
          .title = "cudaMalloc + cudaFree, traced to a file in TMPDIR: two records",
          .arguments = {2 * MIB},
          .subjects = {{"stock", "cudaMalloc", &without_gpumem, untraced},
                       {"gpumem", "preload cache", &with_preload_cache, untraced},
                       {"gpumem", "preload cache, GPUMEM_TRACE", &with_trace, traced}})
