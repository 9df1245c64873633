/* A mapping that is closed in the background never stands between the program and its own work. */
#include "support.h"

#include <sched.h>
#include <unistd.h>

enum { BUFFERS = 16 };

static const char EMPTY_KERNEL[] =
    ".version 7.0\n.target sm_75\n.address_size 64\n.visible .entry empty() { ret; }\n";

static _Atomic uint32_t *flag;
static uint32_t awaited;

static void wait_in_host_function(void *unused)
{
    (void)unused;
    while (*flag != awaited) {
        sched_yield();
    }
}

static void queue_wait_on_memory(cudaStream_t stream)
{
    CHECK_OK(cuStreamWaitValue32(stream, DEVICE_ADDRESS(flag), awaited, CU_STREAM_WAIT_VALUE_EQ));
}

static void queue_host_function(cudaStream_t stream)
{
    CHECK_OK(cudaLaunchHostFunc(stream, wait_in_host_function, NULL));
}

static void free_all(void *shares)
{
    for (size_t i = 0; i < BUFFERS; i++) {
        step_free((struct share *)shares + i);
    }
}

/* A close that began after the wait was queued would block the launch, and so never see the flag. */
static void step_while_mappings_close(void (*queue_wait)(cudaStream_t))
{
    struct peer exporter = peer_start(NULL);
    struct share shares[BUFFERS];
    use_device(0);
    cudaStream_t stream = new_stream();
    CUmodule module;
    CUfunction kernel;
    CHECK_OK(cuModuleLoadData(&module, EMPTY_KERNEL));
    CHECK_OK(cuModuleGetFunction(&kernel, module, "empty"));
    /* The first launch may load the kernel, which waits for the device. */
    CHECK_OK(cuLaunchKernel(kernel, 1, 1, 1, 1, 1, 1, 0, stream, NULL, NULL));
    CHECK_OK(cudaHostAlloc((void **)&flag, KIB, cudaHostAllocMapped));
    *flag = awaited;
    for (long round = 0; round < rounds(15, 200); round++) {
        for (size_t i = 0; i < BUFFERS; i++) {
            shares[i] = (struct share){.kind = PLAIN, .size = PAGE, .seed = 1};
            ON_PEER(exporter, step_create, &shares[i]);
            step_receive(&shares[i]);
        }
        PEER_BEGIN(exporter, free_all, &shares);
        while (driver_has_mapped(shares[BUFFERS - 1].mapped)) {
            awaited++;
            queue_wait(stream);
            CHECK_OK(cuLaunchKernel(kernel, 1, 1, 1, 1, 1, 1, 0, stream, NULL, NULL));
            *flag = awaited;
            CHECK_OK(cudaStreamSynchronize(stream));
            usleep(200);
        }
        PEER_WAIT(exporter, &shares);
    }
    peer_finish(exporter);
}

TEST(a_wait_on_memory_cannot_slip_in_before_a_close, .modes = INTERCEPT_ON)
{
    step_while_mappings_close(queue_wait_on_memory);
}

TEST(a_host_function_cannot_slip_in_before_a_close, .modes = INTERCEPT_ON)
{
    step_while_mappings_close(queue_host_function);
}
