/* One ncclMemAlloc buffer serves an NCCL all-reduce and then MPI_Send, which stock MPICH refuses.
 *
 *   mpicc all_reduce_then_send.c $(pkg-config --cflags --libs gpumem) -lnccl -lcudart
 *   mpiexec -n 2 ./a.out
 *
 * Each rank takes a GPU of its own. docs/mpich.md shows how to relink MPICH. */
#include <cuda_runtime_api.h>
#include <mpi.h>
#include <nccl.h>
#include <stdio.h>
#include <stdlib.h>

#define COUNT (1 << 20)
#define BYTES (COUNT * sizeof(int))

#define CHECK(call)                                \
    do {                                           \
        if ((call) != 0) {                         \
            fprintf(stderr, "%s failed\n", #call); \
            MPI_Abort(MPI_COMM_WORLD, 1);          \
        }                                          \
    } while (0)

static int values[COUNT];

static ncclComm_t join_nccl(int rank, int ranks)
{
    ncclUniqueId id;
    ncclComm_t comm;
    if (rank == 0) {
        CHECK(ncclGetUniqueId(&id));
    }
    CHECK(MPI_Bcast(&id, sizeof id, MPI_BYTE, 0, MPI_COMM_WORLD));
    CHECK(ncclCommInitRank(&comm, ranks, id, rank));
    return comm;
}

static int count_wrong_sums(const void *buffer, int ranks)
{
    int wrong = 0;
    CHECK(cudaMemcpy(values, buffer, BYTES, cudaMemcpyDeviceToHost));
    for (int i = 0; i < COUNT; i++) {
        wrong += values[i] != ranks * i + ranks * (ranks - 1) / 2;
    }
    return wrong;
}

int main(int argc, char **argv)
{
    int rank, ranks, devices, wrong = 0;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    CHECK(ranks < 2);
    CHECK(cudaGetDeviceCount(&devices));
    CHECK(cudaSetDevice(rank % devices));
    ncclComm_t comm = join_nccl(rank, ranks);

    void *buffer;
    CHECK(ncclMemAlloc(&buffer, BYTES));
    for (int i = 0; i < COUNT; i++) {
        values[i] = i + rank;
    }
    CHECK(cudaMemcpy(buffer, values, BYTES, cudaMemcpyHostToDevice));
    CHECK(ncclAllReduce(buffer, buffer, COUNT, ncclInt, ncclSum, comm, NULL));
    /* MPI knows nothing of streams: the data must be there before the send. */
    CHECK(cudaDeviceSynchronize());

    if (rank == 0) {
        CHECK(MPI_Send(buffer, COUNT, MPI_INT, 1, 0, MPI_COMM_WORLD));
    } else if (rank == 1) {
        /* Forget our own copy of the sums, so that only the message can bring them back. */
        CHECK(cudaMemset(buffer, 0, BYTES));
        CHECK(cudaDeviceSynchronize());
        CHECK(MPI_Recv(buffer, COUNT, MPI_INT, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE));
        wrong = count_wrong_sums(buffer, ranks);
        printf("NCCL summed %d values and MPI sent them: %d wrong\n", COUNT, wrong);
    }

    CHECK(ncclMemFree(buffer));
    CHECK(ncclCommDestroy(comm));
    MPI_Finalize();
    return wrong != 0;
}
