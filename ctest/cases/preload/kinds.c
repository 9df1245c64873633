/* Pinned, managed and pitched memory keep what the cudaMalloc cache keeps. */
#include "preload.h"

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <sys/mman.h>

enum { SIZE = 4 * MIB, LARGE = 64 * MIB + 100 };

#define EACH_KIND(kind)                                                         \
    for (enum kind kind = PITCHED; kind <= PINNED && (doing("%s", kind_name(kind)), true); \
         kind += 1 + (kind + 1 == ASYNC))

static uint64_t cached_bytes(void)
{
    gpumem_stats_t all = stats();
    return all.malloc_cached_bytes + all.pinned_cached_bytes + all.managed_cached_bytes;
}

/* The first pitched block shows the driver's pitch, and is the driver's own. */
static struct buffer cached(enum kind kind, size_t size)
{
    buffer_free(buffer_new(kind, size));
    struct buffer buffer = buffer_new(kind, size);
    buffer_free(buffer);
    return buffer;
}

static void *allocate_with_a_cancellation_pending(void *unused)
{
    use_device(0);
    CHECK_OK(pthread_cancel(pthread_self()));
    EACH_KIND(kind) {
        cached(kind, LARGE);
    }
    pthread_testcancel();
    return unused;
}

CASE(a_thread_is_cancelled_only_outside_gpumem)
{
    pthread_t thread;
    void *result;
    use_device(0);
    CHECK_OK(pthread_create(&thread, NULL, allocate_with_a_cancellation_pending, NULL));
    CHECK_OK(pthread_join(thread, &result));
    CHECK(result == PTHREAD_CANCELED);
}

static atomic_bool has_finished;

static void finish_slowly(void *unused)
{
    (void)unused;
    sleep_ms(100);
    has_finished = true;
}

CASE(each_kind_is_reused_after_the_wait_of_stocks_free)
{
    cudaStream_t stream = new_stream();
    EACH_KIND(kind) {
        char *first = cached(kind, SIZE).ptr;
        CHECK_EQ(cached_bytes(), SIZE);
        CHECK_UNKNOWN(first);
        struct buffer again = buffer_new(kind, SIZE);
        CHECK(again.ptr == first && cached_bytes() == 0);
        CHECK_BOUNDS(first, first, SIZE);
        has_finished = false;
        CHECK_OK(cudaLaunchHostFunc(stream, finish_slowly, NULL));
        buffer_free(again);
        CHECK(has_finished && driver_holds(first));
        CHECK_EQ(kind == PINNED ? cudaFreeHost(first) : cudaFree(first), cudaErrorInvalidValue);
        CHECK_OK(gpumem_trim());
        CHECK(cached_bytes() == 0 && !driver_holds(first));
    }
    CHECK(stats().pinned_hits == 2 && stats().managed_hits == 2);
}

CASE(a_mistyped_switch_leaves_the_cache_off, .env = {"GPUMEM_MALLOC_CACHE=of"})
{
    CHECK(!driver_holds(cached(MANAGED, SIZE).ptr));
    CHECK_LOGGED("warning", "GPUMEM_MALLOC_CACHE");
}

CASE(a_kind_can_be_ruled_out, .env = {"GPUMEM_CACHE_KINDS=-pinned, -pitched"})
{
    EACH_KIND(kind) {
        CHECK_EQ(driver_holds(cached(kind, SIZE).ptr), kind == MANAGED);
    }
    CHECK(driver_holds(cached_block(SIZE)));
}

CASE(pinned_and_managed_blocks_go_only_while_the_device_is_idle, .idle_ms = 1000)
{
    struct gate gate;
    char *blocks[] = {cached(PINNED, SIZE).ptr, cached(MANAGED, SIZE).ptr};
    gate_close(&gate);
    CHECK_OK(gpumem_trim());
    sleep_ms(1200);
    CHECK_OK(cudaMemsetAsync(cuda_alloc(KIB), 0, KIB, gate.stream));
    gate_open(&gate);
    WAIT_UNTIL(!driver_holds(blocks[0]) && !driver_holds(blocks[1]));
}

CASE(a_busy_other_device_leaves_the_free_to_the_driver, .devices = 2, .needs = SIMULATOR)
{
    struct gate gate;
    struct buffer buffers[] = {buffer_new(PINNED, SIZE), buffer_new(MANAGED, SIZE)};
    use_device(1);
    gate_close(&gate);
    buffer_free(buffers[0]);
    gate_open(&gate);
    buffer_free(buffers[1]);
    CHECK(!driver_holds(buffers[0].ptr) && driver_holds(buffers[1].ptr));
}

CASE(a_pinned_block_keeps_the_flags_that_it_was_asked_with)
{
    void *blocks[8];
    for (int round = 0; round < 2; round++) {
        for (unsigned flags = 0; flags < COUNT(blocks); flags++) {
            void *block;
            unsigned found;
            CHECK_OK(cudaHostAlloc(&block, SIZE, flags));
            CHECK_OK(cudaHostGetFlags(&found, block));
            CHECK_EQ(found, flags | cudaHostAllocMapped);
            CHECK(round == 0 || block == blocks[flags]);
            blocks[flags] = block;
            CHECK_OK(cudaFreeHost(block));
        }
    }
    CHECK_EQ(cudaHostAlloc(&blocks[0], SIZE, 64), cudaErrorInvalidValue);
}

static void use_a_large_pinned_block(void *unused)
{
    (void)unused;
    char *block = buffer_new(PINNED, LARGE).ptr;
    CHECK(block[0] == 0 && block[LARGE - 1] == 0);
    CHECK_TYPE(block + LARGE - 1, MPL_GPU_POINTER_REGISTERED_HOST, 0);
    CHECK_EQ(cudaHostUnregister(block), cudaErrorInvalidValue);
    CHECK_EQ(cudaHostRegister(block, PAGE, 0), cudaErrorInvalidValue);
    CHECK_EQ(cudaFreeHost(block + PAGE), cudaErrorInvalidValue);
    CHECK_EQ(cudaFree(block), cudaErrorInvalidValue);
    block[1] = 7;
    pid_t child = fork();
    if (child == 0) {
        block[2] = block[1];
        _exit(0);
    }
    CHECK_OK(wait_for_exit(child));
    CHECK_EQ(block[2], 7);
    CHECK_OK(cudaFreeHost(block));
    CHECK_EQ(cudaHostUnregister(block), cudaErrorHostMemoryNotRegistered);
    CHECK_OK(gpumem_trim());
    CHECK_NE(msync(block, PAGE, MS_ASYNC), 0);
}

CASE(a_large_pinned_block_behaves_as_the_drivers)
{
    use_a_large_pinned_block(NULL);
    IN_NEW_PROCESS(LIST("GPUMEM_CACHE_MAX=0"), use_a_large_pinned_block, &(int){0});
    IN_NEW_PROCESS(LIST("GPUMEM_MALLOC_CACHE=off"), use_a_large_pinned_block, &(int){0});
}

CASE(a_large_pinned_block_is_made_of_huge_pages, .needs = SIMULATOR, .env = {"GPUMEM_LOG=info"})
{
    char log[4096];
    buffer_new(PINNED, LARGE);
    log_read(log, sizeof log);
    if (strstr(log, "huge pages are missing or slow") != NULL || getpagesize() != 4096) {
        skip("this system's huge pages are missing or slow");
    }
    CHECK_EQ(SIM(calls)("cuMemHostRegister_v2"), 1);
    CHECK_EQ(SIM(calls)("cuMemHostAlloc") + SIM(calls)("cuMemAllocHost_v2"), 0);
}

CASE(no_kind_outlives_a_reset)
{
    char *live = buffer_new(PINNED, LARGE).ptr, *freed = cached(PINNED, LARGE).ptr;
    cached(MANAGED, SIZE);
    CHECK_OK(cudaDeviceReset());
    CHECK_EQ(cached_bytes() + stats().pinned_live_bytes, 0);
    CHECK(msync(live, PAGE, MS_ASYNC) != 0 && msync(freed, PAGE, MS_ASYNC) != 0);
    CHECK_EQ(cudaFreeHost(live), cudaErrorInvalidValue);
}

CASE(the_ranks_of_a_node_divide_its_budget,
     .env = {"OMPI_COMM_WORLD_LOCAL_RANK=0", "OMPI_COMM_WORLD_LOCAL_SIZE=1000000"})
{
    CHECK(!driver_holds(cached(PINNED, SIZE).ptr));
}

CASE(torchruns_workers_divide_the_nodes_budget,
     .env = {"TORCHELASTIC_RUN_ID=none", "LOCAL_RANK=0", "LOCAL_WORLD_SIZE=1000000"})
{
    CHECK(!driver_holds(cached(PINNED, SIZE).ptr));
}

CASE(a_managed_block_has_nothing_of_its_last_owner)
{
    const CUmem_advise advice[] = {CU_MEM_ADVISE_SET_READ_MOSTLY, CU_MEM_ADVISE_SET_ACCESSED_BY,
                                   CU_MEM_ADVISE_SET_PREFERRED_LOCATION};
    CUmemLocation device = {.type = CU_MEM_LOCATION_TYPE_DEVICE};
    record_frees(0);
    for (size_t way = 0; way <= COUNT(advice) + 1; way++) {
        doing("way %zu", way);
        struct buffer block = buffer_new(MANAGED, SIZE);
        buffer_free(block);
        CHECK_FREED(block.ptr, SIZE);
        CHECK(buffer_new(MANAGED, SIZE - KIB).ptr == block.ptr);
        CUdeviceptr ptr = DEVICE_ADDRESS(block.ptr);
        if (way < COUNT(advice)) {
            CHECK_OK(cuMemAdvise(ptr + PAGE, KIB, advice[way], device));
        } else if (way == COUNT(advice)) {
            CHECK_OK(cuStreamAttachMemAsync(new_stream(), ptr, SIZE - KIB, CU_MEM_ATTACH_SINGLE));
        } else {
            CHECK_OK(cuPointerSetAttribute(&(unsigned){0}, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, ptr));
        }
        buffer_free(block);
        CHECK_FREED(block.ptr, SIZE - KIB);
        CHECK(!driver_holds(block.ptr));
    }
}

CASE(a_middling_managed_block_that_the_cpu_has_written_is_not_kept)
{
    struct buffer block = buffer_new(MANAGED, MIB);
    cached(MANAGED, KIB);
    cached(MANAGED, SIZE);
    memset(block.ptr, 1, MIB);
    buffer_free(block);
    CHECK(!driver_holds(block.ptr) && cached_bytes() == SIZE);
    WAIT_UNTIL(driver_holds(cached(MANAGED, MIB).ptr));
}

CASE(a_pitched_block_has_the_drivers_pitch)
{
    uint64_t random = random_start(0);
    for (int i = 0; i < 50; i++) {
        void *ptr;
        size_t pitch, width = 1 + random_below(&random, 9000), height = 1 + i % 3 * 300;
        CHECK_OK(cudaMallocPitch(&ptr, &pitch, width, height));
        CHECK_EQ(pitch, (width + 511) / 512 * 512);
        CHECK_BOUNDS(ptr, ptr, pitch * height);
        CHECK_OK(cudaFree(ptr));
    }
    CHECK_LE(25, stats().malloc_hits);
}

CASE(a_forked_child_never_sees_a_pinned_blocks_next_owner)
{
    int told[2];
    CHECK_OK(pipe(told));
    struct buffer block = buffer_new(PINNED, SIZE);
    block.ptr[0] = 7;
    pid_t child = fork();
    if (child == 0) {
        _exit(read(told[0], &(char){0}, 1) != 1 || block.ptr[0] != 7);
    }
    buffer_free(block);
    struct buffer next = buffer_new(PINNED, SIZE);
    next.ptr[0] = 8;
    CHECK_EQ(write(told[1], "", 1), 1);
    CHECK_OK(wait_for_exit(child));
    buffer_free(next);
    CHECK_EQ(cached_bytes(), SIZE);
}

CASE(a_pinned_block_has_nothing_of_its_last_owners_protection)
{
    struct buffer block = buffer_new(PINNED, SIZE);
    CHECK_OK(mprotect(block.ptr, SIZE, PROT_NONE));
    CHECK_OK(madvise(block.ptr, SIZE, MADV_DONTFORK));
    buffer_free(block);
    CHECK(buffer_new(PINNED, SIZE).ptr == block.ptr);
    block.ptr[0] = 7;
    pid_t child = fork();
    if (child == 0) {
        _exit(block.ptr[0] != 7);
    }
    CHECK_OK(wait_for_exit(child));
}

CASE(a_managed_block_has_nothing_of_its_last_owners_protection)
{
    struct buffer block = buffer_new(MANAGED, SIZE);
    CHECK_OK(mprotect(block.ptr, SIZE, PROT_READ));
    buffer_free(block);
    CHECK(buffer_new(MANAGED, SIZE).ptr == block.ptr);
    block.ptr[0] = 7;
    CHECK_EQ(stats().managed_hits, 1);
}

CASE(reused_small_blocks_keep_few_pages)
{
    enum { BLOCKS = 2048, IN_A_PAGE = 32, SMALL = 64 * KIB };
    static char *blocks[BLOCKS];
    for (int i = 0; i < BLOCKS; i++) {
        blocks[i] = cuda_alloc(SMALL);
    }
    /* The last frees, whose blocks are reused first, are one from each page. */
    for (int place = 0; place < IN_A_PAGE; place++) {
        for (int i = place; i < BLOCKS; i += IN_A_PAGE) {
            CHECK_OK(cudaFree(blocks[i]));
        }
    }
    size_t pages = 0, last_page = 0, total;
    for (int i = 0; i < BLOCKS / IN_A_PAGE; i++) {
        size_t page = (size_t)cuda_alloc(SMALL) / (2 * MIB);
        pages += page != last_page;
        last_page = page;
    }
    CHECK_OK(cudaMemGetInfo(&(size_t){0}, &total));
    CHECK_LE(pages, total / 256 / (2 * MIB) + 4);
}

static void note_cached_bytes(void *base, size_t size, void *bytes)
{
    (void)base, (void)size;
    *(uint64_t *)bytes = cached_bytes();
}

/* No neighbour could have the memory while the call waits for the context's work. */
CASE(the_caches_are_emptied_before_another_context_is_destroyed)
{
    uint64_t cached_meanwhile = 1, hook;
    cached_block(SIZE);
    CUcontext other = new_context(0);
    cuda_alloc(KIB);
    CHECK_OK(gpumem_free_hook_add(note_cached_bytes, &cached_meanwhile, 0, &hook));
    CHECK_OK(cuCtxDestroy(other));
    CHECK_EQ(cached_meanwhile, 0);
}
