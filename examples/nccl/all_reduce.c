/* Two NCCL ranks all-reduce in registered buffers from ncclMemAlloc, which they allocate afresh for
 * every round. The program does not link gpumem:
 *
 *   cc all_reduce.c -lnccl -lcudart -ldl && LD_PRELOAD=libgpumem.so.1 ./a.out
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <inttypes.h>

#include <gpumem/gpumem.h>

#include "two_ranks.h"

enum { COUNT = 1 << 20, ROUNDS = 4 };

static int values[COUNT];

static void reduce_once(ncclComm_t comm, int round)
{
    void *buffer;
    OK(ncclMemAlloc(&buffer, sizeof values));
    OK(cudaMemcpy(values, buffer, sizeof values, cudaMemcpyDeviceToHost));
    for (int i = 0; i < COUNT; i++) {
        require(values[i] == 0, "a new buffer reads as zero");
        values[i] = (rank + 1) * (i + round);
    }
    OK(cudaMemcpy(buffer, values, sizeof values, cudaMemcpyHostToDevice));

    /* NCCL has two kinds of registration; take turns. */
    void *registration = NULL;
    ncclWindow_t window = NULL;
    if (round % 2 == 0) {
        OK(ncclCommRegister(comm, buffer, sizeof values, &registration));
    } else {
        OK(ncclCommWindowRegister(comm, buffer, sizeof values, &window, NCCL_WIN_COLL_SYMMETRIC));
    }
    OK(ncclAllReduce(buffer, buffer, COUNT, ncclInt, ncclSum, comm, NULL));
    OK(cudaMemcpy(values, buffer, sizeof values, cudaMemcpyDeviceToHost));
    for (int i = 0; i < COUNT; i++) {
        require(values[i] == 3 * (i + round), "the sum is right");
    }
    OK(round % 2 == 0 ? ncclCommDeregister(comm, registration)
                      : ncclCommWindowDeregister(comm, window));
    OK(ncclMemFree(buffer));
}

static void report(void)
{
    __typeof__(gpumem_get_stats) *get_stats = dlsym(RTLD_DEFAULT, "gpumem_get_stats");
    gpumem_stats_t stats = {0};
    if (get_stats != NULL) {
        OK(get_stats(&stats, sizeof stats));
    }
    printf("rank %d: %d sums are right; gpumem served %" PRIu64 " allocations, %" PRIu64
           " from its cache\n",
           rank, ROUNDS, stats.hits + stats.misses, stats.hits);
}

static void reduce_and_report(ncclComm_t comm)
{
    for (int round = 0; round < ROUNDS; round++) {
        reduce_once(comm, round);
    }
    report();
}

int main(void)
{
    return run_two_ranks(reduce_and_report);
}
