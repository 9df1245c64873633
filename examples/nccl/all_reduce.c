/* Two NCCL ranks all-reduce in registered buffers from ncclMemAlloc, which they allocate afresh for
 * every round. The program does not link gpumem:
 *
 *   cc all_reduce.c -lnccl -lcudart -ldl && LD_PRELOAD=libgpumem.so.1 ./a.out
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include <gpumem/gpumem.h>
#include <nccl.h>

enum { COUNT = 1 << 20, ROUNDS = 4 };

static int rank;
static int values[COUNT];

#define OK(call) require((call) == 0, #call)

static void require(int condition, const char *text)
{
    if (!condition) {
        fprintf(stderr, "rank %d: failed: %s\n", rank, text);
        exit(1);
    }
}

/* NCCL refuses two ranks on one GPU unless they seem to be on different hosts. */
static void pose_as_separate_hosts(void)
{
    setenv("NCCL_HOSTID", rank == 0 ? "first" : "second", 1);
    setenv("NCCL_SOCKET_IFNAME", "lo", 1);
    setenv("NCCL_IB_DISABLE", "1", 1);
    setenv("NCCL_RAS_ENABLE", "0", 1);
}

static ncclComm_t join(const int id_pipe[2])
{
    int devices;
    OK(cudaGetDeviceCount(&devices));
    if (devices == 1) {
        pose_as_separate_hosts();
    }
    OK(cudaSetDevice(rank % devices));

    ncclUniqueId id;
    if (rank == 0) {
        OK(ncclGetUniqueId(&id));
        require(write(id_pipe[1], &id, sizeof id) == sizeof id, "sending the id");
    } else {
        close(id_pipe[1]);
        require(read(id_pipe[0], &id, sizeof id) == sizeof id, "receiving the id");
    }
    ncclComm_t comm;
    OK(ncclCommInitRank(&comm, 2, id, rank));
    return comm;
}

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

int main(void)
{
    int id_pipe[2];
    OK(pipe(id_pipe));
    pid_t child = fork();
    require(child >= 0, "fork");
    rank = child == 0;

    ncclComm_t comm = join(id_pipe);
    for (int round = 0; round < ROUNDS; round++) {
        reduce_once(comm, round);
    }
    report();
    OK(ncclCommDestroy(comm));

    int status = 0;
    require(rank == 1 || waitpid(child, &status, 0) == child, "waitpid");
    return status != 0;
}
