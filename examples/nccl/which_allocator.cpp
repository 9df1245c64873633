// Says whose ncclMemAlloc the program got. The first library on the link line wins:
//
//   c++ which_allocator.cpp $(pkg-config --cflags --libs gpumem) -lnccl -lcudart
#include <cstdio>

#include <gpumem/gpumem.h>
#include <nccl.h>

int main()
{
    int version = 0;
    void *buffer = nullptr;
    gpumem_stats_t stats;
    if (ncclGetVersion(&version) != ncclSuccess || cudaSetDevice(0) != cudaSuccess ||
        ncclMemAlloc(&buffer, 1 << 20) != ncclSuccess ||
        gpumem_get_stats(&stats, sizeof stats) != GPUMEM_SUCCESS) {
        std::fprintf(stderr, "the allocation failed: %s\n", gpumem_last_error());
        return 1;
    }
    // This starts gpumem, which warns if another library's ncclMemAlloc comes first.
    std::printf("intercepting: %s\n", gpumem_is_intercepting() ? "yes" : gpumem_last_error());
    std::printf("NCCL %d, allocator: %s, gpumem's live blocks: %d\n", version,
                gpumem_serves_nccl() ? "gpumem" : "stock", static_cast<int>(stats.live_blocks));
    return ncclMemFree(buffer) != ncclSuccess;
}
