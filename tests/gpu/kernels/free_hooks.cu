// Hooks fire exactly once with NVIDIA's static runtime and per-thread default streams.
// --overrun plants a write past the end of a buffer, for compute-sanitizer to find.
// nvcc: --default-stream per-thread
#include <atomic>
#include <cstring>
#include <thread>

#include <cuda_runtime_api.h>
#include <gpumem/nccl_mem.h>

#include "require.cuh"

static std::atomic<int> calls;
static std::atomic<void *> last_freed;

static void on_free(void *base, size_t, void *)
{
    last_freed = base;
    calls++;
}

__global__ void touch(char *byte)
{
    *byte = 1;
}

template <class Free> static void use_and_free(const char *kind, void *buffer, Free free_buffer)
{
    std::printf("%s\n", kind);
    touch<<<1, 1, 0, cudaStreamPerThread>>>(static_cast<char *>(buffer));
    OK(cudaStreamSynchronize(cudaStreamPerThread));
    calls = 0;
    OK(free_buffer(buffer));
    OK(cudaDeviceSynchronize());
    REQUIRE(calls == 1);
    REQUIRE(last_freed == buffer);
}

static void free_every_kind()
{
    void *buffer;
    size_t pitch;
    OK(cudaMalloc(&buffer, 4096));
    use_and_free("plain", buffer, cudaFree);
    OK(cudaMallocPitch(&buffer, &pitch, 100, 10));
    use_and_free("pitched", buffer, cudaFree);
    OK(cudaMallocManaged(&buffer, 4096));
    use_and_free("managed", buffer, cudaFree);
    OK(cudaMallocAsync(&buffer, 4096, nullptr));
    use_and_free("stream-ordered", buffer, [](void *p) { return cudaFreeAsync(p, nullptr); });
    for (int round = 0; round < 3; round++) {
        OK(ncclMemAlloc(&buffer, 4096));
        use_and_free("ncclMemAlloc", buffer, ncclMemFree);
    }

    calls = 0;
    OK(cudaMallocHost(&buffer, 4096));
    OK(cudaFreeHost(buffer));
    OK(cudaFree(nullptr));
    REQUIRE(calls == 0);
}

int main(int argc, char **argv)
{
    char *older_than_gpumem;
    uint64_t id;
    OK(cudaMalloc(&older_than_gpumem, 4096));
    OK(gpumem_free_hook_add(on_free, nullptr, 0, &id));
    REQUIRE(gpumem_is_intercepting());
    if (argc > 1 && std::strcmp(argv[1], "--overrun") == 0) {
        touch<<<1, 1>>>(older_than_gpumem + 4096);
    }
    use_and_free("older than gpumem", older_than_gpumem, cudaFree);
    free_every_kind();
    std::thread(free_every_kind).join();
    REQUIRE(gpumem_is_intercepting());
}
