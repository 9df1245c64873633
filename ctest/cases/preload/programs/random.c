/* preload-random SEED STEPS: makes random memory calls, right and wrong, and prints every return
 * code, last error and checksum. Nothing that it prints depends on an address or a clock. */
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <gpumem/gpumem.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { SLOTS = 12, EDGE = 256, RESETS = 2 };

struct block {
    char *ptr;
    size_t size;
    bool is_pinned;
};

static struct block blocks[SLOTS];
static cudaStream_t worker;
static cudaStream_t captured;
static uint64_t state;

static unsigned below(unsigned bound)
{
    state = state * 6364136223846793005u + 1442695040888963407u;
    return (unsigned)(state >> 33) % bound;
}

/* The last error is cleared only sometimes, so that a success must leave it alone. */
static int show(const char *call, cudaError_t code)
{
    printf("%s = %d, last %d\n", call, code, below(3) ? cudaPeekAtLastError() : cudaGetLastError());
    if (code == cudaErrorLaunchFailure || code == cudaErrorIllegalAddress) {
        exit(3);
    }
    return code;
}
#define SHOW(call) show(#call, call)

static size_t random_size(void)
{
    static const size_t sizes[] = {1, 500, 4096, 70000, 1 << 20, 2 << 20, (2 << 20) + 1, 5 << 20};
    return sizes[below(sizeof sizes / sizeof *sizes)] + below(2) * below(64);
}

static size_t edge_of(const struct block *block)
{
    return block->size < EDGE ? block->size : EDGE;
}

static void write_edges(const struct block *block)
{
    size_t edge = edge_of(block);
    SHOW(cudaMemsetAsync(block->ptr, below(256), edge, worker));
    SHOW(cudaMemsetAsync(block->ptr + block->size - edge, below(256), edge, worker));
}

static void read_edges(struct block *block)
{
    unsigned char bytes[2 * EDGE] = {0};
    size_t edge = edge_of(block);
    SHOW(cudaStreamSynchronize(worker));
    SHOW(cudaMemcpy(bytes, block->ptr, edge, cudaMemcpyDefault));
    SHOW(cudaMemcpy(bytes + EDGE, block->ptr + block->size - edge, edge, cudaMemcpyDefault));
    unsigned sum = 0;
    for (size_t i = 0; i < sizeof bytes; i++) {
        sum = 31 * sum + bytes[i];
    }
    printf("data %u\n", sum);
}

static void allocate(struct block *block)
{
    size_t pitch;
    bool is_waited_for = below(2);
    block->size = random_size();
    block->is_pinned = false;
    switch (below(12)) {
    case 0:
        SHOW(cudaMallocPitch((void **)&block->ptr, &pitch, block->size, 1));
        break;
    case 1:
        SHOW(cudaMallocAsync((void **)&block->ptr, block->size, worker));
        /* cudaFree does not wait for work on a pool's memory. */
        is_waited_for = true;
        break;
    case 2:
    case 3:
        SHOW(cudaMallocManaged((void **)&block->ptr, block->size, cudaMemAttachGlobal));
        break;
    case 4:
    case 5:
        block->is_pinned = true;
        block->size += below(8) ? 0 : 16 << 20;
        SHOW(cudaHostAlloc((void **)&block->ptr, block->size, below(8)));
        break;
    default:
        SHOW(cudaMalloc((void **)&block->ptr, block->size));
    }
    write_edges(block);
    if (is_waited_for) {
        SHOW(cudaStreamSynchronize(worker));
    }
}

static void release(struct block *block)
{
    if (SHOW(block->is_pinned ? cudaFreeHost(block->ptr) : cudaFree(block->ptr)) == cudaSuccess) {
        *block = (struct block){.size = block->size};
    }
}

/* A late write from the last owner would show in the next one's data. */
static void release_while_written(struct block *block)
{
    cudaStream_t other;
    SHOW(cudaStreamCreateWithFlags(&other, cudaStreamNonBlocking));
    release(block);
    if (SHOW(cudaMalloc((void **)&block->ptr, block->size)) == cudaSuccess) {
        SHOW(cudaMemsetAsync(block->ptr, 0xee, block->size, other));
        release(block);
    }
    SHOW(cudaStreamDestroy(other));
    SHOW(cudaMalloc((void **)&block->ptr, block->size));
    write_edges(block);
}

static void release_in_stream_order(struct block *block)
{
    if (SHOW(cudaFreeAsync(block->ptr, worker)) == cudaSuccess) {
        block->ptr = NULL;
    }
    SHOW(cudaStreamSynchronize(worker));
}

/* On a block of its own: a pool's frees are not done when they return. */
static void use_after_free(struct block *unused)
{
    cudaIpcMemHandle_t handle;
    char *freed;
    (void)unused;
    SHOW(cudaMalloc((void **)&freed, random_size() + 1));
    SHOW(cudaFree(freed + 1));
    SHOW(cudaFree(freed));
    SHOW(cudaFree(freed));
    SHOW(cudaFree(freed + 1));
    SHOW(cudaIpcGetMemHandle(&handle, freed));
    SHOW(cudaFreeAsync(freed, worker));
}

static void misuse_other_kinds(struct block *unused)
{
    char *freed;
    (void)unused;
    bool is_pinned = below(2);
    size_t size = random_size() + 1 + (below(8) ? 0 : 16 << 20);
    SHOW(is_pinned ? cudaMallocHost((void **)&freed, size)
                   : cudaMallocManaged((void **)&freed, size, 1 + below(2)));
    SHOW(cudaHostUnregister(freed));
    SHOW(is_pinned ? cudaFree(freed) : cudaFreeHost(freed));
    SHOW(cudaFreeAsync(freed, worker));
    for (int round = 0; round < 2; round++) {
        SHOW(is_pinned ? cudaFreeHost(freed + 1) : cudaFree(freed + 1));
        SHOW(is_pinned ? cudaFreeHost(freed) : cudaFree(freed));
    }
}

static void export(struct block *block)
{
    cudaIpcMemHandle_t handle;
    SHOW(cudaIpcGetMemHandle(&handle, block->ptr + below(2) * (block->size - 1)));
}

static void ask_for_nonsense(struct block *unused)
{
    void *ptr = &ptr;
    size_t available;
    size_t total;
    (void)unused;
    switch (below(7)) {
    case 0:
        SHOW(cudaMalloc(&ptr, 0));
        printf("null %d\n", ptr == NULL);
        break;
    case 1:
        SHOW(cudaMalloc(NULL, 4096));
        break;
    case 2:
        /* Rarely, since it empties the cache. */
        SHOW(cudaMalloc(&ptr, below(4) ? 0 : SIZE_MAX >> below(2) * 20));
        printf("null %d\n", ptr == NULL);
        break;
    case 3:
        SHOW(cudaFree(NULL));
        break;
    case 4:
        SHOW(cudaFree(&ptr));
        break;
    default:
        SHOW(cudaMemGetInfo(&available, &total));
        printf("total %zu, enough %d\n", total, available <= total);
    }
}

static void *call_during_capture(void *argument)
{
    enum cudaStreamCaptureMode mode = below(3);
    struct block *block = argument;
    SHOW(cudaThreadExchangeStreamCaptureMode(&mode));
    void *ptr;
    if (below(2)) {
        release(block);
    } else if (SHOW(cudaMalloc(&ptr, random_size())) == cudaSuccess) {
        SHOW(cudaFree(ptr));
        SHOW(cudaFree(ptr));
    }
    SHOW(cudaThreadExchangeStreamCaptureMode(&mode));
    return NULL;
}

static void capture(struct block *block)
{
    cudaGraph_t graph;
    pthread_t thread;
    /* A free that a capture allows need not wait. */
    SHOW(cudaStreamSynchronize(worker));
    SHOW(cudaStreamBeginCapture(captured, below(3)));
    if (below(2) && pthread_create(&thread, NULL, call_during_capture, block) == 0) {
        pthread_join(thread, NULL);
    } else {
        call_during_capture(block);
    }
    if (SHOW(cudaStreamEndCapture(captured, &graph)) == cudaSuccess) {
        SHOW(cudaGraphDestroy(graph));
    }
}

static void create_streams(void)
{
    SHOW(cudaStreamCreateWithFlags(&worker, cudaStreamNonBlocking));
    SHOW(cudaStreamCreateWithFlags(&captured, cudaStreamNonBlocking));
}

static void reset(void)
{
    void *lost;
    SHOW(cudaMalloc(&lost, 4096));
    SHOW(cudaDeviceReset());
    SHOW(cudaFree(lost));
    memset(blocks, 0, sizeof blocks);
    create_streams();
}

int main(int argc, char **argv)
{
    static void (*const actions[])(struct block *) = {
        release,        release, release,          read_edges, read_edges, release_while_written,
        use_after_free, export,  ask_for_nonsense, capture,    release_in_stream_order,
        misuse_other_kinds,
    };
    if (argc != 3) {
        fputs("usage: preload-random SEED STEPS\n", stderr);
        return 2;
    }
    /* So that a crash shows its call. */
    setvbuf(stdout, NULL, _IOLBF, 0);
    state = strtoull(argv[1], NULL, 10);
    long steps = atol(argv[2]);
    create_streams();
    for (long step = 1; step <= steps; step++) {
        struct block *block = &blocks[below(SLOTS)];
        if (step % (steps / (RESETS + 1) + 1) == 0) {
            reset();
        } else if (block->ptr == NULL) {
            allocate(block);
        } else {
            actions[below(sizeof actions / sizeof *actions)](block);
        }
    }
    gpumem_stats_t stats;
    __typeof__(&gpumem_get_stats) get_stats = dlsym(RTLD_DEFAULT, "gpumem_get_stats");
    puts("end");
    if (get_stats != NULL && get_stats(&stats, sizeof stats) == GPUMEM_SUCCESS) {
        printf("%ld hits\n", (long)(stats.malloc_hits + stats.pinned_hits + stats.managed_hits));
    }
    return 0;
}
