/* Stream-ordered memory beside an MPI: which sizes gpumem serves, and what each caller is told. */
#include "answers.h"

#include <unistd.h>

enum { SIZE = 4 * MIB };

static char *block(size_t size)
{
    void *ptr;
    CHECK_OK(cudaMallocAsync(&ptr, size, NULL));
    return ptr;
}

static void end(char *ptr)
{
    CHECK_OK(cudaFreeAsync(ptr, NULL));
    CHECK_OK(cudaStreamSynchronize(NULL));
}

static bool is_served(const char *ptr)
{
    CUmemoryPool pool = NULL;
    cuPointerGetAttribute(&pool, CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE, DEVICE_ADDRESS(ptr));
    return pool == NULL;
}

/* Every MPI begins a message with such a question. */
static void ask_as(enum caller caller, const char *ptr)
{
    unsigned type;
    CHECK_OK(CALL_BY(caller, cuPointerGetAttribute, &type, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, ptr));
}

CASE(sizes_that_are_never_sent_are_the_drivers_until_one_is)
{
    use_device(0);
    ask_as(OPEN_MPI, cuda_alloc(KIB));
    for (int round = 0; round < 20; round++) {
        char *ptr = block(SIZE);
        CHECK_EQ(is_served(ptr), round < 8);
        end(ptr);
    }
    WAIT_UNTIL(stats().pool_reserved_bytes + stats().pool_cached_bytes == 0);
    CHECK(is_served(block(4 * SIZE)));
    for (int round = 0; round < 40; round++) {
        char *ptr = block(SIZE);
        CHECK_EQ(is_served(ptr), round > 0);
        ask_as(OPEN_MPI, ptr);
        end(ptr);
    }
    CHECK_LE(35, stats().pool_hits);
}

/* gpumem serves a program's first blocks, and the driver takes those sizes over once they prove to be unsent. */
CASE(blocks_that_have_gone_back_are_not_added_to_the_drivers_peak)
{
    cudaMemPool_t pool;
    uint64_t peak;
    size_t size = 256 * MIB;
    use_device(0);
    ask_as(OPEN_MPI, cuda_alloc(KIB));
    CHECK_OK(cudaDeviceGetDefaultMemPool(&pool, 0));
    CHECK_OK(cudaMemPoolSetAttribute(pool, cudaMemPoolAttrReleaseThreshold, &(uint64_t){UINT64_MAX}));
    for (bool served = true; served;) {
        char *ptr = block(size);
        served = is_served(ptr);
        end(ptr);
        WAIT_UNTIL(stats().pool_reserved_bytes + stats().pool_cached_bytes == 0);
    }
    CHECK_OK(cudaMemPoolGetAttribute(pool, cudaMemPoolAttrReservedMemHigh, &peak));
    CHECK_EQ(peak, size);
}

CASE(the_high_mark_is_never_below_a_reading_of_the_reserved_bytes, .env = {"GPUMEM_POOL=on"})
{
    cudaMemPool_t pool;
    uint64_t reserved, peak;
    use_device(0);
    CHECK_OK(cudaDeviceGetDefaultMemPool(&pool, 0));
    CHECK_OK(cudaMemPoolSetAttribute(pool, cudaMemPoolAttrReleaseThreshold, &(uint64_t){96 * MIB}));
    end(block(384 * MIB));
    CHECK_OK(cudaMemPoolSetAttribute(pool, cudaMemPoolAttrReservedMemHigh, &(uint64_t){0}));
    CHECK_OK(cudaMemPoolGetAttribute(pool, cudaMemPoolAttrReservedMemCurrent, &reserved));
    CHECK_OK(cudaMemPoolTrimTo(pool, 0));
    CHECK_OK(cudaMemPoolGetAttribute(pool, cudaMemPoolAttrReservedMemHigh, &peak));
    CHECK(reserved > 0 && peak >= reserved);
}

CASE(only_an_mpi_is_told_that_a_block_is_larger_than_was_asked, .env = {"GPUMEM_POOL=on"})
{
    size_t size;
    use_device(0);
    end(block(SIZE));
    char *ptr = block(SIZE - KIB);
    CHECK_OK(cuPointerGetAttribute(&size, CU_POINTER_ATTRIBUTE_RANGE_SIZE, DEVICE_ADDRESS(ptr)));
    CHECK_EQ(size, SIZE - KIB);
    CHECK_EQ(describe(PROGRAM, ptr).length, SIZE - KIB);
    CHECK_EQ(describe(UCX, ptr).length, SIZE);
    CHECK_NE(describe(NCCL_LIBRARY, ptr).code, CUDA_SUCCESS);
}

CASE(a_block_that_mpich_cannot_send_is_explained_once, .env = {"GPUMEM_POOL=off"})
{
    CUipcMemHandle handle;
    use_device(0);
    for (int round = 0; round < 2; round++) {
        CHECK_EQ(CALL_BY(MPICH_4_0, cuIpcGetMemHandle, &handle, block(SIZE), 0), CUDA_ERROR_INVALID_VALUE);
    }
    CHECK_LOGGED("warning", "set GPUMEM_POOL=on");
}

static void receive_and_compute(void *state)
{
    open_and_read(state);
    CHECK_OK(cudaLaunchHostFunc(new_stream(), (cudaHostFn_t)(void (*)(void))usleep, (void *)700000));
}

/* Gives a size that fits only once `peer`, which is busy, has closed a block that this process has freed. */
static size_t free_what_a_busy_peer_maps(struct peer peer)
{
    use_device(0);
    struct message introduction = message_new(OPEN_MPI, cuda_alloc(PAGE), KIB, 1);
    ON_PEER(peer, open_and_read, &introduction);
    size_t part = free_device_bytes() / 10 / PAGE * PAGE;
    char *ptr = block(part);
    CHECK(is_served(ptr));
    struct message message = message_new(OPEN_MPI, ptr, KIB, 2);
    ON_PEER(peer, receive_and_compute, &message);
    end(ptr);
    return 19 * part / 2;
}

CASE(an_allocation_waits_for_a_busy_peer_that_maps_a_freed_block, .exclusive = true)
{
    struct peer peer = peer_start(NULL);
    end(block(free_what_a_busy_peer_maps(peer)));
    peer_finish(peer);
}

CASE(a_graph_waits_for_a_busy_peer_that_maps_a_freed_block, .exclusive = true)
{
    struct peer peer = peer_start(NULL);
    size_t size = free_what_a_busy_peer_maps(peer);
    cudaStream_t stream = new_stream();
    run_graph(graph_that_allocates(stream, size, NULL), stream);
    peer_finish(peer);
}

CASE(a_graph_waits_for_a_busy_peer_beside_a_result_whose_free_is_queued, .exclusive = true)
{
    struct gate gate;
    cudaGraphExec_t other;
    struct peer peer = peer_start(NULL);
    use_device(0);
    char *result = graph_alloc(free_device_bytes() / 4, &other);
    size_t size = free_what_a_busy_peer_maps(peer);
    cudaStream_t stream = new_stream();
    cudaGraphExec_t executable = graph_that_allocates(stream, size, NULL);
    gate_close(&gate);
    CHECK_OK(cudaFreeAsync(result, gate.stream));
    CHECK_OK(cudaGraphLaunch(executable, stream));
    gate_open(&gate);
    CHECK_OK(cudaStreamSynchronize(stream));
    peer_finish(peer);
}

CASE(a_graph_waits_for_a_busy_peer_beside_the_result_of_another, .exclusive = true)
{
    cudaGraphExec_t other;
    struct peer peer = peer_start(NULL);
    use_device(0);
    graph_alloc(free_device_bytes() / 4, &other);
    size_t size = free_what_a_busy_peer_maps(peer);
    cudaStream_t stream = new_stream();
    run_graph(graph_that_allocates(stream, size, NULL), stream);
    peer_finish(peer);
}

static void step_keep_a_result(void *unused)
{
    (void)unused;
    cudaGraphExec_t executable;
    use_device(0);
    graph_alloc(free_device_bytes() / 4, &executable);
}

static void step_run_graph(void *size)
{
    cudaStream_t stream = new_stream();
    run_graph(graph_that_allocates(stream, *(size_t *)size, NULL), stream);
}

CASE(a_graph_waits_for_a_freed_block_that_its_own_process_maps, .env = {TWO_RANKS}, .exclusive = true)
{
    struct peer peer = peer_start(LIST(SECOND_RANK));
    ON_PEER(peer, step_keep_a_result, &(int){0});
    size_t size = free_what_a_busy_peer_maps(peer);
    ON_PEER(peer, step_run_graph, &size);
    peer_finish(peer);
}

static struct gate peers_gate;

static void receive_and_wait(void *state)
{
    open_and_read(state);
    gate_close(&peers_gate);
}

static void step_open_gate(void *unused)
{
    (void)unused;
    gate_open(&peers_gate);
}

CASE(a_graph_that_has_its_memory_does_not_wait_for_a_busy_peer, .exclusive = true)
{
    cudaGraphExec_t earlier;
    struct peer peer = peer_start(NULL);
    use_device(0);
    struct message introduction = message_new(OPEN_MPI, cuda_alloc(PAGE), KIB, 1);
    ON_PEER(peer, open_and_read, &introduction);
    size_t part = free_device_bytes() / 10 / PAGE * PAGE;
    end(graph_alloc(5 * part, &earlier));
    CHECK_OK(cudaGraphExecDestroy(earlier));
    cudaStream_t stream = new_stream();
    cudaGraphExec_t executable = graph_that_reallocates(stream, 5 * part);
    run_graph(executable, stream);
    char *ptr = block(part);
    struct message message = message_new(OPEN_MPI, ptr, KIB, 2);
    ON_PEER(peer, receive_and_wait, &message);
    end(ptr);
    run_graph(executable, stream);
    ON_PEER(peer, step_open_gate, &(int){0});
    peer_finish(peer);
}

CASE(later_work_does_not_keep_a_freed_block_that_a_peer_has_mapped, .exclusive = true)
{
    struct gate gate;
    struct peer peer = peer_start(NULL);
    size_t size = free_what_a_busy_peer_maps(peer);
    gate_close(&gate);
    char *ptr = cuda_alloc(size);
    gate_open(&gate);
    CHECK_OK(cudaFree(ptr));
    peer_finish(peer);
}
