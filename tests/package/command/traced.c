/* A program for the trace tests. It links only the driver, and finds gpumem by the preload.
 *
 *   traced THREADS PAIRS [kill | fork-first | fork-later]
 *
 * Each thread allocates and frees PAIRS times. Then one block of 3 MiB is leaked, and an exit
 * handler frees another. With fork-later, a child exits and then the parent is killed. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cuda.h>

#define MIB ((size_t)1 << 20)
#define OK(call)                                                                                   \
    do {                                                                                           \
        if ((call) != 0) {                                                                         \
            fprintf(stderr, "%s failed\n", #call);                                                 \
            _exit(1);                                                                              \
        }                                                                                          \
    } while (0)

static int (*nccl_alloc)(void **, size_t);
static int (*nccl_free)(void *);
static CUcontext context;
static void *freed_at_exit;
static int pairs;
static pid_t owner;

static void *churn(void *unused)
{
    OK(cuCtxSetCurrent(context));
    for (int i = 0; i < pairs; i++) {
        CUdeviceptr block;
        OK(cuMemAlloc(&block, MIB));
        OK(cuMemFree(block));
    }
    return unused;
}

static void free_late(void)
{
    if (getpid() == owner) {
        OK(nccl_free(freed_at_exit));
    }
}

int main(int argc, char **argv)
{
    const char *mode = argc > 3 ? argv[3] : "";
    if (strcmp(mode, "fork-first") == 0 && fork() != 0) {
        wait(NULL);
    }
    owner = getpid();
    pairs = atoi(argv[2]);
    nccl_alloc = dlsym(RTLD_DEFAULT, "ncclMemAlloc");
    nccl_free = dlsym(RTLD_DEFAULT, "ncclMemFree");
    OK(cuInit(0));
    OK(cuDevicePrimaryCtxRetain(&context, 0));
    OK(cuCtxSetCurrent(context));
    OK(atexit(free_late));
    OK(nccl_alloc(&freed_at_exit, 2 * MIB));

    pthread_t threads[16];
    int count = atoi(argv[1]);
    for (int i = 0; i < count; i++) {
        OK(pthread_create(&threads[i], NULL, churn, NULL));
    }
    for (int i = 0; i < count; i++) {
        OK(pthread_join(threads[i], NULL));
    }
    void *leaked;
    OK(nccl_alloc(&leaked, 3 * MIB));

    if (strcmp(mode, "fork-later") == 0) {
        if (fork() == 0) {
            exit(0);
        }
        wait(NULL);
    }
    if (strcmp(mode, "kill") == 0 || strcmp(mode, "fork-later") == 0) {
        raise(SIGKILL);
    }
    return 0;
}
