/* MPI on GPU buffers, with the data checked in every message. Needs three ranks.
 *
 *   cases [CASE[/KIND]...]     with no argument, every case on every kind that it takes
 *
 * Prints "ok NAME" or "skip NAME: why" for each, and stops at the first "FAIL". */
#include "buffers.h"

#include <cuda.h>
#include <gpumem/gpumem.h>
#include <gpumem/sim.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* Large enough for every MPICH to share the buffer, and not copy it through the host. */
#define SHARED_SIZE (2 * MIB)

#ifdef OPEN_MPI
#define STAGES_UNEXPORTABLE 1
#define HAS_STREAMS 0
#define SHARES_POOLS 0
#else
/* From 4.3 MPICH can stage memory that cannot be exported. */
#define STAGES_UNEXPORTABLE (MPICH_NUMVERSION >= 40300000)
#define HAS_STREAMS (MPICH_NUMVERSION >= 40100000)
/* 3.4.1 calls the core, which shares an exportable pool. The adapters do not. */
#define SHARES_POOLS (MPICH_NUMVERSION < 40000000)
#endif

/* Every rank draws the same seeds, and none twice, so old data never passes for new. */
static uint32_t next_seed(void)
{
    static uint32_t seed;
    return ++seed;
}

static void transfer(int from, int to, void *ptr, size_t size)
{
    uint32_t seed = next_seed();
    if (rank == from) {
        write_pattern(ptr, size, seed);
        send_to(to, 0, ptr, size);
    } else if (rank == to) {
        receive_from(from, 0, ptr, size);
        check_pattern(ptr, size, seed);
    }
}

/* Each size as a whole buffer, then as a slice whose neighbours must stay untouched. */
static void messages(enum kind kind)
{
    const size_t margin = 4 * KIB + 8;
    for (size_t size = 8; size <= 16 * MIB; size *= 8) {
        struct buffer whole = buffer_new(kind, size);
        struct buffer host = buffer_new(HOST, size);
        transfer(0, 1, whole.ptr, size);
        transfer(1, 0, whole.ptr, size);
        transfer(0, 1, rank == 0 ? whole.ptr : host.ptr, size);
        transfer(1, 0, rank == 0 ? whole.ptr : host.ptr, size);
        buffer_free(whole);
        buffer_free(host);

        struct buffer outer = buffer_new(kind, size + 2 * margin);
        char *slice = outer.ptr + margin;
        write_pattern(outer.ptr, margin, 0);
        write_pattern(slice + size, margin, 0);
        transfer(0, 1, slice, size);
        transfer(1, 0, slice, size);
        check_pattern(outer.ptr, margin, 0);
        check_pattern(slice + size, margin, 0);
        buffer_free(outer);
    }
}

static void reallocate_for(int receivers, enum kind kind)
{
    static const size_t sizes[] = {2 * MIB,   2 * MIB,   2 * MIB, 64 * KIB, 64 * KIB,
                                   64 * KIB,  6 * MIB,   4 * MIB, 2 * MIB,  2 * MIB};
    for (size_t round = 0; round < COUNT(sizes); round++) {
        struct buffer buffer = buffer_new(kind, sizes[round]);
        for (int receiver = 1; receiver <= receivers; receiver++) {
            transfer(0, receiver, buffer.ptr, buffer.size);
        }
        buffer_free(buffer);
    }
}

static void reallocate(enum kind kind)
{
    reallocate_for(1, kind);
}

static void several_receivers(enum kind kind)
{
    reallocate_for(2, kind);
}

/* gpumem's cache for this kind goes on serving between messages. */
static void cached(enum kind kind)
{
    uint64_t before = cache_hits(kind), total;
    for (int round = 0; round < 4; round++) {
        several_receivers(kind);
        /* These sizes share blocks, whose peers keep their mappings. */
        for (int i = 0; i < 12; i++) {
            size_t most = i < 4 ? KIB : i < 8 ? 256 * KIB : 4 * MIB;
            struct buffer small = buffer_new(kind, most - (i + round) % 4 * (most / 64));
            transfer(0, 1, small.ptr, small.size);
            buffer_free(small);
        }
    }
    /* The third rank sends nothing, so its hits prove nothing. */
    uint64_t hits = rank < 2 ? cache_hits(kind) - before : 0;
    MUST(MPI_Allreduce(&hits, &total, 1, MPI_UINT64_T, MPI_SUM, MPI_COMM_WORLD));
    if (total == 0) {
        fail("no hit in the cache");
    }
    if (rank == 0) {
        printf("%lu hits for %s\n", total, kind_names[kind]);
    }
    if (kind == PLAIN && on_simulator()) {
        uint64_t opens = LOOK_UP(gpumem_sim_calls)("cuIpcOpenMemHandle_v2");
        MUST(MPI_Allreduce(&opens, &total, 1, MPI_UINT64_T, MPI_SUM, MPI_COMM_WORLD));
        if (total == 0) {
            fail("the MPI staged every message, so its sharing went untested");
        }
    }
}

/* The receiver matches a new buffer's second message before its first. */
static void out_of_order(enum kind kind)
{
    for (int round = 0; round < 4; round++) {
        struct buffer buffer = buffer_new(kind, SHARED_SIZE);
        uint32_t seed = next_seed();
        if (rank == 0) {
            MPI_Request first;
            write_pattern(buffer.ptr, buffer.size, seed);
            MUST(MPI_Isend(buffer.ptr, SHARED_SIZE, MPI_BYTE, 1, 1, MPI_COMM_WORLD, &first));
            send_to(1, 2, buffer.ptr, buffer.size);
            MUST(MPI_Wait(&first, MPI_STATUS_IGNORE));
        }
        for (int tag = 2; rank == 1 && tag > 0; tag--) {
            write_pattern(buffer.ptr, buffer.size, 0);
            receive_from(0, tag, buffer.ptr, buffer.size);
            check_pattern(buffer.ptr, buffer.size, seed);
        }
        buffer_free(buffer);
    }
}

/* A window outlives messages from its buffer, and the next window lies at the same address. */
static void windows(enum kind kind)
{
    struct buffer local = buffer_new(PLAIN, SHARED_SIZE);
    for (int round = 0; round < 3; round++) {
        struct buffer exposed = buffer_new(kind, SHARED_SIZE);
        uint32_t seed = next_seed();
        MPI_Win window;
        MUST(MPI_Win_create(exposed.ptr, SHARED_SIZE, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &window));
        transfer(0, 1, exposed.ptr, exposed.size);
        write_pattern(local.ptr, local.size, rank == 1 ? seed : 0);
        MUST(MPI_Win_fence(0, window));
        if (rank == 1) {
            MUST(MPI_Put(local.ptr, SHARED_SIZE, MPI_BYTE, 0, 0, SHARED_SIZE, MPI_BYTE, window));
        }
        MUST(MPI_Win_fence(0, window));
        if (rank == 2) {
            MUST(MPI_Get(local.ptr, SHARED_SIZE, MPI_BYTE, 0, 0, SHARED_SIZE, MPI_BYTE, window));
        }
        MUST(MPI_Win_fence(0, window));
        check_pattern(rank == 0 ? exposed.ptr : local.ptr, SHARED_SIZE, seed);
        MUST(MPI_Win_free(&window));
        buffer_free(exposed);
    }
    buffer_free(local);
}

/* Each rank gets rank 0's pattern, and then every rank's. */
static void collectives(enum kind kind)
{
    for (int round = 0; round < 2; round++) {
        struct buffer own = buffer_new(kind, SHARED_SIZE);
        struct buffer all = buffer_new(kind, 3 * SHARED_SIZE);
        uint32_t seeds[] = {next_seed(), next_seed(), next_seed()};
        write_pattern(own.ptr, own.size, seeds[rank]);
        MUST(MPI_Allgather(own.ptr, SHARED_SIZE, MPI_BYTE, all.ptr, SHARED_SIZE, MPI_BYTE,
                           MPI_COMM_WORLD));
        MUST(MPI_Bcast(own.ptr, SHARED_SIZE, MPI_BYTE, 0, MPI_COMM_WORLD));
        check_pattern(own.ptr, own.size, seeds[0]);
        for (int from = 0; from < 3; from++) {
            check_pattern(all.ptr + from * SHARED_SIZE, SHARED_SIZE, seeds[from]);
        }
        buffer_free(own);
        buffer_free(all);
    }
}

/* The sender maps and unmaps segments beside two messages that are on their way, as PyTorch's
 * expandable segments do. The receivers take them in either order. */
static void changing_range(enum kind kind)
{
    enum { SEGMENTS = 8, SIZE = SEGMENT + 4 * KIB };
    static const int changes[] = {2, 0, 7, 2, 6, 6, 1, 0, 7, 1, 2, 2};
    struct buffer range = buffer_new(kind, SEGMENTS * SEGMENT);
    char *first = range.ptr + 3 * SEGMENT + 512, *second = range.ptr + 5 * SEGMENT - 8 * KIB;
    bool is_unmapped[SEGMENTS] = {false};
    for (size_t round = 0; round < COUNT(changes); round++) {
        int receiver = round < 6 ? 1 : 1 + round / 2 % 2, change = changes[round];
        uint32_t seeds[] = {next_seed(), next_seed()};
        char *messages[] = {first, second};
        MPI_Request requests[2];
        for (int i = 0; i < 2 && rank == 0; i++) {
            write_pattern(messages[i], SIZE, seeds[i]);
            MUST(MPI_Isend(messages[i], SIZE, MPI_BYTE, receiver, i, MPI_COMM_WORLD, &requests[i]));
            if (i == 0 && (is_unmapped[change] ^= true)) {
                MUST(cuMemUnmap((CUdeviceptr)range.ptr + change * SEGMENT, SEGMENT));
            } else if (i == 0) {
                map_segment(range.ptr + change * SEGMENT, kind);
            }
        }
        MUST(MPI_Barrier(MPI_COMM_WORLD));
        for (int turn = 0; turn < 2 && rank == receiver; turn++) {
            int i = (turn + round) % 2;
            MUST(MPI_Irecv(messages[i], SIZE, MPI_BYTE, 0, i, MPI_COMM_WORLD, &requests[i]));
        }
        if (rank == 0 || rank == receiver) {
            MUST(MPI_Wait(&requests[0], MPI_STATUS_IGNORE));
            MUST(MPI_Wait(&requests[1], MPI_STATUS_IGNORE));
            check_pattern(first, SIZE, seeds[0]);
            check_pattern(second, SIZE, seeds[1]);
        }
    }
    buffer_free(range);
}

static uint64_t mappings_in_use(void)
{
    gpumem_stats_t stats;
    MUST(LOOK_UP(gpumem_get_stats)(&stats, sizeof stats));
    return stats.mappings_in_use;
}

/* The messages go through gpumem's mappings, which end at the free though the MPI never closes them. */
static void given_back(enum kind kind)
{
    struct buffer buffers[4], first = buffer_new(kind, SHARED_SIZE);
    /* smcuda copies the first messages, while it finds out whether it can share. */
    transfer(0, 1, first.ptr, first.size);
    transfer(1, 0, first.ptr, first.size);
    buffer_free(first);
    for (size_t i = 0; i < COUNT(buffers); i++) {
        buffers[i] = buffer_new(kind, 4 * MIB);
        /* smcuda also copies the first message from each of the program's VMM buffers. */
        transfer(0, 1, buffers[i].ptr, buffers[i].size);
        transfer(0, 1, buffers[i].ptr, buffers[i].size);
    }
    uint64_t own = mappings_in_use(), all;
    MUST(MPI_Allreduce(&own, &all, 1, MPI_UINT64_T, MPI_SUM, MPI_COMM_WORLD));
    if (all < COUNT(buffers)) {
        fail("only %lu buffers were mapped, so the MPI copied the rest through the host", all);
    }
    for (size_t i = 0; i < COUNT(buffers); i++) {
        buffer_free(buffers[i]);
    }
    MUST(LOOK_UP(gpumem_trim)());
    MUST(MPI_Barrier(MPI_COMM_WORLD));
    for (int waited = 0; mappings_in_use() > 0; waited++) {
        if (waited == 10000) {
            fail("freed memory is still mapped");
        }
        usleep(1000);
    }
    /* Until the ended mappings are closed, VMM memory at their addresses would be copied through the host. */
    MUST(LOOK_UP(gpumem_trim)());
    MUST(MPI_Barrier(MPI_COMM_WORLD));
}

static void keep_larger(void *input, void *output, int *count, MPI_Datatype *type)
{
    const uint64_t *from = input;
    uint64_t *to = output;
    (void)type;
    for (int i = 0; i < *count; i++) {
        to[i] = from[i] > to[i] ? from[i] : to[i];
    }
}

/* A user's operation runs on the CPU, so MPICH must know that the buffer is not the host's. */
static void user_reduction(enum kind kind)
{
    struct buffer input = buffer_new(kind, SHARED_SIZE);
    struct buffer output = buffer_new(kind, SHARED_SIZE);
    uint32_t seed = next_seed();
    MPI_Op operation;
    MUST(MPI_Op_create(keep_larger, 1, &operation));
    write_pattern(input.ptr, SHARED_SIZE, rank == 1 ? seed : 0);
    MUST(MPI_Allreduce(input.ptr, output.ptr, SHARED_SIZE / 8, MPI_UINT64_T, operation,
                       MPI_COMM_WORLD));
    check_pattern(output.ptr, SHARED_SIZE, seed);
    MUST(MPI_Op_free(&operation));
    buffer_free(input);
    buffer_free(output);
}

static void *free_buffer(void *buffer)
{
    MUST(cudaSetDevice(0));
    buffer_free(*(struct buffer *)buffer);
    return NULL;
}

/* A thread that makes no MPI call frees each buffer while the next one is being sent. */
static void freeing_thread(enum kind kind)
{
    struct buffer previous = buffer_new(kind, SHARED_SIZE);
    for (int round = 0; round < 8; round++) {
        struct buffer current = buffer_new(kind, SHARED_SIZE);
        pthread_t thread;
        if (rank == 0) {
            MUST(pthread_create(&thread, NULL, free_buffer, &previous));
        }
        transfer(0, 1, current.ptr, current.size);
        if (rank == 0) {
            MUST(pthread_join(thread, NULL));
        } else {
            buffer_free(previous);
        }
        previous = current;
    }
    buffer_free(previous);
}

#if HAS_STREAMS
/* With MPIR_CVAR_CH4_ENABLE_STREAM_WORKQ=1 this uses MPL's events, and otherwise host functions. */
static void enqueued(enum kind kind)
{
    const int size = 4 * KIB;
    cudaStream_t gpu_stream;
    MPI_Info info;
    MPIX_Stream stream;
    MPI_Comm comm;
    MUST(cudaStreamCreateWithFlags(&gpu_stream, cudaStreamNonBlocking));
    MUST(MPI_Info_create(&info));
    MUST(MPI_Info_set(info, "type", "cudaStream_t"));
    MUST(MPIX_Info_set_hex(info, "value", &gpu_stream, sizeof gpu_stream));
    MUST(MPIX_Stream_create(info, &stream));
    MUST(MPIX_Stream_comm_create(MPI_COMM_WORLD, stream, &comm));

    struct buffer staged = buffer_new(PLAIN, size);
    struct buffer message = buffer_new(kind, size);
    uint32_t seed = next_seed();
    write_pattern(staged.ptr, size, rank == 0 ? seed : 0);
    write_pattern(message.ptr, size, 0);
    if (rank == 0) {
        MUST(cudaMemcpyAsync(message.ptr, staged.ptr, size, cudaMemcpyDefault, gpu_stream));
        MUST(MPIX_Send_enqueue(message.ptr, size, MPI_BYTE, 1, 0, comm));
    } else if (rank == 1) {
        MUST(MPIX_Recv_enqueue(message.ptr, size, MPI_BYTE, 0, 0, comm, MPI_STATUS_IGNORE));
        MUST(cudaMemcpyAsync(staged.ptr, message.ptr, size, cudaMemcpyDefault, gpu_stream));
    }
    bool needs_progress = getenv("MPIR_CVAR_CH4_ENABLE_STREAM_WORKQ") != NULL;
    while (cudaStreamQuery(gpu_stream) == cudaErrorNotReady) {
        if (needs_progress) {
            MUST(MPIX_Stream_progress(stream));
        }
    }
    check_pattern(staged.ptr, size, rank <= 1 ? seed : 0);

    buffer_free(staged);
    buffer_free(message);
    MUST(MPI_Comm_free(&comm));
    MUST(MPIX_Stream_free(&stream));
    MUST(MPI_Info_free(&info));
    MUST(cudaStreamDestroy(gpu_stream));
}
#endif

#if !STAGES_UNEXPORTABLE
/* The sender gets an error, and the job goes on. run.py checks the line in the log. */
static void refused(enum kind kind)
{
    struct buffer buffer = buffer_new(kind, SHARED_SIZE);
    if (rank == 0 && MPI_Send(buffer.ptr, SHARED_SIZE, MPI_BYTE, 1, 0, MPI_COMM_WORLD) == 0) {
        fail("the send succeeded with no receive");
    }
    buffer_free(buffer);
    reallocate(PLAIN);
}
#endif

#define ONLY(kind) (1u << (kind))
#define EXPORTABLE (ONLY(PLAIN) | ONLY(NCCL) | ONLY(STOCK_NCCL) | ONLY(VMM))
#define IF_STAGED(kind) (STAGES_UNEXPORTABLE ? ONLY(kind) : 0)
#define ON_DEVICE (EXPORTABLE | ONLY(ASYNC))
#define SENDABLE_POOL (SHARES_POOLS ? ONLY(POOL) : IF_STAGED(POOL))

static const struct test {
    const char *name;
    void (*run)(enum kind kind);
    unsigned kinds;
} tests[] = {
    {"messages", messages, ON_DEVICE | ONLY(MANAGED) | ONLY(PINNED)},
    {"reallocate", reallocate, ON_DEVICE | SENDABLE_POOL},
    {"several-receivers", several_receivers, ON_DEVICE},
    {"out-of-order", out_of_order, ON_DEVICE},
    {"windows", windows, ON_DEVICE},
    {"collectives", collectives, ON_DEVICE},
    {"user-reduction", user_reduction, ON_DEVICE},
    {"freeing-thread", freeing_thread, ONLY(PLAIN) | ONLY(NCCL) | ONLY(VMM)},
    /* These run only as NAME/KIND, because they need `gpumem run`. */
    {"changing-range", changing_range, 0},
    {"given-back", given_back, 0},
    /* Runs only as cached/KIND, because it needs `gpumem run --cache`. */
    {"cached", cached, 0},
#if HAS_STREAMS
    /* Runs only as enqueued/KIND, because it needs MPIR_CVAR_CH4_RESERVE_VCIS=1. */
    {"enqueued", enqueued, 0},
#endif
#if !STAGES_UNEXPORTABLE
    {"refused", refused, (ONLY(ASYNC) | ONLY(POOL)) & ~SENDABLE_POOL},
#endif
};

/* gpumem's pool needs the interception. Without it, only an MPI that stages can send such memory. */
static unsigned kinds_of(const struct test *test)
{
    bool is_served = on_gpumem() && LOOK_UP(gpumem_is_intercepting)();
    bool stages = STAGES_UNEXPORTABLE || getenv("MPI_STAGES_ANY_MEMORY");
    if (strcmp(test->name, "refused") == 0) {
        return stages ? 0 : is_served ? test->kinds & ~ONLY(ASYNC) : test->kinds;
    }
    return is_served || stages ? test->kinds : test->kinds & ~ONLY(ASYNC);
}

/* Runs what `choice` names, or everything for NULL, and returns how many that was. */
static int run(const char *choice)
{
    int matches = 0;
    for (const struct test *test = tests; test < tests + COUNT(tests); test++) {
        for (enum kind kind = 0; kind < KINDS; kind++) {
            char name[64];
            snprintf(name, sizeof name, "%s/%s", test->name, kind_names[kind]);
            bool usual = (kinds_of(test) & ONLY(kind)) && (!choice || !strcmp(choice, test->name));
            if (!usual && (!choice || strcmp(choice, name) != 0)) {
                continue;
            }
            matches++;
            bool available = kind_is_available(kind);
            if (available) {
                test->run(kind);
                MUST(MPI_Barrier(MPI_COMM_WORLD));
            }
            if (rank == 0) {
                printf(available ? "ok %s\n" : "skip %s: no such allocator here\n", name);
            }
        }
    }
    return matches;
}

int main(int argc, char **argv)
{
    int ranks;
    start(&argc, &argv, getenv("MPIR_CVAR_CH4_RESERVE_VCIS") ? MPI_THREAD_MULTIPLE
                                                             : MPI_THREAD_FUNNELED);
    MUST(MPI_Comm_size(MPI_COMM_WORLD, &ranks));
    if (ranks != 3) {
        fail("these cases need 3 ranks, not %d", ranks);
    }
    if (argc == 1) {
        run(NULL);
    }
    for (int i = 1; i < argc; i++) {
        if (run(argv[i]) == 0) {
            fail("no case is named %s", argv[i]);
        }
    }
    MUST(MPI_Finalize());
    return 0;
}
