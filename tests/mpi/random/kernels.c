#include "kernels.h"

#include "../buffers.h"

#include <cuda.h>
#include <gpumem/sim.h>
#include <pthread.h>
#include <unistd.h>

enum { TRIGGERED_ROUNDS = 8, ALLOWED_WAIT_MICROSECONDS = 3000 };

static const char await_flag_ptx[] =
    ".version 7.0\n"
    ".target sm_75\n"
    ".address_size 64\n"
    ".visible .entry await_flag(.param .u64 at, .param .u32 goal)\n"
    "{\n"
    "    .reg .pred %early;\n"
    "    .reg .u32 %goal, %now;\n"
    "    .reg .u64 %at;\n"
    "    ld.param.u64 %at, [at];\n"
    "    ld.param.u32 %goal, [goal];\n"
    "again:\n"
    "    ld.volatile.u32 %now, [%at];\n"
    "    setp.lt.u32 %early, %now, %goal;\n"
    "    @%early bra again;\n"
    "    ret;\n"
    "}\n";

/* Work on the stream waits until the flag, in pinned memory, has reached the goal. */
struct gate {
    CUstream stream;
    volatile uint32_t *flag;
    uint32_t goal;
};

static CUfunction await_flag;
static struct gate held, triggered;

/* The lock guards the hold, which two threads may end. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
static bool is_holding, allows_waits, has_ticket;
static uint64_t ticket, allowances;

static void launch_at(struct gate *gate)
{
    void *arguments[] = {&gate->flag, &gate->goal};
    MUST(cuLaunchKernel(await_flag, 1, 1, 1, 1, 1, 1, 0, gate->stream, arguments, NULL));
}

static void wait_at(struct gate *gate)
{
    CUdeviceptr flag = (CUdeviceptr)gate->flag;
    MUST(cuStreamWaitValue32(gate->stream, flag, gate->goal, CU_STREAM_WAIT_VALUE_GEQ));
}

static void end_hold_locked(void)
{
    *held.flag = held.goal;
    if (has_ticket) {
        MUST(LOOK_UP(gpumem_sim_release)(ticket));
    }
    is_holding = has_ticket = false;
}

static void *end_holds_that_may_block(void *unused)
{
    pthread_mutex_lock(&lock);
    for (;;) {
        while (!is_holding || !allows_waits) {
            pthread_cond_wait(&changed, &lock);
        }
        uint64_t allowance = allowances;
        pthread_mutex_unlock(&lock);
        usleep(ALLOWED_WAIT_MICROSECONDS);
        pthread_mutex_lock(&lock);
        if (allows_waits && allowance == allowances) {
            end_hold_locked();
        }
    }
    return unused;
}

static struct gate new_gate(void)
{
    struct gate gate = {0};
    MUST(cuStreamCreate(&gate.stream, CU_STREAM_NON_BLOCKING));
    MUST(cudaHostAlloc((void **)&gate.flag, sizeof *gate.flag, cudaHostAllocMapped));
    *gate.flag = 0;
    return gate;
}

void start_kernels(void)
{
    CUmodule module;
    pthread_t thread;
    held = new_gate();
    triggered = new_gate();
    MUST(cuModuleLoadData(&module, await_flag_ptx));
    MUST(cuModuleGetFunction(&await_flag, module, "await_flag"));
    /* A first launch may load code, which waits for the device. */
    launch_at(&held);
    MUST(cuStreamSynchronize(held.stream));
    MUST(pthread_create(&thread, NULL, end_holds_that_may_block, NULL));
    MUST(pthread_detach(thread));
}

void hold_device(enum hold hold)
{
    release_device();
    pthread_mutex_lock(&lock);
    held.goal++;
    if (hold == WAITING_STREAM) {
        wait_at(&held);
    } else if (on_simulator()) {
        MUST(LOOK_UP(gpumem_sim_hold)(held.stream, &ticket));
        has_ticket = true;
    } else {
        launch_at(&held);
    }
    is_holding = true;
    pthread_cond_signal(&changed);
    pthread_mutex_unlock(&lock);
}

void release_device(void)
{
    pthread_mutex_lock(&lock);
    end_hold_locked();
    pthread_mutex_unlock(&lock);
    MUST(cuStreamSynchronize(held.stream));
}

void allow_device_waits(bool is_allowed)
{
    pthread_mutex_lock(&lock);
    allows_waits = is_allowed;
    allowances++;
    pthread_cond_signal(&changed);
    pthread_mutex_unlock(&lock);
}

void run_triggered_kernels(void)
{
    /* On a GPU, two streams may share a queue, where these rounds would wait for the hold. */
    release_device();
    for (int round = 0; round < TRIGGERED_ROUNDS; round++) {
        triggered.goal++;
        wait_at(&triggered);
        /* The pause gives another thread time to come between the wait and the launch. */
        usleep(100);
        launch_at(&triggered);
        *triggered.flag = triggered.goal;
        MUST(cuStreamSynchronize(triggered.stream));
    }
}

void abandon_kernels(void)
{
    if (held.flag != NULL && triggered.flag != NULL) {
        *held.flag = held.goal;
        *triggered.flag = triggered.goal;
    }
}
