/* A halo exchange that allocates its messages and temporaries in each step, as adaptive-mesh and
 * Thrust codes do. With the argument "keep" it keeps them by hand instead. With "managed" they are
 * managed memory, and with "pinned" its messages are pinned host memory.
 *
 *   nvcc -ccbin mpicxx halo.cu -o halo
 *   mpiexec -n 4 ./halo
 *   mpiexec -n 4 gpumem run --cache -- ./halo
 *   mpiexec -n 4 ./halo keep
 *
 * The ranks form a ring of slabs, and every cell is checked at the end. */
#include <cuda_runtime.h>
#include <mpi.h>

#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <string>
#include <vector>

#define CHECK(call)                                \
    do {                                           \
        if ((call) != 0) {                         \
            fprintf(stderr, "%s failed\n", #call); \
            MPI_Abort(MPI_COMM_WORLD, 1);          \
        }                                          \
    } while (0)

using Cell = uint64_t;

constexpr int PLANE = 512 * 512, PLANES = 16, CELLS = PLANE * PLANES;
constexpr int WARM_UP = 10, STEPS = 100, THREADS = 256;

/* Integers make the result exact, and carry one wrong halo cell to the end. */
__host__ __device__ static Cell mix(Cell below, Cell own, Cell above)
{
    return below + 3 * own + 5 * above;
}

__global__ static void advance(const Cell *slab, const Cell *below, const Cell *above, Cell *next)
{
    int cell = blockIdx.x * blockDim.x + threadIdx.x, column = cell % PLANE;
    next[cell] = mix(cell < PLANE ? below[column] : slab[cell - PLANE], slab[cell],
                     cell >= CELLS - PLANE ? above[column] : slab[cell + PLANE]);
}

static bool is_managed, is_pinned;

static Cell *allocate(size_t count, bool on_host)
{
    Cell *cells;
    size_t size = count * sizeof(Cell);
    CHECK(on_host      ? cudaMallocHost(&cells, size)
          : is_managed ? cudaMallocManaged(&cells, size)
                       : cudaMalloc(&cells, size));
    return cells;
}

struct Buffers {
    Cell *out[2], *in[2], *next;

    Buffers()
    {
        for (Cell **message : {&out[0], &out[1], &in[0], &in[1]}) {
            *message = allocate(PLANE, is_pinned);
        }
        next = allocate(CELLS, false);
    }

    ~Buffers()
    {
        CHECK(cudaFree(next));
        for (Cell *message : {in[1], in[0], out[1], out[0]}) {
            CHECK(is_pinned ? cudaFreeHost(message) : cudaFree(message));
        }
    }
};

static void copy(Cell *to, const Cell *from, size_t count)
{
    CHECK(cudaMemcpy(to, from, count * sizeof(Cell), cudaMemcpyDefault));
}

static void step(Cell *slab, const Buffers &buffers, const int (&neighbours)[2])
{
    copy(buffers.out[0], slab, PLANE);
    copy(buffers.out[1], slab + CELLS - PLANE, PLANE);
    CHECK(cudaDeviceSynchronize());
    MPI_Request requests[4];
    for (int side = 0; side < 2; side++) {
        CHECK(MPI_Irecv(buffers.in[side], PLANE, MPI_UINT64_T, neighbours[side], 1 - side,
                        MPI_COMM_WORLD, &requests[side]));
        CHECK(MPI_Isend(buffers.out[side], PLANE, MPI_UINT64_T, neighbours[side], side,
                        MPI_COMM_WORLD, &requests[2 + side]));
    }
    MPI_Status statuses[4];
    CHECK(MPI_Waitall(4, requests, statuses));
    advance<<<CELLS / THREADS, THREADS>>>(slab, buffers.in[0], buffers.in[1], buffers.next);
    copy(slab, buffers.next, CELLS);
    CHECK(cudaDeviceSynchronize());
}

/* A cell is its plane's value times this, at every step, so the host need only follow the planes. */
static Cell factor(int cell)
{
    return 2 * (cell % PLANE) + 1;
}

static std::vector<Cell> planes_after(int steps, int count)
{
    std::vector<Cell> planes(count), next(count);
    for (int plane = 0; plane < count; plane++) {
        planes[plane] = plane * plane + 1;
    }
    for (; steps > 0; steps--, planes.swap(next)) {
        for (int at = 0; at < count; at++) {
            next[at] = mix(planes[(at + count - 1) % count], planes[at], planes[(at + 1) % count]);
        }
    }
    return planes;
}

static std::vector<Cell> slab_after(int steps, int rank, int ranks)
{
    std::vector<Cell> planes = planes_after(steps, ranks * PLANES), slab(CELLS);
    for (int cell = 0; cell < CELLS; cell++) {
        slab[cell] = planes[rank * PLANES + cell / PLANE] * factor(cell);
    }
    return slab;
}

int main(int argc, char **argv)
{
    int rank, ranks, devices;
    /* Open MPI's smcuda needs a context before MPI_Init. */
    cudaFree(nullptr);
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    CHECK(cudaGetDeviceCount(&devices));
    CHECK(cudaSetDevice(rank % devices));
    const int neighbours[2] = {(rank + ranks - 1) % ranks, (rank + 1) % ranks};

    Cell *slab;
    std::vector<Cell> cells = slab_after(0, rank, ranks);
    CHECK(cudaMalloc(&slab, CELLS * sizeof(Cell)));
    copy(slab, cells.data(), CELLS);
    auto has = [&](std::string word) { return std::count(argv + 1, argv + argc, word) > 0; };
    is_managed = has("managed");
    is_pinned = has("pinned");
    Buffers *kept = has("keep") ? new Buffers : nullptr;
    double began = 0;
    for (int number = 0; number < WARM_UP + STEPS; number++) {
        if (number == WARM_UP) {
            CHECK(MPI_Barrier(MPI_COMM_WORLD));
            began = MPI_Wtime();
        }
        kept ? step(slab, *kept, neighbours) : step(slab, Buffers(), neighbours);
    }
    CHECK(MPI_Barrier(MPI_COMM_WORLD));
    double seconds = MPI_Wtime() - began;

    copy(cells.data(), slab, CELLS);
    int is_wrong = cells != slab_after(WARM_UP + STEPS, rank, ranks), wrong;
    CHECK(MPI_Allreduce(&is_wrong, &wrong, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD));
    if (rank == 0 && wrong > 0) {
        printf("FAIL rank 0: wrong cells on %d ranks\n", wrong);
    } else if (rank == 0) {
        printf("microseconds a step\t%.1f\n", seconds / STEPS * 1e6);
    }
    delete kept;
    CHECK(cudaFree(slab));
    MPI_Finalize();
    return wrong > 0;
}
