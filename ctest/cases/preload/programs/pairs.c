/* Allocates and frees ten times, by each way of reaching CUDA, and prints what the cache saw.
 * With the argument "fork" a child does so first, and with "exit" blocks are freed during exit. */
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <gpumem/gpumem.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

enum { SIZE = 3 << 20 };

#if defined(DRIVER_LINKED) || defined(DRIVER_OPENED)

#ifdef DRIVER_LINKED
#define CALL(name) name
#else
#define CALL(name) ((__typeof__(name) *)dlsym(dlopen("libcuda.so.1", RTLD_NOW), #name))
#endif

static int start(void)
{
    CUcontext context;
    return CALL(cuInit)(0) || CALL(cuDevicePrimaryCtxRetain)(&context, 0) ||
           CALL(cuCtxSetCurrent)(context);
}

static int take(void **block)
{
    return CALL(cuMemAlloc_v2)((CUdeviceptr *)block, SIZE);
}

static int give_back(void *block)
{
    return CALL(cuMemFree_v2)((CUdeviceptr)block);
}

#else

static int start(void)
{
    return 0;
}

static int take(void **block)
{
    return cudaMalloc(block, SIZE);
}

static int give_back(void *block)
{
    return cudaFree(block);
}

#endif

int run_pairs(void)
{
    void *block;
    int failed = start();
    for (int i = 0; i < 10 && !failed; i++) {
        failed = take(&block) || give_back(block);
    }
    gpumem_stats_t stats = {0};
    __typeof__(&gpumem_get_stats) get_stats = dlsym(RTLD_DEFAULT, "gpumem_get_stats");
    failed = failed || (get_stats != NULL && get_stats(&stats, sizeof stats));
    Dl_info driver = {0};
    dladdr(dlsym(dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD), "cuCtxGetCurrent"), &driver);
    printf("%d hits, %d misses, from %s\n", (int)stats.malloc_hits, (int)stats.malloc_misses,
           driver.dli_fname);
    return failed;
}

static void *kept[2];

static void free_at_exit(void)
{
    printf("in a handler: %d\n", give_back(kept[0]));
}

__attribute__((destructor)) static void free_in_destructor(void)
{
    if (kept[1] != NULL) {
        printf("in a destructor: %d\n", give_back(kept[1]));
    }
}

int main(int argc, char **argv)
{
    const char *mode = argc > 1 ? argv[1] : "";
    if (strcmp(mode, "exit") == 0) {
        return atexit(free_at_exit) || start() || take(&kept[0]) || take(&kept[1]) || run_pairs();
    }
    int status = 0;
    if (strcmp(mode, "fork") == 0 && fork() != 0) {
        wait(&status);
    }
    return status != 0 || run_pairs();
}
