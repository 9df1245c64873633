/* preload-crowding SEED STEPS: two processes fill one device at random, in every way and beside
 * unfinished work and captures. It asks only for what must fit or cannot fit, so every run of one
 * seed prints the same lines, and a line says so if a call waits for the unfinished work. */
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <gpumem/gpumem.h>
#include <gpumem/nccl_mem.h>
#include <semaphore.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define PAGE ((size_t)2 << 20)
#define GPUMEM(name) ((__typeof__(name) *)dlsym(RTLD_DEFAULT, #name))

enum { SLOTS = 10 };
enum kind { PLAIN, NCCL, VMM, ASYNC, IN_PEER, KINDS };

struct block {
    enum kind kind;
    void *ptr;
    size_t size;
};

static struct block blocks[SLOTS];
static cudaStream_t stream;
static cudaStream_t held_stream;
static sem_t may_end;
static bool is_held;
static int peer;
static size_t capacity;
/* The driver's own bookkeeping, and the pages that small blocks share. */
static size_t slack;
static unsigned long state;

static size_t below(size_t bound)
{
    state = state * 6364136223846793005u + 1442695040888963407u;
    return (state >> 33) % bound;
}

static void require(int code, int line)
{
    if (code != 0) {
        printf("line %d failed with %d\n", line, code);
        exit(3);
    }
}
#define REQUIRE(call) require((int)(call), __LINE__)

static size_t in_pages(size_t size)
{
    return (size + PAGE - 1) / PAGE * PAGE;
}

static int map_new(void **ptr, size_t size)
{
    CUmemAllocationProp properties = {.type = CU_MEM_ALLOCATION_TYPE_PINNED,
                                      .location.type = CU_MEM_LOCATION_TYPE_DEVICE};
    CUmemAccessDesc access = {properties.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    CUmemGenericAllocationHandle handle;
    CUresult code = cuMemCreate(&handle, size, &properties, 0);
    if (code == CUDA_SUCCESS) {
        REQUIRE(cuMemAddressReserve((CUdeviceptr *)ptr, size, 0, 0, 0));
        REQUIRE(cuMemMap((CUdeviceptr)*ptr, size, 0, handle, 0));
        REQUIRE(cuMemSetAccess((CUdeviceptr)*ptr, size, &access, 1));
        REQUIRE(cuMemRelease(handle));
    }
    return (int)code;
}

/* The peer allocates a block that has no address, and frees one that has. */
static void ask_peer(struct block *block)
{
    REQUIRE(write(peer, block, sizeof *block) != sizeof *block);
    REQUIRE(read(peer, block, sizeof *block) != sizeof *block);
}

static _Noreturn void serve_as_peer(void)
{
    struct block block;
    REQUIRE(cudaFree(NULL));
    while (read(peer, &block, sizeof block) == sizeof block) {
        if (block.ptr != NULL) {
            REQUIRE(cudaFree(block.ptr));
        } else if (cudaMalloc(&block.ptr, block.size) != cudaSuccess) {
            block.ptr = NULL;
        }
        REQUIRE(write(peer, &block, sizeof block) != sizeof block);
    }
    _exit(0);
}

static bool allocate(struct block *block)
{
    int code = 0;
    block->ptr = NULL;
    if (block->kind == PLAIN) {
        code = (int)cudaMalloc(&block->ptr, block->size);
    } else if (block->kind == ASYNC) {
        code = (int)cudaMallocAsync(&block->ptr, block->size, stream);
    } else if (block->kind == IN_PEER) {
        ask_peer(block);
    } else if (block->kind == NCCL && GPUMEM(ncclMemAlloc) != NULL) {
        code = (int)GPUMEM(ncclMemAlloc)(&block->ptr, block->size);
    } else {
        code = map_new(&block->ptr, in_pages(block->size));
    }
    cudaGetLastError();
    block->ptr = code == 0 ? block->ptr : NULL;
    return block->ptr != NULL;
}

static double seconds(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec * 1e-9;
}

/* gpumem takes a neighbour for stopped after 100 ms, which a starved one can miss. So a failure
 * that took that long gets a few more tries, and a quicker one stands. */
static bool fits(struct block *block)
{
    for (int tries = 0; tries < 5; tries++) {
        double started = seconds();
        if (allocate(block) || seconds() - started < 0.1) {
            break;
        }
    }
    return block->ptr != NULL;
}

static void release(struct block *block)
{
    if (block->kind == PLAIN) {
        REQUIRE(cudaFree(block->ptr));
    } else if (block->kind == ASYNC) {
        REQUIRE(cudaFreeAsync(block->ptr, stream));
        REQUIRE(cudaStreamSynchronize(stream));
    } else if (block->kind == IN_PEER) {
        ask_peer(block);
    } else if (block->kind == NCCL && GPUMEM(ncclMemFree) != NULL) {
        REQUIRE(GPUMEM(ncclMemFree)(block->ptr));
    } else {
        REQUIRE(cuMemUnmap((CUdeviceptr)block->ptr, in_pages(block->size)));
        REQUIRE(cuMemAddressFree((CUdeviceptr)block->ptr, in_pages(block->size)));
    }
    block->ptr = NULL;
}

/* Stock's cudaFree would wait for the unfinished work. */
static bool can_release(const struct block *block)
{
    return block->kind != PLAIN || !is_held;
}

static size_t unused_bytes(void)
{
    size_t unused = capacity;
    for (size_t i = 0; i < SLOTS; i++) {
        unused -= blocks[i].ptr != NULL ? in_pages(blocks[i].size) : 0;
    }
    return unused;
}

/* Few sizes, so that they come again; several lie just above a power of two. */
static size_t random_size(void)
{
    static const size_t parts[] = {4096, 256, 64, 64, 32, 16};
    size_t edge = (size_t)1 << (63 - __builtin_clzl(capacity / parts[below(6)]));
    size_t room = unused_bytes() > slack ? unused_bytes() - slack : 0;
    size_t size = below(40) == 0 ? room : edge + below(2) * 513;
    return size < room ? size : room / PAGE * PAGE;
}

static void use_slot(void)
{
    struct block *block = &blocks[below(SLOTS)];
    if (block->ptr == NULL) {
        *block = (struct block){below(2) ? PLAIN : (enum kind)below(KINDS), NULL, random_size()};
        block->kind = below(6) == 0 ? ASYNC : block->kind;
        if (block->size > 0) {
            printf("kind %d fits: %d\n", block->kind, fits(block));
        }
    } else if (can_release(block)) {
        release(block);
    }
}

static void ask_for_too_much(void)
{
    struct block block = {(enum kind)below(KINDS), NULL, unused_bytes() + 2 * slack};
    printf("kind %d, too much, is refused: %d\n", block.kind, !allocate(&block));
}

static void take_what_is_reported(void)
{
    size_t total;
    struct block block = {VMM, NULL, 0};
    REQUIRE(cudaMemGetInfo(&block.size, &total));
    block.size = block.size > slack + PAGE ? block.size - slack : 0;
    printf("what is reported fits: %d\n", block.size == 0 || fits(&block));
    if (block.ptr != NULL) {
        release(&block);
    }
}

static void wait_for_main_thread(void *unused)
{
    struct timespec deadline = {time(NULL) + 20, 0};
    (void)unused;
    if (sem_timedwait(&may_end, &deadline) != 0) {
        puts("a call waited for unfinished work: 0");
    }
}

static void hold_or_finish_work(void)
{
    is_held = !is_held;
    if (is_held) {
        REQUIRE(cudaLaunchHostFunc(held_stream, wait_for_main_thread, NULL));
    } else {
        sem_post(&may_end);
        REQUIRE(cudaStreamSynchronize(held_stream));
    }
}

static void use_slots_in_a_capture(void)
{
    cudaGraph_t graph;
    cudaStream_t captured;
    REQUIRE(cudaStreamCreateWithFlags(&captured, cudaStreamNonBlocking));
    REQUIRE(cudaStreamBeginCapture(captured, cudaStreamCaptureModeRelaxed));
    use_slot();
    use_slot();
    printf("the capture survives: %d\n", cudaStreamEndCapture(captured, &graph) == cudaSuccess);
    REQUIRE(cudaGraphDestroy(graph));
    REQUIRE(cudaStreamDestroy(captured));
}

/* On a large card most of the random sizes would be too large for the caches, and slow. */
static void take_all_but(size_t wanted)
{
    void *rest;
    if (capacity > wanted) {
        REQUIRE(cudaMalloc(&rest, capacity - wanted));
        capacity = wanted;
    }
}

static void trim(void)
{
    REQUIRE(GPUMEM(gpumem_trim) != NULL ? GPUMEM(gpumem_trim)() : 0);
}

int main(int argc, char **argv)
{
    static void (*const rare[])(void) = {ask_for_too_much, take_what_is_reported,
                                         hold_or_finish_work, use_slots_in_a_capture, trim};
    int ends[2];
    size_t total;
    if (argc != 3 || socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends) != 0) {
        fputs("usage: preload-crowding SEED STEPS\n", stderr);
        return 2;
    }
    setvbuf(stdout, NULL, _IOLBF, 0);
    bool is_peer = fork() == 0;
    peer = ends[is_peer];
    close(ends[!is_peer]);
    if (is_peer) {
        serve_as_peer();
    }
    state = strtoul(argv[1], NULL, 10);
    sem_init(&may_end, 0, 0);
    REQUIRE(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    REQUIRE(cudaStreamCreateWithFlags(&held_stream, cudaStreamNonBlocking));
    ask_peer(&(struct block){IN_PEER, NULL, 0});
    REQUIRE(cudaMemGetInfo(&capacity, &total));
    slack = total / 256;
    /* Runs may start with slightly different amounts, and must still make the same choices. */
    capacity = capacity / (slack / 2) * (slack / 2);
    take_all_but(in_pages(total / 16 + ((size_t)8 << 30)));

    for (long step = atol(argv[2]); step > 0; step--) {
        (below(25) == 0 ? rare[below(5)] : use_slot)();
    }
    if (is_held) {
        hold_or_finish_work();
    }
    close(peer);
    wait(NULL);
    gpumem_stats_t stats;
    puts("end");
    if (GPUMEM(gpumem_get_stats) != NULL && GPUMEM(gpumem_get_stats)(&stats, sizeof stats) == 0) {
        printf("%ld hits\n", (long)(stats.malloc_hits + stats.hits));
    }
    return 0;
}
