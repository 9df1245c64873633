// A block is freed while a kernel on a non-blocking stream still writes to it. Neither call waits
// for the kernel, the next owner's data survives, and the block comes back as zeros afterwards.
#include <algorithm>
#include <chrono>
#include <thread>
#include <vector>

#include <gpumem/nccl_mem.h>

#include "require.cuh"

constexpr size_t BYTES = 2 << 20;
enum Phase { LAUNCHED, WRITING, STOP };

// The bound on passes ends the kernel if the host never gets to say STOP.
__global__ void scribble(volatile char *block, volatile int *phase)
{
    if (threadIdx.x == 0) {
        *phase = WRITING;
    }
    __syncthreads();
    bool last_pass = false;
    for (int pass = 0; pass < 500000 && !last_pass; pass++) {
        last_pass = *phase == STOP;
        for (size_t i = threadIdx.x; i < BYTES; i += blockDim.x) {
            block[i] = 0x55;
        }
    }
}

static bool holds_only(const void *block, char value)
{
    std::vector<char> bytes(BYTES);
    OK(cudaMemcpy(bytes.data(), block, BYTES, cudaMemcpyDeviceToHost));
    return std::count(bytes.begin(), bytes.end(), value) == BYTES;
}

static uint64_t pending_bytes()
{
    gpumem_stats_t stats;
    OK(gpumem_get_stats(&stats, sizeof stats));
    return stats.pending_bytes;
}

int main()
{
    cudaStream_t stream;
    volatile int *phase;
    void *freed;
    OK(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    OK(cudaMallocHost(const_cast<int **>(&phase), sizeof(int)));
    // The cache keeps a block only once its size has been asked for again.
    OK(ncclMemAlloc(&freed, BYTES));
    OK(ncclMemFree(freed));
    OK(ncclMemAlloc(&freed, BYTES));
    // The first memset loads a module, which would wait for the kernel.
    OK(cudaMemset(freed, 1, BYTES));
    OK(cudaDeviceSynchronize());

    *phase = LAUNCHED;
    scribble<<<1, 1024, 0, stream>>>(static_cast<char *>(freed), phase);
    OK(cudaGetLastError());
    while (*phase != WRITING) {
        std::this_thread::yield();
    }
    OK(ncclMemFree(freed));
    std::this_thread::sleep_for(std::chrono::milliseconds(50));

    void *next;
    OK(ncclMemAlloc(&next, BYTES));
    OK(cudaMemset(next, 0x77, BYTES));
    REQUIRE(cudaStreamQuery(stream) == cudaErrorNotReady);
    REQUIRE(next != freed);
    REQUIRE(pending_bytes() == BYTES);

    *phase = STOP;
    OK(cudaStreamSynchronize(stream));
    while (pending_bytes() != 0) {
        std::this_thread::yield();
    }
    void *recycled;
    OK(ncclMemAlloc(&recycled, BYTES));
    REQUIRE(recycled == freed);
    REQUIRE(holds_only(recycled, 0));
    REQUIRE(holds_only(next, 0x77));
    std::puts("the next owner's data survived, and the recycled block reads as zero");
}
