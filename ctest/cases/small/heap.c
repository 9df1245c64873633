/* The symmetric heap. */
#include "small.h"

static size_t offset_of(const gpumem_heap_t *heap, const void *ptr)
{
    size_t offset;
    CHECK_OK(gpumem_heap_offset(heap, ptr, &offset));
    return offset;
}

TEST(heap_fits_a_thousand_4_kib_buffers_in_4_mib, .modes = INTERCEPT_ON, .exclusive = true)
{
    use_device(0);
    /* The first block also makes the cache's stream. */
    CHECK_OK(gpumem_heap_destroy(heap_new(1)));
    struct usage before = usage_now();
    gpumem_heap_t *heap = heap_new(4 * MIB);
    char *base = heap_info(heap).base;
    for (size_t i = 0; i < 1000; i++) {
        CHECK_EQ(heap_alloc(heap, 4 * KIB, 0), base + i * 4 * KIB);
    }
    CHECK_EQ(heap_info(heap).buffers, 1000);
    CHECK_EQ(heap_info(heap).used_bytes, 4000 * KIB);
    CHECK_EQ(stats().live_blocks, 1);

    doing("the driver sees one allocation of 4 MiB");
    CUdeviceptr start;
    size_t size;
    CHECK_OK(cuMemGetAddressRange(&start, &size, DEVICE_ADDRESS(base + 3999 * KIB)));
    CHECK_EQ(start, base);
    CHECK_EQ(size, 4 * MIB);
    CHECK_ZERO(base, 4 * MIB);
    CHECK_OK(gpumem_heap_destroy(heap));
    CHECK_NO_LEAKS(before);
}

TEST(nccl_mem_free_refuses_a_heaps_first_buffer_but_not_its_recycled_block, .keeps_all = true)
{
    use_device(0);
    gpumem_heap_t *heap = heap_new(2 * MIB);
    char *first = heap_alloc(heap, 4 * KIB, 0);
    write_pattern(first, 4 * KIB, 1);
    CHECK_REFUSED(ncclMemFree(first), 1, "belongs to a heap");
    CHECK_PATTERN(first, 4 * KIB, 1);
    CHECK_OK(gpumem_heap_destroy(heap));
    CHECK_OK(ncclMemFree(nccl_alloc(2 * MIB)));
}

TEST(heap_aligns_to_4096_unless_asked_and_keeps_bytes_through_reuse, .keeps_all = true)
{
    use_device(0);
    gpumem_heap_t *heap = heap_new(64 * KIB);
    char *first = heap_alloc(heap, 100, 0);
    CHECK_EQ(offset_of(heap, first), 0);
    CHECK_EQ(offset_of(heap, heap_alloc(heap, 1, 0)), 4096);
    CHECK_EQ(offset_of(heap, heap_alloc(heap, 8, 16)), 8192);
    CHECK_EQ(offset_of(heap, heap_alloc(heap, 1, 1)), 8208);
    CHECK_EQ(offset_of(heap, heap_alloc(heap, 8, 32 * KIB)), 32 * KIB);
    CHECK_EQ(heap_info(heap).used_bytes, 3 * 4096 + 16 + 1);
    CHECK_EQ(offset_of(heap, first + 99), 99);

    record_frees(0);
    write_pattern(first, 100, 5);
    CHECK_OK(gpumem_heap_free(heap, first));
    CHECK_NOTHING_FREED();
    CHECK_EQ(heap_alloc(heap, 100, 0), first);
    CHECK_PATTERN(first, 100, 5);

    doing("a new heap is zero again");
    CHECK_OK(gpumem_heap_destroy(heap));
    CHECK_FREED(first, PAGE);
    wait_until_clean();
    heap = heap_new(64 * KIB);
    CHECK_ZERO(heap_alloc(heap, 100, 0), 100);
    CHECK_OK(gpumem_heap_destroy(heap));
}

TEST(heap_refuses_bad_input_and_stays_as_it_was, .modes = INTERCEPT_ON)
{
    use_device(0);
    gpumem_heap_t *heap = NULL;
    void *ptr = &heap;
    size_t offset;
    gpumem_heap_info_t info;
    CHECK_INVALID(gpumem_heap_create(NULL, 1), "heap is NULL");
    CHECK_INVALID(gpumem_heap_create(&heap, 0), "size 0");
    CHECK_INVALID(gpumem_heap_create(&heap, SIZE_MAX), "size");
    CHECK_NO_ROOM(gpumem_heap_create(&heap, 4096 * GIB), "gpumem_heap_create");
    CHECK_EQ(heap, NULL);

    heap = heap_new(8 * KIB + 1);
    CHECK_EQ(heap_info(heap).size, 12 * KIB);
    char *buffer = heap_alloc(heap, 4 * KIB, 0);
    CHECK_INVALID(gpumem_heap_alloc(NULL, 1, 0, &ptr), "heap is NULL");
    CHECK_INVALID(gpumem_heap_alloc(heap, 1, 0, NULL), "ptr is NULL");
    CHECK_INVALID(gpumem_heap_alloc(heap, 1, 3, &ptr), "power of two");
    CHECK_INVALID(gpumem_heap_alloc(heap, 0, 3, &ptr), "power of two");
    CHECK_NO_ROOM(gpumem_heap_alloc(heap, SIZE_MAX, 0, &ptr), "no room");
    CHECK_NO_ROOM(gpumem_heap_alloc(heap, 8 * KIB + 1, 0, &ptr), "at most 8192 fit");
    CHECK_EQ(ptr, &heap);
    CHECK_EQ(heap_alloc(heap, 0, 0), NULL);

    CHECK_INVALID(gpumem_heap_free(NULL, buffer), "heap is NULL");
    CHECK_INVALID(gpumem_heap_free(heap, buffer + 1), "no buffer starts");
    CHECK_INVALID(gpumem_heap_free(heap, buffer - 1), "outside the heap");
    gpumem_heap_t *other = heap_new(1);
    CHECK_INVALID(gpumem_heap_free(other, buffer), "outside the heap");
    CHECK_OK(gpumem_heap_destroy(other));
    CHECK_INVALID(gpumem_heap_offset(heap, buffer + 12 * KIB, &offset), "outside the heap");
    CHECK_INVALID(gpumem_heap_offset(heap, buffer, NULL), "offset is NULL");
    CHECK_INVALID(gpumem_heap_get_info(heap, NULL), "info is NULL");
    CHECK_INVALID(gpumem_heap_get_info(NULL, &info), "heap is NULL");
    CHECK_OK(gpumem_heap_free(heap, NULL));
    CHECK_OK(gpumem_heap_destroy(NULL));

    CHECK_OK(gpumem_heap_free(heap, buffer));
    CHECK_INVALID(gpumem_heap_free(heap, buffer), "already free");
    CHECK_EQ(heap_alloc(heap, 12 * KIB, 0), buffer);
    CHECK_OK(gpumem_heap_destroy(heap));
}

enum { BUFFERS = 50, BUFFER_SIZE = 256 };

struct rank {
    gpumem_heap_t *heap;
    void *buffers[BUFFERS];
    gpumem_ipc_handle_t handle;
};

static void step_fill_heap(void *state)
{
    struct rank *rank = state;
    use_device(0);
    rank->heap = heap_new(3 * MIB);
    uint64_t random = random_start(0);
    for (int round = 0; round < 4 * BUFFERS; round++) {
        void **buffer = &rank->buffers[round % BUFFERS];
        CHECK_OK(gpumem_heap_free(rank->heap, *buffer));
        size_t size = BUFFER_SIZE + random_below(&random, 20 * KIB);
        *buffer = heap_alloc(rank->heap, size, random_below(&random, 2) ? 0 : 64);
    }
    CHECK_OK(gpumem_ipc_export(heap_info(rank->heap).base, &rank->handle));
}

static void step_check_and_destroy(void *state)
{
    struct rank *rank = state;
    for (int i = 0; i < BUFFERS; i++) {
        CHECK_PATTERN(rank->buffers[i], BUFFER_SIZE, i + 1);
    }
    CHECK_OK(gpumem_heap_destroy(rank->heap));
}

TEST(heap_of_a_peer_is_mapped_once_and_addressed_by_own_offsets)
{
    struct rank own = {0};
    struct rank other = {0};
    struct peer peer = peer_start(NULL);
    ON_PEER(peer, step_fill_heap, &other);
    use_device(0);
    /* What else a rank has allocated does not matter. */
    nccl_alloc(MIB);
    step_fill_heap(&own);

    void *peer_base;
    CHECK_OK(gpumem_ipc_map(&other.handle, 0, 0, &peer_base, NULL));
    for (int i = 0; i < BUFFERS; i++) {
        write_pattern((char *)peer_base + offset_of(own.heap, own.buffers[i]), BUFFER_SIZE, i + 1);
    }
    CHECK_OK(gpumem_ipc_unmap(peer_base));
    ON_PEER(peer, step_check_and_destroy, &other);
    CHECK_OK(gpumem_heap_destroy(own.heap));
    peer_finish(peer);
}

static gpumem_heap_t *shared_heap;
static _Atomic int owners[4];

static void churn(int thread)
{
    (void)thread;
    for (int round = 0; round < 20000; round++) {
        char *buffer = heap_alloc(shared_heap, 4 * KIB, 0);
        _Atomic int *owner = &owners[offset_of(shared_heap, buffer) / (4 * KIB)];
        CHECK_EQ((*owner)++, 0);
        (*owner)--;
        CHECK_OK(gpumem_heap_free(shared_heap, buffer));
    }
}

TEST(heap_is_shared_by_threads_and_makes_no_driver_call, .needs = SIMULATOR, .modes = INTERCEPT_OFF)
{
    shared_heap = heap_new(COUNT(owners) * 4 * KIB);
    uint64_t calls = SIM(calls)(NULL);
    run_threads(COUNT(owners), churn);
    CHECK_EQ(SIM(calls)(NULL), calls);
    CHECK_EQ(heap_info(shared_heap).used_bytes, 0);
}

TEST(heap_works_where_nccl_uses_plain_memory, .modes = INTERCEPT_ON,
     .env = {"NCCL_CUMEM_ENABLE=0"})
{
    use_device(0);
    gpumem_heap_t *heap = heap_new(MIB);
    heap_alloc(heap, 1, 0);
    char *buffer = heap_alloc(heap, KIB, 0);
    write_pattern(buffer, KIB, 2);
    CHECK_PATTERN(buffer, KIB, 2);
    CHECK_OK(gpumem_heap_destroy(heap));
    CHECK_UNKNOWN(buffer);

    doing("after a reset, which frees such a block");
    heap = heap_new(MIB);
    CHECK_OK(cudaDeviceReset());
    use_device(0);
    char *successor = cuda_alloc(MIB);
    write_pattern(successor, KIB, 3);
    CHECK_OK(gpumem_heap_destroy(heap));
    CHECK_PATTERN(successor, KIB, 3);
}
