/* Ping-pong between two ranks. Prints "NAME<tab>MICROSECONDS": the median one-way time.
 *
 *   latency [ROW...]
 *
 * A row is host, stream (host messages without replies), queries, or KIND after kept/ (16 MiB), sizes/ (8 B to
 * 1 GiB), new/ (2 MiB, reallocated), same/ (as new/, but kept), held/ (in MiB, not a time) or over/ (a ratio to
 * cudaMalloc memory, at three sizes). With none, it prints the table of the relinked MPICH. */
#include "buffers.h"

#include <cuda.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { SAMPLES = 41, WARM_UP = 4, HOST_BATCH = 1000 };

struct samples {
    double seconds[WARM_UP + SAMPLES];
    int count;
};

static void report(const char *name, size_t size, struct samples *samples)
{
    if (rank == 0) {
        printf("%s %zu\t%.4f\n", name, size, median(samples->seconds + WARM_UP, SAMPLES) * 1e6);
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

/* Rank 0 posts 64 host messages at a time, so the sample is the cost of one message and not its delay. */
static void host_stream(void)
{
    enum { WINDOW = 64, WINDOWS = 20 };
    struct samples samples = {0};
    MPI_Request requests[WINDOW];
    MPI_Status statuses[WINDOW];
    uint64_t(*lines)[8] = calloc(WINDOW, sizeof *lines);
    while (samples.count < WARM_UP + SAMPLES) {
        double began = MPI_Wtime();
        for (int window = 0; window < WINDOWS; window++) {
            for (int i = 0; i < WINDOW; i++) {
                MUST(rank == 0 ? MPI_Isend(lines[i], 8, MPI_BYTE, 1, i, MPI_COMM_WORLD, &requests[i])
                               : MPI_Irecv(lines[i], 8, MPI_BYTE, 0, i, MPI_COMM_WORLD, &requests[i]));
            }
            MUST(MPI_Waitall(WINDOW, requests, statuses));
            MUST(MPI_Barrier(MPI_COMM_WORLD));
        }
        samples.seconds[samples.count++] = (MPI_Wtime() - began) / WINDOW / WINDOWS;
    }
    free(lines);
    report("host, streamed", 8, &samples);
}

/* Messages follow each other with no pause, as in a tuned program, since a GPU that has been idle is slow to start. */
static void every_size(enum kind kind)
{
    const size_t sizes[] = {8, 32 * KIB, 2 * MIB, 16 * MIB, (on_simulator() ? 32 : 1024) * MIB};
    for (size_t index = 0; index < COUNT(sizes); index++) {
        const size_t size = sizes[index], checked = size < MIB ? size : MIB;
        const int batch = size > 16 * MIB || on_simulator() ? 1 : 20;
        struct samples samples = {0};
        /* Stock MPICH would serve the next size from a stale mapping, so these are never freed. */
        struct buffer out = buffer_new(kind, size), in = buffer_new(kind, size);
        if (rank == 0) {
            write_pattern(out.ptr, checked, index + 1);
        }
        while (samples.count < WARM_UP + SAMPLES) {
            double began = MPI_Wtime();
            for (int i = 0; i < batch; i++) {
                round_trip(out.ptr, in.ptr, size);
            }
            samples.seconds[samples.count++] = (MPI_Wtime() - began) / batch / 2;
        }
        if (rank == 0) {
            check_pattern(in.ptr, checked, index + 1);
        }
        report(kind_names[kind], size, &samples);
    }
}

/* Writing and checking the data lie outside the timed part. */
static void device_messages(enum kind kind, size_t size)
{
    struct samples samples = {0};
    struct buffer out = buffer_new(kind, size);
    struct buffer in = buffer_new(kind, size);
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
    report(kind_names[kind], size, &samples);
}

/* The two kinds take turns in short batches, so that a change of the GPU's clocks meets both. */
static void over_plain(enum kind kind, size_t size)
{
    enum { BATCH = 20 };
    double ratios[WARM_UP + SAMPLES], seconds[2];
    struct buffer buffers[] = {buffer_new(PLAIN, size), buffer_new(kind, size)};
    for (int sample = 0; sample < WARM_UP + SAMPLES; sample++) {
        for (int turn = 0; turn < 2; turn++) {
            int which = (sample + turn) % 2;
            double began = MPI_Wtime();
            for (int i = 0; i < BATCH; i++) {
                round_trip(buffers[which].ptr, buffers[which].ptr, size);
            }
            seconds[which] = MPI_Wtime() - began;
        }
        ratios[sample] = seconds[1] / seconds[0];
    }
    if (rank == 0) {
        printf("%s over cudaMalloc %zu\t%.4f\n", kind_names[kind], size, median(ratios + WARM_UP, SAMPLES));
    }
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

/* What a receiver that makes no call still holds, 100 ms after the sender has freed 4 GiB. */
static void held(enum kind kind)
{
    const size_t size = (on_simulator() ? 16 : 512) * MIB;
    struct buffer buffers[8], small = buffer_new(PLAIN, 16 * MIB);
    size_t before, after, total;
    round_trip(small.ptr, small.ptr, small.size);
    MUST(cudaMemGetInfo(&before, &total));
    for (size_t i = 0; i < COUNT(buffers); i++) {
        if (rank == 0) {
            buffers[i] = buffer_new(kind, size);
            write_pattern(buffers[i].ptr, small.size, i + 1);
            send_to(1, 0, buffers[i].ptr, small.size);
        } else {
            receive_from(0, 0, small.ptr, small.size);
            check_pattern(small.ptr, small.size, i + 1);
        }
    }
    MUST(MPI_Barrier(MPI_COMM_WORLD));
    for (size_t i = 0; i < COUNT(buffers) && rank == 0; i++) {
        buffer_free(buffers[i]);
    }
    usleep(rank == 0 ? 100000 : 200000);
    MUST(cudaMemGetInfo(&after, &total));
    if (rank == 0) {
        printf("MiB of %s held\t%zu\n", kind_names[kind], before > after ? (before - after) / MIB : 0);
    }
    MUST(MPI_Barrier(MPI_COMM_WORLD));
}

static struct query_run {
    __typeof__(cuPointerGetAttribute) *ask;
    pthread_barrier_t together;
} queries_run;

static void *time_queries(void *seconds)
{
    unsigned type;
    void *ptr = malloc(64);
    long count = 0;
    MUST(cudaFree(NULL));
    pthread_barrier_wait(&queries_run.together);
    double began = MPI_Wtime(), elapsed;
    while ((elapsed = MPI_Wtime() - began) < 0.05) {
        for (int i = 0; i < 500; i++, count++) {
            if (!queries_run.ask(&type, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, (CUdeviceptr)ptr)) {
                fail("the driver knows a heap address");
            }
        }
    }
    *(double *)seconds = elapsed / count;
    free(ptr);
    return NULL;
}

static void queries(const char *way, __typeof__(cuPointerGetAttribute) *ask, int count)
{
    pthread_t threads[8];
    double seconds[8];
    queries_run.ask = ask;
    MUST(pthread_barrier_init(&queries_run.together, NULL, count));
    for (int i = 0; i < count; i++) {
        MUST(pthread_create(&threads[i], NULL, time_queries, &seconds[i]));
    }
    for (int i = 0; i < count; i++) {
        MUST(pthread_join(threads[i], NULL));
    }
    printf("host pointer query, %s, threads: %d\t%.4f\n", way, count, median(seconds, count) * 1e6);
}

static void row(const char *name)
{
    const char *slash = strchr(name, '/');
    enum kind kind = 0;
    while (slash && kind < KINDS && strcmp(slash + 1, kind_names[kind]) != 0) {
        kind++;
    }
    char title[64];
    snprintf(title, sizeof title, "%s reallocated", slash ? slash + 1 : "");
    if (kind < KINDS && !kind_is_available(kind)) {
        return;
    } else if (strcmp(name, "host") == 0) {
        host_messages();
    } else if (strcmp(name, "stream") == 0) {
        host_stream();
    } else if (strcmp(name, "queries") == 0) {
        void *entry = dlsym(dlopen("libcuda.so.1", RTLD_NOW), "cuPointerGetAttribute");
        for (int threads = 1; threads <= 8 && rank == 0; threads *= 8) {
            queries("linked", cuPointerGetAttribute, threads);
            queries("looked up", entry, threads);
        }
    } else if (kind < KINDS && strncmp(name, "kept/", 5) == 0) {
        device_messages(kind, 16 * MIB);
    } else if (kind < KINDS && strncmp(name, "sizes/", 6) == 0) {
        every_size(kind);
    } else if (kind < KINDS && strncmp(name, "new/", 4) == 0) {
        exchange(title, kind, true);
    } else if (kind < KINDS && strncmp(name, "same/", 5) == 0) {
        exchange(name, kind, false);
    } else if (kind < KINDS && strncmp(name, "over/", 5) == 0) {
        over_plain(kind, 32 * KIB);
        over_plain(kind, 2 * MIB);
        over_plain(kind, 16 * MIB);
    } else if (kind < KINDS && strncmp(name, "held/", 5) == 0) {
        held(kind);
    } else {
        fail("no row is named %s", name);
    }
}

int main(int argc, char **argv)
{
    start(&argc, &argv, MPI_THREAD_SINGLE);
    for (int i = 1; i < argc; i++) {
        row(argv[i]);
    }
    if (argc == 1) {
        host_messages();
        for (size_t size = 8; size <= 16 * MIB; size *= 8) {
            device_messages(PLAIN, size);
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
