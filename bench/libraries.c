/* Finds CUDA and NCCL at run time, so that one binary measures whichever the machine has. */
#include "bench.h"

#include <dlfcn.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include <gpumem/gpumem.h>

enum { POOL_RELEASE_THRESHOLD = 4 };

struct runtime cuda;

void fail(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    fputs("gpumem-bench: ", stderr);
    vfprintf(stderr, format, arguments);
    fputc('\n', stderr);
    va_end(arguments);
    exit(1);
}

void *symbol(const char *name)
{
    void *address = dlsym(RTLD_DEFAULT, name);
    if (address == NULL) {
        fail("no loaded library has %s", name);
    }
    return address;
}

void *nccl_symbol(const char *name)
{
    /* NCCL's static runtime starts on a real driver only. */
    if (dlsym(RTLD_DEFAULT, "gpumem_sim_calls") != NULL) {
        return NULL;
    }
    void *nccl = dlopen("libnccl.so.2", RTLD_NOW);
    return nccl == NULL ? NULL : dlsym(nccl, name);
}

static bool load(const char *name)
{
    return dlopen(name, RTLD_NOW | RTLD_GLOBAL) != NULL;
}

bool start_ucx(void)
{
    static void *context;
    if (context == NULL && load("libucp.so.0")) {
        /* This is a ucp_params_t that asks for tag matching. With no worker, no socket opens. */
        const uint64_t parameters[32] = {1, 1};
        int8_t (*init)(unsigned, unsigned, const void *, const void *, void **) =
            symbol("ucp_init_version");
        OK(init(1, 0, parameters, NULL, &context));
    }
    return context != NULL && dlopen("libucm_cuda.so.0", RTLD_LAZY | RTLD_NOLOAD) != NULL;
}

/* By default the pool gives its memory back at every synchronisation, which would flatter gpumem. */
static void keep_pool_memory(void)
{
    int (*get_pool)(void **, int) = symbol("cuDeviceGetDefaultMemPool");
    int (*set_attribute)(void *, int, void *) = symbol("cuMemPoolSetAttribute");
    void *pool;
    uint64_t threshold = UINT64_MAX;
    OK(get_pool(&pool, 0));
    OK(set_attribute(pool, POOL_RELEASE_THRESHOLD, &threshold));
}

void load_libraries(const char *peer)
{
    if (!load("libcuda.so.1")) {
        fail("no CUDA driver: %s", dlerror());
    }
    if (!load("libcudart.so.13") && !load("libcudart.so.12")) {
        fail("no CUDA runtime: put the folder of libcudart.so.13 or .12 in LD_LIBRARY_PATH");
    }
    cuda = (struct runtime){
        .malloc = symbol("cudaMalloc"),
        .free = symbol("cudaFree"),
        .malloc_async = symbol("cudaMallocAsync"),
        .free_async = symbol("cudaFreeAsync"),
        .synchronize_context = symbol("cuCtxSynchronize"),
        .get_attributes = symbol("cudaPointerGetAttributes"),
        .ipc_get = symbol("cudaIpcGetMemHandle"),
        .ipc_open = symbol("cudaIpcOpenMemHandle"),
        .ipc_close = symbol("cudaIpcCloseMemHandle"),
    };
    int (*cudaSetDevice)(int) = symbol("cudaSetDevice");
    OK(cudaSetDevice(0));
    OK(cuda.free(NULL));
    keep_pool_memory();

    if (dlsym(RTLD_DEFAULT, "gpumem_version") != NULL && !LOOK_UP(gpumem_is_intercepting)()) {
        fprintf(stderr, "gpumem-bench: the fast paths are off: %s\n", LOOK_UP(gpumem_last_error)());
    }
    if (peer != NULL && !load(peer)) {
        fail("%s", dlerror());
    }
}

void describe_machine(struct message *message)
{
    int (*get_name)(char *, int, int) = symbol("cuDeviceGetName");
    int (*get_driver_version)(int *) = symbol("cuDriverGetVersion");
    int (*get_nccl_version)(int *) = nccl_symbol("ncclGetVersion");
    char name[128];
    char nccl[32] = "no NCCL";
    int version;
    OK(get_name(name, sizeof name, 0));
    if (get_nccl_version != NULL) {
        OK(get_nccl_version(&version));
        snprintf(nccl, sizeof nccl, "NCCL %d.%d.%d", version / 10000, version / 100 % 100,
                 version % 100);
    }
    OK(get_driver_version(&version));
    bool simulated = dlsym(RTLD_DEFAULT, "gpumem_sim_calls") != NULL;
    snprintf((char *)message->bytes, sizeof message->bytes, "%s, CUDA %d.%d driver, %s%s", name,
             version / 1000, version % 1000 / 10, nccl,
             simulated ? "; these times say nothing of performance" : "");
}
