/* pool-transcript SCENE [SEED STEPS]: uses stream-ordered memory and prints what the driver's
 * documentation fixes, so it prints the same lines whoever serves the pool. */
#include "transcript.h"

#include <dlfcn.h>
#include <gpumem/gpumem.h>
#include <pthread.h>
#include <string.h>
#include <unistd.h>

#define USED(pool) counter(pool, CU_MEMPOOL_ATTR_USED_MEM_CURRENT)
#define RESERVED(pool) counter(pool, CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT)

CUmemoryPool default_pool;
static CUcontext context;
static CUstream stream;
static CUstream other;
static volatile uint32_t *lets_go;
static unsigned long choices;

void require(int code, const char *file, int line)
{
    if (code != 0) {
        printf("%s:%d failed with %d\n", file, line, code);
        _exit(3);
    }
}

CUstream new_stream(unsigned flags)
{
    CUstream created;
    REQUIRE(cuStreamCreate(&created, flags));
    return created;
}

CUdeviceptr allocate(size_t size, CUstream on)
{
    CUdeviceptr ptr;
    REQUIRE(cuMemAllocAsync(&ptr, size, on));
    return ptr;
}

uint64_t counter(CUmemoryPool pool, CUmemPool_attribute attribute)
{
    uint64_t value;
    REQUIRE(cuMemPoolGetAttribute(pool, attribute, &value));
    return value;
}

void set_threshold(CUmemoryPool pool, uint64_t bytes)
{
    REQUIRE(cuMemPoolSetAttribute(pool, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, &bytes));
}

uint32_t *host_words(size_t count)
{
    void *words;
    REQUIRE(cuMemHostAlloc(&words, 4 * count, CU_MEMHOSTALLOC_DEVICEMAP));
    memset(words, 0, 4 * count);
    return words;
}

void hold(CUstream held)
{
    REQUIRE(cuStreamWaitValue32(held, (CUdeviceptr)lets_go, *lets_go + 1, CU_STREAM_WAIT_VALUE_GEQ));
}

void let_go(void)
{
    *lets_go += 1;
}

void seed_choices(unsigned long seed)
{
    choices = seed;
}

size_t below(size_t bound)
{
    choices = choices * 6364136223846793005u + 1442695040888963407u;
    return (choices >> 33) % bound;
}

static void start(void)
{
    REQUIRE(cuDevicePrimaryCtxRetain(&context, 0));
    REQUIRE(cuCtxSetCurrent(context));
    REQUIRE(cuDeviceGetDefaultMemPool(&default_pool, 0));
    stream = new_stream(CU_STREAM_NON_BLOCKING);
    other = new_stream(CU_STREAM_NON_BLOCKING);
    lets_go = host_words(1);
}

static CUmemoryPool new_pool(size_t most, CUmemAllocationHandleType handle_types)
{
    CUmemoryPool pool;
    CUmemPoolProps properties = {.allocType = CU_MEM_ALLOCATION_TYPE_PINNED,
                                 .handleTypes = handle_types,
                                 .location.type = CU_MEM_LOCATION_TYPE_DEVICE,
                                 .maxSize = most};
    REQUIRE(cuMemPoolCreate(&pool, &properties));
    return pool;
}

static uint32_t word_at(CUdeviceptr ptr, CUstream on)
{
    uint32_t word = 0;
    REQUIRE(cuMemcpyDtoHAsync(&word, ptr, sizeof word, on));
    REQUIRE(cuStreamSynchronize(on));
    return word;
}

static void *without_a_context(void *block)
{
    CUdeviceptr ptr;
    SHOW(cuMemAllocAsync(&ptr, KIB, NULL));
    SHOW(cuMemFreeAsync(*(CUdeviceptr *)block, NULL));
    SHOW(cuMemFreeAsync(*(CUdeviceptr *)block, stream));
    SHOW(cuMemAllocAsync(&ptr, KIB, stream));
    SHOW(cuMemFree(ptr));
    return NULL;
}

static void in_a_host_function(void *block)
{
    CUdeviceptr ptr;
    SHOW(cuMemAllocAsync(&ptr, KIB, other));
    SHOW(cuMemFreeAsync(*(CUdeviceptr *)block, other));
    SHOW(cuMemFree(*(CUdeviceptr *)block));
}

static void errors(void)
{
    CUdeviceptr first = allocate(4 * KIB, stream), second = allocate(4 * KIB, stream), ptr = 1;
    SHOW(cuMemAllocAsync(&ptr, 0, stream));
    SHOW(ptr);
    SHOW(cuMemAllocAsync(NULL, KIB, stream));
    SHOW(cuMemAllocAsync(&ptr, (size_t)1 << 44, stream));
    SHOW(cuMemAllocFromPoolAsync(&ptr, KIB, NULL, stream));
    SHOW(cuMemFreeAsync(0, stream));
    SHOW(cuMemFreeAsync(second + 512, stream));
    SHOW(cuMemFree(first + 512));
    REQUIRE(cuMemsetD32Async(second, 7, KIB, stream));
    SHOW(cuMemFreeAsync(first, stream));
    SHOW(cuMemFreeAsync(first, stream));
    REQUIRE(cuStreamSynchronize(stream));
    SHOW(cuMemFreeAsync(first, other));
    SHOW(cuMemFree(first));
    SHOW(word_at(second, stream));

    pthread_t thread;
    REQUIRE(cuLaunchHostFunc(stream, in_a_host_function, &second));
    REQUIRE(cuStreamSynchronize(stream));
    REQUIRE(pthread_create(&thread, NULL, without_a_context, &second));
    REQUIRE(pthread_join(thread, NULL));
    REQUIRE(cuMemAlloc(&ptr, KIB));
    SHOW(cuMemFreeAsync(ptr, stream));
    /* Driver 580 goes on counting as used what cuMemFree has freed. */
    SHOW(cuCtxSynchronize() + RESERVED(default_pool));
}

static void counters(void)
{
    uint64_t zero = 0, one = 1;
    CUmemoryPool pool = default_pool;
    SHOW(RESERVED(pool));
    CUdeviceptr odd = allocate(1000, stream), large = allocate(40 * MIB, stream);
    SHOW(USED(pool));
    SHOW(RESERVED(pool) >= USED(pool));
    hold(stream);
    REQUIRE(cuMemFreeAsync(large, stream));
    SHOW(USED(pool));
    SHOW(RESERVED(pool) >= 40 * MIB);
    let_go();
    REQUIRE(cuStreamSynchronize(stream));
    SHOW(RESERVED(pool) < 40 * MIB);
    SHOW(counter(pool, CU_MEMPOOL_ATTR_USED_MEM_HIGH));
    SHOW(counter(pool, CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH) >= 40 * MIB);
    SHOW(cuMemPoolSetAttribute(pool, CU_MEMPOOL_ATTR_USED_MEM_HIGH, &one));
    SHOW(cuMemPoolSetAttribute(pool, CU_MEMPOOL_ATTR_USED_MEM_HIGH, &zero));
    SHOW(cuMemPoolSetAttribute(pool, CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH, &zero));
    SHOW(counter(pool, CU_MEMPOOL_ATTR_USED_MEM_HIGH));
    SHOW(counter(pool, CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH) == RESERVED(pool));
    REQUIRE(cuMemFreeAsync(allocate(KIB, stream), stream));
    SHOW(counter(pool, CU_MEMPOOL_ATTR_USED_MEM_HIGH));
    uint64_t reserved = RESERVED(pool);
    REQUIRE(cuMemFreeAsync(allocate(2 * KIB, stream), stream));
    SHOW(RESERVED(pool) == reserved);
    REQUIRE(cuMemFreeAsync(odd, stream));
    SHOW(USED(pool));
}

static void thresholds(void)
{
    CUevent event;
    CUmemoryPool pool = default_pool;
    REQUIRE(cuEventCreate(&event, CU_EVENT_DISABLE_TIMING));
    /* Often enough for gpumem to keep the memory in its cache. */
    for (int round = 0; round < 4; round++) {
        REQUIRE(cuMemFreeAsync(allocate(64 * MIB, stream), stream));
        SHOW(cuStreamSynchronize(stream) + RESERVED(pool));
        REQUIRE(cuMemFreeAsync(allocate(64 * MIB, NULL), NULL));
        SHOW(cuCtxSynchronize() + RESERVED(pool));
        REQUIRE(cuMemFreeAsync(allocate(64 * MIB, other), other));
        REQUIRE(cuEventRecord(event, other));
        SHOW(cuEventSynchronize(event) + RESERVED(pool));
    }
    set_threshold(pool, UINT64_MAX);
    CUdeviceptr first = allocate(64 * MIB, stream), second = allocate(64 * MIB, stream);
    REQUIRE(cuMemFreeAsync(first, stream));
    REQUIRE(cuMemFreeAsync(second, stream));
    SHOW(cuStreamSynchronize(stream) + RESERVED(pool));
    SHOW(cuMemPoolTrimTo(pool, 256 * MIB) + RESERVED(pool));
    SHOW(cuMemPoolTrimTo(pool, 64 * MIB) + RESERVED(pool));
    set_threshold(pool, 0);
    SHOW(cuCtxSynchronize() + RESERVED(pool));
    /* A trim does not lower the high mark, even where the threshold's memory has gone back. */
    set_threshold(pool, 96 * MIB);
    REQUIRE(cuMemFreeAsync(allocate(384 * MIB, stream), stream));
    REQUIRE(cuStreamSynchronize(stream));
    REQUIRE(cuMemPoolSetAttribute(pool, CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH, &(uint64_t){0}));
    uint64_t high = counter(pool, CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH);
    REQUIRE(cuMemPoolTrimTo(pool, 0));
    SHOW(counter(pool, CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH) >= high);
}

/* The driver's pool grows in steps, and needs a little memory of its own. */
static long taken_since(size_t before)
{
    size_t free, total;
    REQUIRE(cuMemGetInfo(&free, &total));
    return ((long)before - (long)free + 64 * (long)MIB) / (128 * (long)MIB);
}

static void use_blocks(size_t size, size_t count)
{
    CUdeviceptr blocks[4];
    for (size_t i = 0; i < count; i++) {
        blocks[i] = allocate(size, stream);
    }
    for (size_t i = 0; i < count; i++) {
        REQUIRE(cuMemFreeAsync(blocks[i], stream));
    }
    REQUIRE(cuStreamSynchronize(stream));
}

/* Memory must count either as free or as reserved, since programs size their buffers by both figures. */
static void free_memory(void)
{
    size_t before, total;
    REQUIRE(cuMemGetInfo(&before, &total));
    /* A background thread may be releasing the blocks during the query. */
    for (int round = 0; round < 300; round++) {
        use_blocks(128 * MIB, 4);
        SHOW(taken_since(before));
        REQUIRE(cuMemPoolTrimTo(default_pool, 0));
    }
    set_threshold(default_pool, UINT64_MAX);
    use_blocks(128 * MIB, 2);
    SHOW(taken_since(before));
    SHOW(RESERVED(default_pool));
    /* The driver's pool would make this block from the same memory. */
    use_blocks(256 * MIB, 1);
    SHOW(taken_since(before));
    SHOW(RESERVED(default_pool));
    REQUIRE(cuMemPoolTrimTo(default_pool, 128 * MIB));
    SHOW(RESERVED(default_pool) <= 256 * MIB);
    REQUIRE(cuMemPoolTrimTo(default_pool, 0));
    SHOW(taken_since(before));
}

static void *free_on_own_stream(void *block)
{
    REQUIRE(cuCtxSetCurrent(context));
    SHOW(cuMemFreeAsync(*(CUdeviceptr *)block, CU_STREAM_PER_THREAD));
    return NULL;
}

static void streams(void)
{
    uint32_t *seen = host_words(1);
    CUdeviceptr kept = allocate(KIB, stream), ptr = allocate(8 * MIB, stream);
    REQUIRE(cuMemsetD32Async(ptr, 1, 2 * MIB, stream));
    REQUIRE(cuStreamSynchronize(stream));
    hold(stream);
    REQUIRE(cuMemcpyDtoHAsync(seen, ptr, 4, stream));
    REQUIRE(cuMemFreeAsync(ptr, stream));
    REQUIRE(cuMemFreeAsync(allocate(8 * MIB, stream), stream));
    SHOW(cuStreamDestroy(stream));
    stream = new_stream(CU_STREAM_NON_BLOCKING);
    ptr = allocate(8 * MIB, stream);
    REQUIRE(cuMemsetD32Async(ptr, 2, 2 * MIB, stream));
    SHOW(cuMemFree(kept));
    let_go();
    REQUIRE(cuCtxSynchronize());
    SHOW(*seen);

    pthread_t thread;
    REQUIRE(pthread_create(&thread, NULL, free_on_own_stream, &ptr));
    REQUIRE(pthread_join(thread, NULL));
    __typeof__(cuMemAllocAsync) *allocate_here = dlsym(RTLD_DEFAULT, "cuMemAllocAsync_ptsz");
    __typeof__(cuMemFreeAsync) *free_here = dlsym(RTLD_DEFAULT, "cuMemFreeAsync_ptsz");
    SHOW(allocate_here(&ptr, MIB, NULL));
    SHOW(free_here(ptr, NULL));
    SHOW(cuCtxSynchronize() + RESERVED(default_pool));
}

/* One stream allocates and another frees. Events order them, so one block serves every step. */
static void pipeline(void)
{
    CUevent made, used;
    REQUIRE(cuEventCreate(&made, CU_EVENT_DISABLE_TIMING));
    REQUIRE(cuEventCreate(&used, CU_EVENT_DISABLE_TIMING));
    hold(other);
    for (int step = 0; step < 100; step++) {
        CUdeviceptr ptr = allocate(32 * MIB, stream);
        REQUIRE(cuEventRecord(made, stream));
        REQUIRE(cuStreamWaitEvent(other, made, 0));
        REQUIRE(cuMemFreeAsync(ptr, other));
        REQUIRE(cuEventRecord(used, other));
        REQUIRE(cuStreamWaitEvent(stream, used, 0));
    }
    SHOW(RESERVED(default_pool) <= 64 * MIB);
    /* A stream that does not come after the free must not be made to wait for it. */
    CUstream apart = new_stream(CU_STREAM_NON_BLOCKING);
    REQUIRE(cuMemsetD32Async(allocate(32 * MIB, apart), 1, 1, apart));
    SHOW(cuStreamSynchronize(apart));
    let_go();
}

/* Each loop runs behind held work, and one block serves it. */
static void loops(void)
{
    CUdeviceptr smaller[10];
    CUstream blocking = new_stream(0);
    hold(stream);
    for (int i = 0; i < 10; i++) {
        smaller[i] = allocate(2 * MIB + 100 * KIB, stream);
    }
    for (int i = 0; i < 10; i++) {
        REQUIRE(cuMemFreeAsync(smaller[i], stream));
    }
    for (int i = 0; i < 50; i++) {
        REQUIRE(cuMemFreeAsync(allocate(2 * MIB + 900 * KIB, stream), stream));
    }
    SHOW(RESERVED(default_pool) <= 96 * MIB);
    hold(blocking);
    for (int i = 0; i < 50; i++) {
        REQUIRE(cuMemFreeAsync(allocate(8 * MIB, blocking), NULL));
    }
    SHOW(RESERVED(default_pool) <= 160 * MIB);
    let_go();
}

/* A GPU has at most 32 hardware queues, so any other stream shares one with a held stream. */
static void beside_held_queues(void)
{
    CUstream held[64];
    for (size_t i = 0; i < sizeof held / sizeof *held; i++) {
        held[i] = new_stream(CU_STREAM_NON_BLOCKING);
    }
    set_threshold(default_pool, UINT64_MAX);
    for (int round = 0; round < 3; round++) {
        REQUIRE(cuMemFreeAsync(allocate(8 * MIB, stream), stream));
        REQUIRE(cuStreamSynchronize(stream));
    }
    for (size_t i = 0; i < sizeof held / sizeof *held; i++) {
        hold(held[i]);
    }
    SHOW(cuMemPoolTrimTo(default_pool, 0));
    let_go();
    SHOW(cuCtxSynchronize());
}

static void *free_plain_memory(void *block)
{
    REQUIRE(cuCtxSetCurrent(context));
    REQUIRE(cuMemFree(*(CUdeviceptr *)block));
    return NULL;
}

/* The other thread's free waits for held work, and holds up all but the stream-ordered calls. */
static void beside_a_free(void)
{
    pthread_t thread;
    CUdeviceptr plain, before = allocate(4 * MIB, stream);
    REQUIRE(cuMemAlloc(&plain, 4 * MIB));
    REQUIRE(cuMemFreeAsync(allocate(4 * MIB, stream), stream));
    hold(other);
    REQUIRE(pthread_create(&thread, NULL, free_plain_memory, &plain));
    usleep(100000);
    SHOW(cuMemFreeAsync(before, stream));
    SHOW(cuMemFreeAsync(allocate(4 * MIB, stream), stream));
    SHOW(cuMemFreeAsync(allocate(9 * MIB, stream), stream));
    let_go();
    REQUIRE(pthread_join(thread, NULL));
    SHOW(cuCtxSynchronize() + RESERVED(default_pool));
}

static CUresult end_capture(CUstream captured)
{
    CUgraph graph;
    CUresult code = cuStreamEndCapture(captured, &graph);
    return code == CUDA_SUCCESS ? cuGraphDestroy(graph) : code;
}

static void captures(void)
{
    CUdeviceptr before = allocate(KIB, stream), ptr;
    CUstream blocking = new_stream(0);
    REQUIRE(cuStreamSynchronize(stream));
    for (int mode = CU_STREAM_CAPTURE_MODE_GLOBAL; mode <= CU_STREAM_CAPTURE_MODE_RELAXED; mode++) {
        SHOW(cuStreamBeginCapture(stream, mode));
        SHOW(cuMemAllocAsync(&ptr, MIB, stream));
        SHOW(cuMemFreeAsync(ptr, stream));
        SHOW(end_capture(stream));
        SHOW(counter(default_pool, CU_MEMPOOL_ATTR_USED_MEM_HIGH) < MIB);

        /* A side stream joins the capture and is destroyed, while a freed block still has work. */
        CUevent event;
        CUstream side = new_stream(CU_STREAM_NON_BLOCKING);
        REQUIRE(cuEventCreate(&event, CU_EVENT_DISABLE_TIMING));
        hold(other);
        REQUIRE(cuMemFreeAsync(allocate(KIB, other), other));
        REQUIRE(cuStreamBeginCapture(stream, mode));
        REQUIRE(cuEventRecord(event, stream) || cuStreamWaitEvent(side, event, 0));
        REQUIRE(cuMemsetD32Async(before, 1, 1, side));
        REQUIRE(cuEventRecord(event, side) || cuStreamWaitEvent(stream, event, 0));
        SHOW(cuStreamDestroy(side));
        SHOW(end_capture(stream));
        let_go();

        REQUIRE(cuStreamBeginCapture(stream, mode));
        SHOW(cuMemFreeAsync(before, stream));
        SHOW(end_capture(stream));

        REQUIRE(cuStreamBeginCapture(stream, mode));
        CUresult allocated = cuMemAllocAsync(&ptr, 3 * MIB, other);
        SHOW(allocated);
        SHOW(end_capture(stream));
        REQUIRE(allocated == CUDA_SUCCESS ? cuMemFreeAsync(ptr, other) : 0);

        for (int way = 0; way < 3; way++) {
            CUstream captured = way == 2 ? blocking : stream;
            ptr = allocate(KIB, other);
            REQUIRE(cuStreamSynchronize(other));
            REQUIRE(cuStreamBeginCapture(captured, mode));
            CUresult freed = way == 0 ? cuMemFree(ptr) : cuMemFreeAsync(ptr, way == 1 ? other : NULL);
            printf("mode %d, way %d: %d, and the capture %d\n", mode, way, freed, end_capture(captured));
            SHOW(freed == CUDA_SUCCESS ? 0 : cuMemFreeAsync(ptr, other));
        }
    }
    SHOW(cuMemFreeAsync(before, stream));
    SHOW(cuCtxSynchronize() + RESERVED(default_pool));
}

static void pools(void)
{
    CUdeviceptr first, second, ptr;
    CUmemoryPool pool = new_pool(64 * MIB, 0), current;
    SHOW(cuMemAllocFromPoolAsync(&first, 32 * MIB, pool, stream));
    REQUIRE(cuDeviceSetMemPool(0, pool));
    SHOW(cuMemAllocAsync(&second, 32 * MIB, stream));
    SHOW(cuMemAllocAsync(&ptr, 32 * MIB, stream));
    SHOW(USED(pool));
    SHOW(USED(default_pool));
    REQUIRE(cuMemsetD32Async(first, 5, KIB, stream));
    SHOW(cuMemFreeAsync(second, stream));
    SHOW(cuMemPoolDestroy(pool));
    SHOW(cuDeviceGetMemPool(&current, 0) == 0 && current == default_pool);
    SHOW(word_at(first, stream));
    SHOW(cuMemFreeAsync(first, stream));
    SHOW(cuMemPoolDestroy(default_pool));
    ptr = allocate(KIB, stream);
    SHOW(USED(default_pool));

    CUmemoryPool trimmed = new_pool(0, 0), kept = new_pool(0, 0);
    set_threshold(kept, UINT64_MAX);
    REQUIRE(cuMemAllocFromPoolAsync(&first, 32 * MIB, kept, stream) || cuMemFreeAsync(first, stream));
    SHOW(cuStreamSynchronize(stream) + cuMemPoolTrimTo(trimmed, 0) + RESERVED(kept));

    int fd;
    CUmemPoolPtrExportData data;
    pool = new_pool(0, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
    SHOW(cuMemAllocFromPoolAsync(&first, MIB, pool, stream));
    SHOW(cuMemPoolExportToShareableHandle(&fd, pool, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0));
    SHOW(cuMemPoolExportPointer(&data, first));
    SHOW(cuMemPoolExportPointer(&data, ptr));
    SHOW(cuMemFreeAsync(first, stream));
}

static void resets(void)
{
    CUdeviceptr blocks[] = {allocate(KIB, stream), allocate(KIB, stream), allocate(6 * MIB, stream),
                            allocate(70 * MIB, stream)};
    REQUIRE(cuMemFreeAsync(allocate(9 * MIB, stream), stream));
    for (unsigned round = 0; round < 3; round++) {
        for (unsigned i = 0; i < 4; i++) {
            REQUIRE(cuMemsetD32Async(blocks[i], 10 * round + i, KIB / 4, stream));
        }
        REQUIRE(cuCtxSynchronize());
        REQUIRE(round == 1 ? cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL) : 0);
        SHOW(round == 0 ? cuDevicePrimaryCtxRelease(0) : cuDevicePrimaryCtxReset(0));
        start();
        CUdeviceptr later = allocate(6 * MIB, stream);
        REQUIRE(cuMemsetD32Async(later, 99, MIB, stream));
        SHOW(USED(default_pool));
        for (unsigned i = 0; i < 4; i++) {
            CUdeviceptr base;
            SHOW(word_at(blocks[i] + KIB - 4, stream));
            SHOW(cuMemGetAddressRange(&base, NULL, blocks[i] + 8) == 0 && base == blocks[i]);
        }
        SHOW(cuMemFreeAsync(later, stream));
    }
    for (unsigned i = 0; i < 4; i++) {
        SHOW(cuMemFreeAsync(blocks[i], stream));
    }
    SHOW(cuCtxSynchronize() + USED(default_pool) + RESERVED(default_pool));
}

static void contexts(void)
{
    CUcontext created;
    CUdeviceptr first = allocate(KIB, stream);
    REQUIRE(cuMemsetD32Async(first, 3, KIB / 4, stream));
    REQUIRE(cuStreamSynchronize(stream));
    REQUIRE(cuCtxCreate(&created, NULL, 0, 0));
    CUdeviceptr second = allocate(KIB, NULL);
    SHOW(cuMemcpyDtoDAsync(second, first, KIB, NULL));
    SHOW(cuMemsetD32Async(first, 4, KIB / 4, NULL));
    SHOW(cuCtxSynchronize());
    SHOW(word_at(first, NULL));
    SHOW(cuMemFreeAsync(first, NULL));
    SHOW(cuCtxDestroy(created));
    REQUIRE(cuCtxSetCurrent(context));
    SHOW(word_at(second, stream));
    SHOW(cuMemFreeAsync(second, stream));
    SHOW(cuCtxSynchronize() + USED(default_pool));
}

static void peers(void)
{
    CUcontext peer;
    CUmemAccessDesc access = {{CU_MEM_LOCATION_TYPE_DEVICE, 1}, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    CUdeviceptr before = allocate(KIB, stream);
    SHOW(cuMemPoolSetAccess(default_pool, &access, 1));
    CUdeviceptr after = allocate(8 * MIB, stream);
    REQUIRE(cuStreamSynchronize(stream));
    REQUIRE(cuDevicePrimaryCtxRetain(&peer, 1));
    REQUIRE(cuCtxSetCurrent(peer));
    SHOW(cuStreamWriteValue32(NULL, before, 8, 0));
    SHOW(cuCtxDisablePeerAccess(context));
    SHOW(cuCtxEnablePeerAccess(context, 0));
    SHOW(cuCtxEnablePeerAccess(context, 0));
    SHOW(cuCtxDisablePeerAccess(context));
    SHOW(cuStreamWriteValue32(NULL, after, 9, 0));
    SHOW(cuCtxSynchronize());
    SHOW(word_at(before, stream) + word_at(after, stream));
    SHOW(cuMemFreeAsync(after, NULL));
    SHOW(cuMemAllocFromPoolAsync(&after, KIB, default_pool, NULL));
    SHOW(cuCtxSynchronize() + USED(default_pool));

    /* A block that has outlived a reset is still open to the peer. */
    REQUIRE(cuDevicePrimaryCtxReset(0));
    SHOW(cuStreamWriteValue32(NULL, before, 10, 0) + cuCtxSynchronize());
}

int main(int argc, char **argv)
{
#define SCENE(name) {#name, name}
    static const struct {
        const char *name;
        void (*run)(void);
    } scenes[] = {SCENE(errors), SCENE(counters), SCENE(thresholds), SCENE(free_memory), SCENE(streams), SCENE(captures),
                  SCENE(pools), SCENE(resets), SCENE(contexts), SCENE(peers), SCENE(pipeline), SCENE(loops), SCENE(beside_a_free),
                  SCENE(beside_held_queues), SCENE(other_streams_memory), SCENE(survivors), SCENE(held_work),
                  SCENE(running_work), SCENE(endless_work), SCENE(changing_sizes_under_held_work)};
    setvbuf(stdout, NULL, _IOLBF, 0);
    /* A scene that hangs on a GPU then ends before its case does, which shows whose pool it ran on. */
    alarm(dlsym(RTLD_DEFAULT, "gpumem_sim_hold") == NULL && argc < 5 && getenv("SUITE_LONG") == NULL ? 40 : 0);
    REQUIRE(argc < 2 || cuInit(0));
    start();
    for (size_t i = 0; i < sizeof scenes / sizeof *scenes; i++) {
        if (strcmp(argv[1], scenes[i].name) == 0) {
            scenes[i].run();
        }
    }
    if (argc == 5) {
        bool is_host_ahead = strcmp(argv[1], "sizes_ahead") == 0;
        random_sizes(strtoul(argv[2], NULL, 10), atol(argv[3]), atol(argv[4]), is_host_ahead);
    } else if (argc == 4) {
        random_work(strtoul(argv[2], NULL, 10), atol(argv[3]), strcmp(argv[1], "turns") == 0);
    }
    printf("end\n%lu reserved\n", counter(default_pool, CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH));

    gpumem_stats_t stats;
    __typeof__(gpumem_get_stats) *get_stats = dlsym(RTLD_DEFAULT, "gpumem_get_stats");
    if (get_stats != NULL && get_stats(&stats, sizeof stats) == 0) {
        printf("%lu served\n", stats.pool_hits + stats.pool_misses);
    }
    return 0;
}
