/* Devices, streams, and what gpumem says about itself and about pointers. */
#include "support.h"

#include <errno.h>
#include <time.h>

void use_device(int device)
{
    CHECK_OK(cudaSetDevice(device));
    CHECK_OK(cudaFree(NULL));
}

int current_device(void)
{
    int device;
    CHECK_OK(cudaGetDevice(&device));
    return device;
}

bool has_context(int device)
{
    unsigned flags;
    int active;
    CHECK_OK(cuInit(0));
    CHECK_OK(cuDevicePrimaryCtxGetState(device, &flags, &active));
    return active != 0;
}

size_t free_device_bytes(void)
{
    size_t available;
    size_t total;
    CHECK_OK(cudaMemGetInfo(&available, &total));
    return available;
}

cudaStream_t new_stream(void)
{
    cudaStream_t stream;
    CHECK_OK(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    return stream;
}

CUcontext new_context(int device)
{
    CUcontext context;
    CHECK_OK(cuInit(0));
    CHECK_OK(cuCtxCreate(&context, NULL, 0, device));
    return context;
}

CUcontext new_green_context(CUgreenCtx *green)
{
    CUdevResource all;
    CUdevResourceDesc description;
    CUcontext context;
    CHECK_OK(cuDeviceGetDevResource(0, &all, CU_DEV_RESOURCE_TYPE_SM));
    CHECK_OK(cuDevResourceGenerateDesc(&description, &all, 1));
    CHECK_OK(cuGreenCtxCreate(green, description, 0, CU_GREEN_CTX_DEFAULT_STREAM));
    CHECK_OK(cuCtxFromGreenCtx(&context, *green));
    return context;
}

int start_mpl(void)
{
    int count;
    int max_id;
    CHECK_OK(MPL_gpu_init(&count, &max_id));
    return count;
}

gpumem_stats_t stats(void)
{
    gpumem_stats_t result;
    CHECK_OK(gpumem_get_stats(&result, sizeof result));
    return result;
}

void wait_until_clean(void)
{
    WAIT_UNTIL(stats().pending_bytes == 0);
}

bool driver_has_mapped(const void *ptr)
{
    struct cudaPointerAttributes attributes;
    CHECK_OK(cudaPointerGetAttributes(&attributes, ptr));
    return attributes.type == cudaMemoryTypeDevice;
}

void check_type_at(const char *file, int line, const void *ptr, int type, int device)
{
    MPL_pointer_attr_t attr = {0};
    int status = MPL_gpu_query_pointer_attr(ptr, &attr);
    if (status != MPL_SUCCESS || (int)attr.type != type || attr.device != device) {
        fail_at(file, line, "%p should have type %d on device %d: got status %d, type %d on %d",
                ptr, type, device, status, (int)attr.type, attr.device);
    }
}

void check_bounds_at(const char *file, int line, const void *ptr, const void *base, size_t size)
{
    void *found = NULL;
    uintptr_t length = 0;
    int status = MPL_gpu_get_buffer_bounds(ptr, &found, &length);
    if (status != MPL_SUCCESS || found != base || length != size) {
        fail_at(file, line, "%p should lie in %p + %zu: got status %d, %p + %zu", ptr, base, size,
                status, found, (size_t)length);
    }
}

/* Gives up in the end, so that a call that wrongly waits fails the case and does not hang it. */
static void wait_at_gate(void *argument)
{
    struct gate *gate = argument;
    struct timespec deadline;
    clock_gettime(CLOCK_REALTIME, &deadline);
    deadline.tv_sec += (time_t)patience(15);
    while (sem_timedwait(&gate->opened, &deadline) != 0 && !gate->gave_up) {
        gate->gave_up = errno == ETIMEDOUT;
    }
}

void gate_close(struct gate *gate)
{
    gate->stream = new_stream();
    gate->gave_up = false;
    CHECK_OK(sem_init(&gate->opened, 0, 0));
    CHECK_OK(cudaLaunchHostFunc(gate->stream, wait_at_gate, gate));
}

void gate_open(struct gate *gate)
{
    if (gate->gave_up) {
        FAIL("a call waited for the GPU");
    }
    CHECK_OK(sem_post(&gate->opened));
    CHECK_OK(cudaStreamSynchronize(gate->stream));
    CHECK_OK(cudaStreamDestroy(gate->stream));
}
