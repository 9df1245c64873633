/* The simulator's runtime and NVML, as a program built with NVIDIA's headers sees them. */
#define _GNU_SOURCE
#include <cuda_runtime.h>
#include <dlfcn.h>
#include <gpumem/sim.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#define EXPECT(actual, expected) expect((long)(actual), (long)(expected), #actual, __LINE__)
#define OK(call) EXPECT(call, 0)
#define MIB (1 << 20)

static void expect(long actual, long expected, const char *text, int line)
{
    if (actual != expected) {
        fprintf(stderr, "line %d: %s is %ld, not %ld\n", line, text, actual, expected);
        _exit(1);
    }
}

static void a_child_forked_before_first_use_shares_the_device(void)
{
    int channel[2];
    int status;
    char *buffer;
    cudaIpcMemHandle_t handle;

    OK(pipe(channel));
    if (fork() == 0) {
        char byte = 0;
        size_t available;
        size_t total;
        close(channel[1]);
        EXPECT(read(channel[0], &handle, sizeof handle), sizeof handle);
        OK(cudaIpcOpenMemHandle((void **)&buffer, handle, cudaIpcMemLazyEnablePeerAccess));
        OK(cudaMemcpy(&byte, buffer + 4 * MIB - 1, 1, cudaMemcpyDeviceToHost));
        EXPECT(byte, 7);
        OK(cudaMemGetInfo(&available, &total));
        EXPECT(total - available, 4 * MIB);
        _exit(0);
    }
    OK(cudaMalloc((void **)&buffer, 4 * MIB));
    OK(cudaMemset(buffer, 7, 4 * MIB));
    OK(cudaIpcGetMemHandle(&handle, buffer));
    EXPECT(write(channel[1], &handle, sizeof handle), sizeof handle);
    wait(&status);
    EXPECT(status, 0);
    OK(cudaFree(buffer));
}

static void a_child_forked_later_has_no_driver(void)
{
    int status;
    if (fork() == 0) {
        EXPECT(cudaFree(NULL), cudaErrorInitializationError);
        _exit(0);
    }
    wait(&status);
    EXPECT(status, 0);
}

static void the_last_error_stays_until_it_is_read(void)
{
    EXPECT(cudaSetDevice(99), cudaErrorInvalidDevice);
    OK(cudaFree(NULL));
    EXPECT(cudaPeekAtLastError(), cudaErrorInvalidDevice);
    OK(strcmp(cudaGetErrorName(cudaGetLastError()), "cudaErrorInvalidDevice"));
    OK(cudaGetLastError());
}

static void expect_attributes(const void *pointer, enum cudaMemoryType type, int device)
{
    struct cudaPointerAttributes attributes;
    OK(cudaPointerGetAttributes(&attributes, pointer));
    EXPECT(attributes.type, type);
    EXPECT(attributes.device, device);
    EXPECT(attributes.devicePointer, type == cudaMemoryTypeUnregistered ? NULL : pointer);
    EXPECT(attributes.hostPointer, type == cudaMemoryTypeDevice ? NULL : pointer);
}

static void pointers_have_their_types_until_a_reset(void)
{
    static char registered[64];
    void *plain;
    void *managed;
    int device;

    OK(cudaSetDevice(1));
    OK(cudaMalloc(&plain, 8));
    OK(cudaMallocManaged(&managed, 8, cudaMemAttachGlobal));
    OK(cudaHostRegister(registered, sizeof registered, cudaHostRegisterDefault));
    expect_attributes(plain, cudaMemoryTypeDevice, 1);
    expect_attributes(managed, cudaMemoryTypeManaged, 1);
    expect_attributes(registered, cudaMemoryTypeHost, 1);
    OK(cudaDeviceReset());
    expect_attributes(plain, cudaMemoryTypeUnregistered, -2);
    OK(cudaMalloc(&plain, 8));
    OK(cudaGetDevice(&device));
    EXPECT(device, 1);
    OK(cudaSetDevice(0));
}

static void rows_are_copied_by_their_pitch(void)
{
    char rows[4] = "";
    char *buffer;
    size_t pitch;

    OK(cudaMallocPitch((void **)&buffer, &pitch, 2, 2));
    OK(cudaMemcpy2D(buffer, pitch, "abcd", 2, 2, 2, cudaMemcpyHostToDevice));
    OK(cudaMemcpy(rows, buffer + pitch, 2, cudaMemcpyDefault));
    OK(strcmp(rows, "cd"));
}

static void the_default_stream_follows_the_build(void)
{
#ifdef CUDA_API_PER_THREAD_DEFAULT_STREAM
    const char *name = "cuMemAllocFromPoolAsync_ptsz";
#else
    const char *name = "cuMemAllocFromPoolAsync";
#endif
    void *driver = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
    __typeof__(gpumem_sim_calls) *calls;
    struct cudaMemPoolProps properties = {
        .allocType = cudaMemAllocationTypePinned,
        .location = {.type = cudaMemLocationTypeDevice, .id = 0},
        .maxSize = 2 * MIB,
    };
    cudaMemPool_t pool;
    void *buffer;

    *(void **)&calls = dlsym(driver, "gpumem_sim_calls");
    OK(cudaMemPoolCreate(&pool, &properties));
    OK(cudaMallocFromPoolAsync(&buffer, 2 * MIB, pool, 0));
    EXPECT(cudaMallocFromPoolAsync(&buffer, 1, pool, 0), cudaErrorMemoryAllocation);
    EXPECT(calls(name), 2);
}

static void nvml_finds_the_index_of_a_uuid(void)
{
    void *nvml = dlopen("libnvidia-ml.so.1", RTLD_NOW);
    int (*init)(void);
    int (*by_uuid)(const char *, void **);
    int (*get_index)(void *, unsigned *);
    const char *uuid = "GPU-51a10000-0000-4000-8000-000000000002";
    const int uninitialized = 1;
    const int not_found = 6;
    void *device;
    unsigned index;

    *(void **)&init = dlsym(nvml, "nvmlInit_v2");
    *(void **)&by_uuid = dlsym(nvml, "nvmlDeviceGetHandleByUUID");
    *(void **)&get_index = dlsym(nvml, "nvmlDeviceGetIndex");
    EXPECT(by_uuid(uuid, &device), uninitialized);
    OK(init());
    EXPECT(by_uuid("GPU-0", &device), not_found);
    OK(by_uuid(uuid, &device));
    OK(get_index(device, &index));
    EXPECT(index, 1);
}

static void nvml_puts_no_card_in_a_fabric(void)
{
    void *nvml = dlopen("libnvidia-ml.so.1", RTLD_NOW);
    int (*init)(void);
    int (*by_index)(unsigned, void **);
    int (*get_fabric)(void *, void *);
    const int invalid_argument = 2;
    void *device;
    struct {
        unsigned char cluster[16];
        int status;
        unsigned clique;
        unsigned char state;
    } fabric;

    *(void **)&init = dlsym(nvml, "nvmlInit_v2");
    *(void **)&by_index = dlsym(nvml, "nvmlDeviceGetHandleByIndex_v2");
    *(void **)&get_fabric = dlsym(nvml, "nvmlDeviceGetGpuFabricInfo");
    memset(&fabric, 0xff, sizeof fabric);
    OK(init());
    OK(by_index(0, &device));
    EXPECT(get_fabric(NULL, &fabric), invalid_argument);
    OK(get_fabric(device, &fabric));
    OK(fabric.status);
    EXPECT(fabric.state, 0);
}

static void a_late_exit_handler_finds_the_runtime_gone(void)
{
    EXPECT(cudaFree(NULL), cudaErrorCudartUnloading);
}

int main(void)
{
    OK(atexit(a_late_exit_handler_finds_the_runtime_gone));
    a_child_forked_before_first_use_shares_the_device();
    a_child_forked_later_has_no_driver();
    the_last_error_stays_until_it_is_read();
    pointers_have_their_types_until_a_reset();
    rows_are_copied_by_their_pitch();
    the_default_stream_follows_the_build();
    nvml_finds_the_index_of_a_uuid();
    nvml_puts_no_card_in_a_fabric();
    return 0;
}
