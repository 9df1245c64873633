/* Two NCCL ranks all-reduce in 1,000 buffers of 4 KiB, after one registration of 4 MiB. */
#include "../nccl/two_ranks.h"

#include <gpumem/heap.h>

enum { BUFFERS = 1000, GROUP = 100, COUNT = 1024, HEAP_SIZE = 4 << 20 };

static void *buffers[BUFFERS];
static int values[BUFFERS][COUNT];

static uint64_t bytes_in_blocks(void)
{
    gpumem_stats_t stats;
    OK(gpumem_get_stats(&stats, sizeof stats));
    return stats.live_bytes;
}

static void reduce(ncclComm_t comm)
{
    uint64_t before = bytes_in_blocks();
    gpumem_heap_t *heap;
    gpumem_heap_info_t info;
    OK(gpumem_heap_create(&heap, HEAP_SIZE));
    OK(gpumem_heap_get_info(heap, &info));
    require(bytes_in_blocks() - before == HEAP_SIZE, "the heap takes 4 MiB");

    ncclWindow_t window;
    OK(ncclCommWindowRegister(comm, info.base, info.size, &window, NCCL_WIN_COLL_SYMMETRIC));
    for (int b = 0; b < BUFFERS; b++) {
        OK(gpumem_heap_alloc(heap, sizeof values[b], 0, &buffers[b]));
        for (int i = 0; i < COUNT; i++) {
            values[b][i] = (rank + 1) * (b * COUNT + i);
        }
    }
    /* A new heap hands out adjacent buffers, so one copy fills them all. */
    OK(cudaMemcpy(buffers[0], values, sizeof values, cudaMemcpyHostToDevice));
    for (int first = 0; first < BUFFERS; first += GROUP) {
        OK(ncclGroupStart());
        for (int b = first; b < first + GROUP; b++) {
            OK(ncclAllReduce(buffers[b], buffers[b], COUNT, ncclInt, ncclSum, comm, NULL));
        }
        OK(ncclGroupEnd());
    }
    OK(cudaMemcpy(values, buffers[0], sizeof values, cudaMemcpyDeviceToHost));
    for (int b = 0; b < BUFFERS; b++) {
        for (int i = 0; i < COUNT; i++) {
            require(values[b][i] == 3 * (b * COUNT + i), "the sum is right");
        }
    }
    printf("rank %d: sums are right in %d buffers of 4 KiB in 4 MiB\n", rank, BUFFERS);
    OK(ncclCommWindowDeregister(comm, window));
    OK(gpumem_heap_destroy(heap));
}

int main(void)
{
    return run_two_ranks(reduce);
}
