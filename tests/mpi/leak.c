/* Ranks pass device buffers round a ring, and rank 1 loses 64 MiB at each of 20 steps. */
#include <stdio.h>

#include <cuda_runtime_api.h>
#include <mpi.h>

#define MIB ((size_t)1 << 20)
#define OK(call) ((call) == 0 ? 0 : (fprintf(stderr, "%s failed\n", #call), MPI_Abort(MPI_COMM_WORLD, 1)))

static void exchange(int rank, int ranks, void *field)
{
    void *halo, *scratch;
    OK(cudaMalloc(&scratch, MIB));
    OK(cudaMalloc(&halo, 64 * MIB)); /* leaks */
    OK(MPI_Sendrecv(field, MIB, MPI_BYTE, (rank + 1) % ranks, 0, halo, MIB, MPI_BYTE,
                    (rank + ranks - 1) % ranks, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE));
    OK(cudaFree(scratch));
    if (rank != 1) {
        OK(cudaFree(halo));
    }
}

int main(int argc, char **argv)
{
    int rank, ranks;
    void *field;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    OK(cudaMalloc(&field, 256 * MIB));
    for (int step = 0; step < 20; step++) {
        exchange(rank, ranks, field);
    }
    return MPI_Finalize();
}
