/* Two ranks send cudaMallocAsync memory, and check every byte.
 *
 *   stream-ordered [time | reset | contexts | full]
 *
 * With "time", it also prints "NAME<tab>MICROSECONDS" for 16 MiB one way. With "reset", one rank resets its
 * device between messages, which only UCX survives on stock. With "contexts", it destroys contexts instead.
 * With "full", it nearly fills its device first. */
#include "buffers.h"

#include <cuda.h>
#include <gpumem/gpumem.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

enum { NEIGHBOURS = 6, SAMPLES = 41, WARM_UP = 5 };
enum way { KEPT_PLAIN, KEPT, NEW, WAYS };

static uint32_t seed;

static void transfer(struct buffer buffer)
{
    seed++;
    if (rank == (int)(seed % 2)) {
        write_pattern(buffer.ptr, buffer.size, seed);
        send_to(!rank, 0, buffer.ptr, buffer.size);
    } else {
        receive_from(!rank, 0, buffer.ptr, buffer.size);
        check_pattern(buffer.ptr, buffer.size, seed);
    }
}

/* Small blocks share pages, and each must stay device memory to the MPI while the others go. */
static void neighbours(size_t size)
{
    struct buffer buffers[NEIGHBOURS];
    for (int i = 0; i < NEIGHBOURS; i++) {
        buffers[i] = buffer_new(ASYNC, size);
    }
    for (int gone = 0; gone < NEIGHBOURS; gone++) {
        for (int i = gone; i < NEIGHBOURS; i++) {
            transfer(buffers[i]);
        }
        buffer_free(buffers[gone]);
    }
}

/* Each block goes back to the driver while the peer still has it mapped. */
static void growing_sizes(void)
{
    cudaMemPool_t pool;
    int device;
    MUST(cudaGetDevice(&device));
    MUST(cudaDeviceGetDefaultMemPool(&pool, device));
    MUST(cudaMemPoolSetAttribute(pool, cudaMemPoolAttrReleaseThreshold, &(uint64_t){UINT64_MAX}));
    for (size_t size = 4 * MIB; size <= 54 * MIB; size += 2 * MIB) {
        struct buffer buffer = buffer_new(ASYNC, size);
        transfer(buffer);
        buffer_free(buffer);
        usleep(size % (3 * MIB) ? 5000 : 0);
    }
}

/* Stream-ordered memory outlives a reset, and the MPI must neither use its old handle nor its old mapping. */
static void reset_between_messages(void)
{
    struct buffer kept = buffer_new(ASYNC, 4 * MIB);
    for (int message = 0; message < 8; message++) {
        if (message == 4 && rank == 1) {
            MUST(cudaDeviceReset());
            MUST(cudaFree(NULL));
        }
        MUST(MPI_Barrier(MPI_COMM_WORLD));
        transfer(kept);
    }
}

/* The driver's pool serves rank 1 in these contexts, so its UCX stages the messages of rank 0's block on the device. */
static void contexts_between_messages(void)
{
    CUcontext context;
    struct buffer buffer = buffer_new(ASYNC, 4 * MIB);
    for (int phase = 0; phase < 3; phase++) {
        if (rank == 1) {
            MUST(cuCtxCreate(&context, NULL, 0, 0));
            buffer = buffer_new(ASYNC, 4 * MIB);
        }
        for (int message = 0; message < 4; message++) {
            transfer(buffer);
        }
        MUST(MPI_Barrier(MPI_COMM_WORLD));
        if (rank == 1) {
            buffer_free(buffer);
            MUST(cuCtxDestroy(context));
        }
    }
}

/* UCX stages a message between a block and pinned memory in 512 MiB of the device, which stock leaves to the program. */
static void messages_on_a_full_device(void)
{
    size_t free_bytes, total;
    struct buffer filler = {0}, buffer = buffer_new(rank == 0 ? ASYNC : PINNED, 4 * MIB);
    /* Rank 0's context may be on the same device, so it must exist before the free memory is read. */
    MUST(MPI_Barrier(MPI_COMM_WORLD));
    if (rank == 1) {
        MUST(cudaMemGetInfo(&free_bytes, &total));
        filler = buffer_new(PLAIN, free_bytes - 900 * MIB);
    }
    MUST(MPI_Barrier(MPI_COMM_WORLD));
    for (int message = 0; message < 4; message++) {
        transfer(buffer);
    }
    if (rank == 1) {
        buffer_free(buffer_new(PLAIN, 600 * MIB));
        buffer_free(filler);
    }
    MUST(MPI_Barrier(MPI_COMM_WORLD));
}

/* A new buffer has to be filled, so a copy into it is timed too, whether or not it is new. */
static double exchange(struct buffer *buffer, struct buffer source, bool is_new)
{
    MUST(MPI_Barrier(MPI_COMM_WORLD));
    double began = MPI_Wtime();
    if (is_new) {
        buffer_free(*buffer);
        *buffer = buffer_new(buffer->kind, buffer->size);
    }
    if (rank == 0) {
        MUST(cudaMemcpy(buffer->ptr, source.ptr, source.size, cudaMemcpyDeviceToDevice));
        MUST(cudaStreamSynchronize(NULL));
        send_to(1, 0, buffer->ptr, buffer->size);
        receive_from(1, 0, buffer->ptr, buffer->size);
    } else {
        receive_from(0, 0, buffer->ptr, buffer->size);
        send_to(0, 0, buffer->ptr, buffer->size);
    }
    return (MPI_Wtime() - began) / 2;
}

static void measure(void)
{
    static const char *const names[WAYS] = {"cudaMalloc kept", "cudaMallocAsync kept",
                                            "cudaMallocAsync new"};
    const size_t size = 16 * MIB;
    double seconds[WAYS][WARM_UP + SAMPLES];
    struct buffer source = buffer_new(PLAIN, size);
    struct buffer buffers[WAYS] = {buffer_new(PLAIN, size), buffer_new(ASYNC, size),
                                   buffer_new(ASYNC, size)};
    for (int sample = 0; sample < WARM_UP + SAMPLES; sample++) {
        write_pattern(source.ptr, size, ++seed);
        for (enum way way = 0; way < WAYS; way++) {
            /* The first exchange after a pause is slow, so each way goes twice. */
            exchange(&buffers[way], source, way == NEW);
            seconds[way][sample] = exchange(&buffers[way], source, way == NEW);
        }
        for (enum way way = 0; way < WAYS; way++) {
            check_pattern(buffers[way].ptr, size, seed);
        }
    }
    for (enum way way = 0; way < WAYS && rank == 0; way++) {
        printf("%s\t%.1f\n", names[way], median(seconds[way] + WARM_UP, SAMPLES) * 1e6);
    }
}

int main(int argc, char **argv)
{
    gpumem_stats_t stats;
    start(&argc, &argv, MPI_THREAD_SINGLE);
    if (argc > 1 && strcmp(argv[1], "full") == 0) {
        messages_on_a_full_device();
    }
    /* The sizes come again, so some blocks go back and others are kept. */
    for (int round = 0; round < 3; round++) {
        neighbours(64);
        neighbours(300 * KIB);
        neighbours(2 * MIB);
    }
    if (argc > 1 && strcmp(argv[1], "reset") == 0) {
        reset_between_messages();
    } else if (argc > 1 && strcmp(argv[1], "contexts") == 0) {
        contexts_between_messages();
    } else if (argc > 1 && strcmp(argv[1], "time") == 0) {
        measure();
    } else {
        growing_sizes();
    }
    if (!on_gpumem() || LOOK_UP(gpumem_get_stats)(&stats, sizeof stats) || stats.pool_hits == 0) {
        fail("gpumem did not serve the pool");
    }
    MUST(MPI_Finalize());
    puts("ok stream-ordered");
    return 0;
}
