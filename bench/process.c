/* What gpumem costs a process that is not using it. */
#include "bench.h"

#include <spawn.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include <gpumem/mpl_gpu.h>
#include <gpumem/nccl_mem.h>

static double cpu_microseconds(void)
{
    struct timespec time;
    clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &time);
    return time.tv_sec * 1e6 + time.tv_nsec / 1e3;
}

static double idle(size_t milliseconds)
{
    double before = cpu_microseconds();
    usleep(milliseconds * 1000);
    return cpu_microseconds() - before;
}

/* An export and a cached block make sure that gpumem's threads exist. */
static double idle_after_use(size_t milliseconds)
{
    void *block;
    MPL_gpu_ipc_mem_handle_t handle;
    OK(LOOK_UP(ncclMemAlloc)(&block, MIB));
    OK(LOOK_UP(MPL_gpu_ipc_handle_create)(block, &handle));
    OK(LOOK_UP(ncclMemFree)(block));
    /* The cleaning thread watches for more frees for 200 ms before it sleeps. */
    usleep(300 * 1000);
    return idle(milliseconds);
}

BENCHMARK(idle, .order = 51, .name = "idle", .title = "CPU time of a sleeping process",
          .unit = "us", .argument_unit = "milliseconds", .arguments = {100}, .fresh_workers = true,
          .subjects = {{"stock", "the driver", &without_gpumem, idle},
                       {"gpumem", "the driver and gpumem", &with_gpumem, idle_after_use}})

/* The child inherits the worker's LD_PRELOAD. */
static void run_true(void *unused)
{
    (void)unused;
    char *arguments[] = {"/bin/true", NULL};
    pid_t child;
    int status = -1;
    OK(posix_spawn(&child, arguments[0], NULL, NULL, arguments, environ));
    waitpid(child, &status, 0);
    OK(status);
}

static double load(size_t processes)
{
    (void)processes;
    return time_each(run_true, NULL) / 1e3;
}

BENCHMARK(load, .order = 52, .name = "load", .title = "running /bin/true", .unit = "us",
          .argument_unit = "processes", .arguments = {1},
          .subjects = {{"stock", "nothing preloaded", &without_gpumem, load},
                       {"gpumem", "libgpumem.so.1 preloaded", &with_gpumem, load},
                       {"gpumem", "libgpumem-preload.so preloaded", &with_preload_cache, load}})
