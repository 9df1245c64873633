/* Giving memory back waits for no work of the program's, and other processes can ask for it. */
#include "preload.h"

#include <pthread.h>
#include <unistd.h>

#define CACHED (256 * MIB)

static void fill_both_caches(void)
{
    use_device(0);
    CHECK_OK(ncclMemFree(nccl_alloc(CACHED)));
    cached_block(CACHED);
    wait_until_clean();
    CHECK_EQ(stats().cached_bytes + stats().malloc_cached_bytes, 2 * CACHED);
}

CASE(nothing_that_gives_memory_back_waits_for_unfinished_work, .exclusive = true)
{
    struct gate gate;
    void *ptr;
    fill_both_caches();
    char *pending = nccl_alloc(PAGE);
    gate_close(&gate);
    CHECK_OK(ncclMemFree(pending));
    size_t reported = free_device_bytes();
    CHECK_EQ(cudaMalloc(&ptr, reported + GIB), cudaErrorMemoryAllocation);
    CHECK_EQ(stats().cached_bytes + stats().malloc_cached_bytes, 0);
    gate_open(&gate);

    doing("an allocation that needs the cached memory");
    fill_both_caches();
    gate_close(&gate);
    ptr = cuda_alloc(free_device_bytes() - CACHED / 2);
    gate_open(&gate);
    CHECK_OK(cudaFree(ptr));

    doing("a trim");
    fill_both_caches();
    gate_close(&gate);
    CHECK_OK(gpumem_trim());
    CHECK_EQ(stats().cached_bytes + stats().malloc_cached_bytes, 0);
    gate_open(&gate);
}

/* A launch that runs out of memory loses all that was free. */
CASE(the_caches_give_way_before_a_graph_takes_its_memory, .exclusive = true)
{
    void *ptr;
    fill_both_caches();
    cudaStream_t stream = new_stream();
    run_graph(graph_that_allocates(stream, free_device_bytes() - CACHED, &ptr), stream);
}

static void step_fill_both_caches(void *unused)
{
    (void)unused;
    fill_both_caches();
}

static void step_cache_again(void *unused)
{
    (void)unused;
    WAIT_UNTIL((cudaFree(cuda_alloc(PAGE)), stats().malloc_cached_bytes > 0));
    CHECK_OK(gpumem_trim());
}

/* Graphs that have run one by one share their memory, so a later launch can need more than any first one. */
CASE(all_caches_give_way_before_any_launch_of_a_graph, .exclusive = true)
{
    void *result;
    struct peer peer = peer_start(NULL);
    ON_PEER(peer, step_fill_both_caches, &(int){0});
    use_device(0);
    cudaStream_t stream = new_stream();
    size_t half = (free_device_bytes() + CACHED) / 2;
    cudaGraphExec_t keeps = graph_that_allocates(stream, half, &result);
    cudaGraphExec_t frees = graph_that_allocates(stream, half, NULL);
    run_graph(frees, stream);
    run_graph(keeps, stream);
    CHECK_OK(cudaFreeAsync(result, stream));
    CHECK_OK(cudaStreamSynchronize(stream));
    CHECK_OK(cudaFree(cuda_alloc(2 * CACHED)));
    run_graph(keeps, stream);
    run_graph(frees, stream);
    CHECK_EQ(peer_stats(peer).malloc_cached_bytes + stats().malloc_cached_bytes, 0);
    peer_finish(peer);
}

CASE(the_result_of_a_destroyed_graph_is_not_room_for_the_next, .exclusive = true)
{
    void *result;
    use_device(0);
    cudaStream_t stream = new_stream();
    size_t half = (free_device_bytes() - CACHED) / 2;
    cudaGraphExec_t first = graph_that_allocates(stream, half, &result);
    run_graph(first, stream);
    CHECK_OK(cudaGraphExecDestroy(first));
    fill_both_caches();
    run_graph(graph_that_allocates(stream, half, NULL), stream);
}

static void run_for_a_while(void *has_begun)
{
    CHECK_OK(sem_post(has_begun));
    sleep(2);
}

CASE(a_graph_that_is_destroyed_while_it_runs_is_not_room_for_the_next, .exclusive = true)
{
    void *ptr;
    cudaGraph_t graph;
    cudaGraphExec_t first;
    sem_t has_begun;
    CHECK_OK(sem_init(&has_begun, 0, 0));
    struct peer peer = peer_start(NULL);
    ON_PEER(peer, step_fill_both_caches, &(int){0});
    use_device(0);
    cudaStream_t stream = new_stream(), other = new_stream();
    size_t part = (free_device_bytes() + CACHED) / 5;
    CHECK_OK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal));
    CHECK_OK(cudaMallocAsync(&ptr, 3 * part, stream));
    CHECK_OK(cudaLaunchHostFunc(stream, run_for_a_while, &has_begun));
    CHECK_OK(cudaFreeAsync(ptr, stream));
    CHECK_OK(cudaStreamEndCapture(stream, &graph));
    CHECK_OK(cudaGraphInstantiate(&first, graph, 0));
    CHECK_OK(cudaGraphLaunch(first, stream));
    CHECK_OK(sem_wait(&has_begun));
    CHECK_OK(cudaGraphExecDestroy(first));
    ON_PEER(peer, step_cache_again, &(int){0});
    ON_PEER(peer, step_fill_both_caches, &(int){0});
    run_graph(graph_that_allocates(other, 2 * part, NULL), other);
    peer_finish(peer);
}

CASE(graphs_that_are_queued_behind_other_work_get_the_cached_memory, .exclusive = true)
{
    void *results[2];
    struct gate gate;
    fill_both_caches();
    size_t half = (free_device_bytes() - CACHED) / 2;
    cudaGraphExec_t first = graph_that_allocates(new_stream(), half, &results[0]);
    cudaGraphExec_t second = graph_that_allocates(new_stream(), half, &results[1]);
    gate_close(&gate);
    CHECK_OK(cudaGraphLaunch(first, gate.stream));
    CHECK_OK(cudaGraphLaunch(second, gate.stream));
    gate_open(&gate);
    CHECK_OK(cudaDeviceSynchronize());
}

static void step_cache_on_the_second_device(void *free_bytes)
{
    use_device(1);
    cached_block(CACHED);
    *(size_t *)free_bytes = free_device_bytes();
}

static void run_graph_on_the_second_device(size_t size)
{
    void *ptr;
    cudaMemPool_t pool;
    cudaGraph_t graph;
    cudaGraphExec_t executable;
    cudaStream_t stream = new_stream();
    CHECK_OK(cudaDeviceGetDefaultMemPool(&pool, 1));
    CHECK_OK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal));
    CHECK_OK(cudaMallocFromPoolAsync(&ptr, size, pool, stream));
    CHECK_OK(cudaStreamEndCapture(stream, &graph));
    CHECK_OK(cudaGraphInstantiate(&executable, graph, 0));
    run_graph(executable, stream);
}

CASE(a_graph_gets_what_is_cached_on_a_device_where_it_has_no_context, .devices = 2, .exclusive = true)
{
    size_t free_bytes;
    struct peer peer = peer_start(NULL);
    use_device(0);
    cached_block(CACHED);
    run_graph_on_the_second_device(MIB);
    ON_PEER(peer, step_cache_on_the_second_device, &free_bytes);
    run_graph_on_the_second_device(free_bytes - CACHED / 2);
    CHECK_EQ(stats().malloc_cached_bytes, CACHED);
    peer_finish(peer);
}

/* The simulator does not reserve a graph's memory in the driver's steps. */
CASE(neighbours_cache_again_once_a_graph_has_its_memory, .needs = GPU, .exclusive = true)
{
    struct peer peer = peer_start(NULL);
    ON_PEER(peer, step_fill_both_caches, &(int){0});
    use_device(0);
    cudaStream_t stream = new_stream();
    char *most = cuda_alloc(free_device_bytes() - GIB);
    run_graph(graph_that_allocates(stream, GIB + CACHED, NULL), stream);
    CHECK_OK(cudaFree(most));
    ON_PEER(peer, step_cache_again, &(int){0});
    peer_finish(peer);
}

CASE(a_graph_that_has_its_memory_takes_nothing_from_the_caches, .needs = GPU, .exclusive = true)
{
    use_device(0);
    cudaStream_t stream = new_stream();
    CHECK_OK(cudaGraphExecDestroy(graph_that_allocates(stream, free_device_bytes() - CACHED, NULL)));
    cudaGraphExec_t executable = graph_that_allocates(stream, MIB, NULL);
    run_graph(executable, stream);
    fill_both_caches();
    run_graph(executable, stream);
    CHECK_EQ(stats().cached_bytes + stats().malloc_cached_bytes, 2 * CACHED);
}

static void step_make_a_graph(void *unused)
{
    (void)unused;
    use_device(0);
    graph_that_allocates(new_stream(), MIB, NULL);
}

CASE(a_neighbour_without_graphs_costs_a_launch_no_cached_block, .exclusive = true)
{
    struct peer peer = peer_start(NULL);
    ON_PEER(peer, step_fill_both_caches, &(int){0});
    use_device(0);
    cudaStream_t stream = new_stream();
    run_graph(graph_that_allocates(stream, free_device_bytes() / 3 * 2, NULL), stream);
    CHECK_EQ(peer_stats(peer).malloc_cached_bytes, CACHED);
    peer_finish(peer);
}

/* Another process's graph may take the free memory at the same moment. */
CASE(all_caches_give_way_to_a_graph_that_would_not_fit_twice, .exclusive = true)
{
    void *result;
    struct peer peer = peer_start(NULL);
    use_device(0);
    cudaStream_t stream = new_stream();
    size_t part = free_device_bytes() / 20;
    run_graph(graph_that_allocates(stream, 8 * part, &result), stream);
    ON_PEER(peer, step_make_a_graph, &(int){0});
    fill_both_caches();
    run_graph(graph_that_allocates(stream, 7 * part, &result), stream);
    CHECK_EQ(stats().cached_bytes + stats().malloc_cached_bytes, 0);
    peer_finish(peer);
}

CASE(neighbours_cache_again_once_a_repeated_launch_has_room, .exclusive = true)
{
    struct peer peer = peer_start(NULL);
    ON_PEER(peer, step_fill_both_caches, &(int){0});
    use_device(0);
    cudaStream_t stream = new_stream();
    graph_that_allocates(stream, 2 * GIB, NULL);
    cudaGraphExec_t executable = graph_that_reallocates(stream, GIB);
    char *most = cuda_alloc(free_device_bytes() - GIB);
    run_graph(executable, stream);
    CHECK_OK(cudaFree(most));
    run_graph(executable, stream);
    ON_PEER(peer, step_cache_again, &(int){0});
    peer_finish(peer);
}

/* The context's wait holds up the stream on which gpumem frees its blocks. */
CASE(a_first_launch_does_not_wait_for_a_context_that_waits_for_the_host, .exclusive = true)
{
    struct gate gate;
    CUcontext context;
    cudaEvent_t event;
    fill_both_caches();
    cudaStream_t stream = new_stream();
    cudaGraphExec_t executable = graph_that_allocates(stream, MIB, NULL);
    CHECK_OK(cuCtxGetCurrent(&context));
    CHECK_OK(cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
    gate_close(&gate);
    CHECK_OK(cudaEventRecord(event, gate.stream));
    CHECK_OK(cuCtxWaitEvent(context, event));
    CHECK_OK(cudaGraphLaunch(executable, stream));
    cuda_alloc(KIB);
    CHECK_EQ(cudaEventQuery(event), cudaErrorNotReady);
    gate_open(&gate);
}

CASE(a_block_whose_fence_does_not_pass_is_released)
{
    struct gate gate;
    char *block = nccl_alloc(PAGE);
    gate_close(&gate);
    CHECK_OK(ncclMemFree(block));
    WAIT_UNTIL(stats().cached_bytes == 0);
    gate_open(&gate);
}

static void work_for_a_while(void *unused)
{
    (void)unused;
    sleep_ms(1500);
}

/* Stock would have waited in the free, and then have had the memory. It would not have waited for
 * the gate, which closes after the free. */
static void take_what_a_free_did_not_wait_for(size_t size, bool in_a_capture)
{
    struct gate gate;
    cudaGraph_t graph;
    cudaStream_t stream = new_stream(), captured = new_stream();
    char *ptr = cuda_alloc(size);
    CHECK_OK(cudaLaunchHostFunc(stream, work_for_a_while, NULL));
    /* The fence is then under way, and its next event comes after the gate. */
    cached_block(KIB);
    cuda_alloc(KIB);
    size_t wanted = free_device_bytes() + size / 4;
    CHECK_OK(cudaFree(ptr));
    CHECK_EQ(cudaStreamQuery(stream), cudaErrorNotReady);
    gate_close(&gate);
    CHECK_OK(in_a_capture ? cudaStreamBeginCapture(captured, cudaStreamCaptureModeRelaxed) : 0);
    cuda_alloc(wanted);
    CHECK_OK(in_a_capture ? cudaStreamEndCapture(captured, &graph) : 0);
    gate_open(&gate);
}

#define NOT_WAITING(id) CASE(id, .exclusive = true, .env = {"GPUMEM_MALLOC_WAIT=off"})

NOT_WAITING(a_full_device_waits_for_the_work_before_a_barrier)
{
    take_what_a_free_did_not_wait_for(CACHED, false);
}

NOT_WAITING(a_full_device_waits_for_the_work_before_a_small_free)
{
    take_what_a_free_did_not_wait_for(14 * MIB, false);
}

static void add_a_context(void)
{
    new_context(0);
    use_device(0);
}

NOT_WAITING(a_full_device_waits_for_the_work_before_a_free_among_contexts)
{
    add_a_context();
    take_what_a_free_did_not_wait_for(CACHED, false);
}

NOT_WAITING(a_full_device_waits_for_the_work_before_a_free_during_a_capture)
{
    add_a_context();
    take_what_a_free_did_not_wait_for(CACHED, true);
}

struct frees {
    char *plain;
    char *block;
    int codes[2];
};

static void free_in_host_function(void *state)
{
    struct frees *frees = state;
    frees->codes[0] = (int)cuMemFree(DEVICE_ADDRESS(frees->plain));
    frees->codes[1] = (int)ncclMemFree(frees->block);
    gpumem_trim();
}

IN_BOTH_WAIT_MODES(calls_that_the_driver_refuses_lose_no_memory)
{
    struct frees frees = {cuda_alloc(PAGE), nccl_alloc(PAGE), {0}};
    char *cached = cached_block(4 * MIB);
    cudaStream_t stream = new_stream();
    CHECK_OK(cudaLaunchHostFunc(stream, free_in_host_function, &frees));
    CHECK_OK(cudaStreamSynchronize(stream));
    CHECK_EQ(frees.codes[0], CUDA_ERROR_NOT_PERMITTED);
    CHECK_OK(frees.codes[1]);
    CHECK_OK(cudaDeviceSynchronize());
    CHECK(cached_block(4 * MIB) == cached);
    CHECK_OK(cudaFree(frees.plain));
    CHECK_OK(cudaDeviceSynchronize());
    CHECK_OK(gpumem_trim());
    CHECK(!driver_holds(cached) && !driver_holds(frees.plain) && !driver_holds(frees.block));
}

static void *abandon_a_capture(void *unused)
{
    use_device(0);
    CHECK_OK(cudaStreamBeginCapture(cudaStreamPerThread, cudaStreamCaptureModeRelaxed));
    return unused;
}

CASE(a_capture_that_ends_with_its_thread_does_not_stop_the_cache, .needs = GPU)
{
    pthread_t thread;
    cached_block(4 * MIB);
    CHECK_OK(pthread_create(&thread, NULL, abandon_a_capture, NULL));
    CHECK_OK(pthread_join(thread, NULL));
    cuda_alloc(4 * MIB);
    CHECK_EQ(stats().malloc_hits, 1);
}

CASE(a_capture_that_ends_in_errors_does_not_stop_the_cache, .needs = SIMULATOR)
{
    cudaGraph_t graph;
    cudaStream_t stream = new_stream();
    cached_block(4 * MIB);
    CHECK_OK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    CHECK_NE(cudaDeviceSynchronize(), cudaSuccess);
    CHECK_OK(SIM(fail)("cuStreamIsCapturing", 1, CUDA_ERROR_UNKNOWN));
    CHECK_EQ(cudaStreamEndCapture(stream, &graph), cudaErrorStreamCaptureInvalidated);
    cuda_alloc(4 * MIB);
    CHECK_EQ(stats().malloc_hits, 1);
}

static void step_begin_endless_work(void *unused)
{
    static struct gate gate;
    (void)unused;
    gate_close(&gate);
}

/* Gives the memory that is free once the peer's caches are empty. */
static size_t start_busy_peer(struct peer *peer)
{
    use_device(0);
    *peer = peer_start(NULL);
    ON_PEER(*peer, step_fill_both_caches, &(int){0});
    ON_PEER(*peer, step_begin_endless_work, &(int){0});
    return free_device_bytes() + 2 * CACHED;
}

CASE(another_process_gives_way_when_it_is_asked, .exclusive = true,
     .env = {"GPUMEM_CACHE_IDLE=1h"})
{
    struct peer peer;
    void *ptr;
    size_t wanted = start_busy_peer(&peer) - CACHED / 2;
    CHECK_OK(cudaMalloc(&ptr, wanted));
    CHECK_EQ(peer_stats(peer).malloc_cached_bytes, 0);
    peer_kill(peer);
}

static void wait_for_good(void)
{
    for (;;) {
        pause();
    }
}

/* The handler stands for an MPI_Finalize that waits for the other ranks. */
static void step_fill_both_caches_behind_a_handler(void *unused)
{
    (void)unused;
    use_device(0);
    CHECK_OK(atexit(wait_for_good));
    fill_both_caches();
}

static void step_exit(void *unused)
{
    (void)unused;
    exit(0);
}

CASE(a_process_gives_way_during_its_exit_handlers, .exclusive = true, .env = {"GPUMEM_CACHE_IDLE=1h"})
{
    struct peer peer = peer_start(NULL);
    use_device(0);
    ON_PEER(peer, step_fill_both_caches_behind_a_handler, &(int){0});
    PEER_BEGIN(peer, step_exit, &(int){0});
    sleep_ms(200);
    cuda_alloc(free_device_bytes() + CACHED);
    peer_kill(peer);
}

static void step_leave_too_little_for_a_context(void *unused)
{
    (void)unused;
    use_device(0);
    cuda_alloc(free_device_bytes() - 600 * MIB + CACHED);
}

/* Each context takes 600 MiB, and there is room for one only with what the first peer caches. */
static void crowd_device_0(struct peer peers[2])
{
    for (int i = 0; i < 2; i++) {
        peers[i] = peer_start(NULL);
    }
    ON_PEER(peers[0], step_fill_both_caches, &(int){0});
    ON_PEER(peers[1], step_leave_too_little_for_a_context, &(int){0});
    CHECK_EQ(peer_stats(peers[0]).malloc_cached_bytes, CACHED);
}

#define WITH_LARGE_CONTEXTS(id) \
    CASE(id, .needs = SIMULATOR, .devices = 2, .env = {"GPUMEM_CACHE_IDLE=1h", "GPUMEM_SIM_CONTEXT=600M"})

WITH_LARGE_CONTEXTS(another_process_gives_way_to_a_first_context)
{
    struct peer peers[2];
    crowd_device_0(peers);
    CHECK_OK(cudaFree(NULL));
    peer_kill(peers[0]);
    peer_kill(peers[1]);
}

WITH_LARGE_CONTEXTS(another_process_gives_way_to_a_context_on_another_device)
{
    struct peer peers[2];
    CUcontext context;
    crowd_device_0(peers);
    use_device(1);
    CHECK_OK(cuCtxCreate(&context, NULL, 0, 0));
    peer_kill(peers[0]);
    peer_kill(peers[1]);
}

CASE(a_stopped_process_is_not_waited_for, .exclusive = true)
{
    struct peer peer;
    void *ptr;
    size_t wanted = start_busy_peer(&peer) - CACHED / 2;
    peer_stop(peer);
    CHECK_EQ(cudaMalloc(&ptr, wanted), cudaErrorMemoryAllocation);
    peer_kill(peer);
}

enum { CROWD = 6 };

static void step_churn_in_a_crowd(void *rank)
{
    uint64_t random = random_start(*(int *)rank);
    char *blocks[4];
    size_t available, total;
    CHECK_OK(cudaMemGetInfo(&available, &total));
    for (long round = 0; round < rounds(300, 5000); round++) {
        size_t count = 1 + random_below(&random, COUNT(blocks));
        for (size_t i = 0; i < count; i++) {
            blocks[i] = cuda_alloc(total / 100 * 16 / count / PAGE * PAGE);
        }
        usleep(random_below(&random, 1000));
        for (size_t i = 0; i < count; i++) {
            CHECK_OK(cudaFree(blocks[i]));
        }
    }
}

TEST(ranks_that_nearly_fill_a_device_never_starve_each_other, .modes = INTERCEPT_ON,
     .needs = SIMULATOR)
{
    struct peer ranks[CROWD];
    for (int rank = 0; rank < CROWD; rank++) {
        ranks[rank] = peer_start(NULL);
    }
    for (int rank = 0; rank < CROWD; rank++) {
        PEER_BEGIN(ranks[rank], step_churn_in_a_crowd, &rank);
    }
    for (int rank = 0; rank < CROWD; rank++) {
        PEER_WAIT(ranks[rank], &(int){0});
        peer_finish(ranks[rank]);
    }
}

CASE(a_deferred_free_that_fails_is_repeated, .needs = SIMULATOR)
{
    struct peer peer = peer_start(NULL);
    struct share share = share_new(PLAIN, 4 * MIB, 1);
    ON_PEER(peer, step_map, &share);
    step_free(&share);
    CHECK(driver_holds(share.ptr));
    CHECK_OK(SIM(fail)("cuMemFreeAsync", 1, CUDA_ERROR_UNKNOWN));
    ON_PEER(peer, step_unmap, &share);
    WAIT_UNTIL(!driver_holds(share.ptr));
    peer_finish(peer);
}
