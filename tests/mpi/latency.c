/* Ping-pong between two ranks. Prints "NAME<tab>MICROSECONDS": the median one-way time.
 *
 *   latency [host]     with "host", only the 8-byte host message */
#include "buffers.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { SAMPLES = 41, WARM_UP = 4, HOST_BATCH = 1000 };

struct samples {
    double seconds[WARM_UP + SAMPLES];
    int count;
};

static int compare(const void *left, const void *right)
{
    double difference = *(const double *)left - *(const double *)right;
    return (difference > 0) - (difference < 0);
}

static void report(const char *name, size_t size, struct samples *samples)
{
    double *measured = samples->seconds + WARM_UP;
    qsort(measured, SAMPLES, sizeof *measured, compare);
    if (rank == 0) {
        printf("%s %zu\t%.4f\n", name, size, measured[SAMPLES / 2] * 1e6);
    }
}

/* Rank 0's `out` comes back into its `in`, by way of rank 1's `out`. */
static void round_trip(void *out, void *in, size_t size)
{
    if (rank == 0) {
        send_to(1, 0, out, size);
        receive_from(1, 0, in, size);
    } else {
        receive_from(0, 0, out, size);
        send_to(0, 0, out, size);
    }
}

static void host_messages(void)
{
    struct samples samples = {0};
    uint64_t *words = calloc(2, sizeof *words);
    while (samples.count < WARM_UP + SAMPLES) {
        double began = MPI_Wtime();
        for (int i = 0; i < HOST_BATCH; i++) {
            words[0]++;
            round_trip(&words[0], &words[1], sizeof *words);
            if (rank == 0 && words[1] != words[0]) {
                fail("wrong data in a host message");
            }
        }
        samples.seconds[samples.count++] = (MPI_Wtime() - began) / HOST_BATCH / 2;
    }
    free(words);
    report("host", sizeof *words, &samples);
}

/* Writing and checking the data lie outside the timed part. */
static void device_messages(size_t size)
{
    struct samples samples = {0};
    struct buffer out = buffer_new(PLAIN, size);
    struct buffer in = buffer_new(PLAIN, size);
    while (samples.count < WARM_UP + SAMPLES) {
        if (rank == 0) {
            write_pattern(out.ptr, size, samples.count + 1);
        }
        MUST(MPI_Barrier(MPI_COMM_WORLD));
        double began = MPI_Wtime();
        round_trip(out.ptr, in.ptr, size);
        samples.seconds[samples.count++] = (MPI_Wtime() - began) / 2;
        if (rank == 0) {
            check_pattern(in.ptr, size, samples.count);
        }
    }
    /* Stock MPICH would serve the next size from a stale mapping, so these are never freed. */
    report("cudaMalloc", size, &samples);
}

/* A new buffer has to be filled, so a copy into it is timed too, whether or not it is new. */
static void exchange(const char *name, enum kind kind, bool reallocates)
{
    const size_t size = 2 * MIB;
    struct samples samples = {0};
    struct buffer source = buffer_new(PLAIN, size);
    struct buffer in = buffer_new(PLAIN, size);
    struct buffer out = buffer_new(kind, size);
    while (samples.count < WARM_UP + SAMPLES) {
        if (rank == 0) {
            write_pattern(source.ptr, size, samples.count + 1);
        }
        MUST(MPI_Barrier(MPI_COMM_WORLD));
        double began = MPI_Wtime();
        if (reallocates) {
            buffer_free(out);
            out = buffer_new(kind, size);
        }
        if (rank == 0) {
            MUST(cudaMemcpy(out.ptr, source.ptr, size, cudaMemcpyDeviceToDevice));
            MUST(cudaStreamSynchronize(NULL));
        }
        round_trip(out.ptr, in.ptr, size);
        samples.seconds[samples.count++] = (MPI_Wtime() - began) / 2;
        if (rank == 0) {
            check_pattern(in.ptr, size, samples.count);
        }
    }
    report(name, size, &samples);
}

int main(int argc, char **argv)
{
    start(&argc, &argv, MPI_THREAD_SINGLE);
    host_messages();
    if (argc == 1 || strcmp(argv[1], "host") != 0) {
        for (size_t size = 8; size <= 16 * MIB; size *= 8) {
            device_messages(size);
        }
        if (on_gpumem()) {
            exchange("ncclMemAlloc kept", NCCL, false);
            exchange("ncclMemAlloc reallocated", NCCL, true);
        }
        /* Last, because stock MPICH 4.0 fails here. */
        exchange("cudaMalloc reallocated", PLAIN, true);
    }
    MUST(MPI_Finalize());
    return 0;
}
