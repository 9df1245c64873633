/* gpumem's calls and its background work leave stream captures valid. */
#include "support.h"

static const enum cudaStreamCaptureMode capture_modes[] = {
    cudaStreamCaptureModeGlobal,
    cudaStreamCaptureModeThreadLocal,
    cudaStreamCaptureModeRelaxed,
};

static char *target;

static void begin_capture(cudaStream_t stream, enum cudaStreamCaptureMode mode)
{
    CHECK_OK(cudaStreamBeginCapture(stream, mode));
    CHECK_OK(cudaMemsetAsync(target, 0, KIB, stream));
}

static void end_capture_and_run(cudaStream_t stream)
{
    cudaGraph_t graph;
    cudaGraphExec_t executable;
    CHECK_OK(cudaStreamEndCapture(stream, &graph));
    CHECK_OK(cudaGraphInstantiate(&executable, graph, 0));
    write_pattern(target, KIB, 1);
    CHECK_OK(cudaGraphLaunch(executable, stream));
    CHECK_OK(cudaStreamSynchronize(stream));
    CHECK_ZERO(target, KIB);
    CHECK_OK(cudaGraphExecDestroy(executable));
    CHECK_OK(cudaGraphDestroy(graph));
}

static char *dirty_block;

static void use_gpumem(int unused)
{
    (void)unused;
    gpumem_ipc_handle_t handle;
    char *block = nccl_alloc(PAGE);
    CHECK_TYPE(block, MPL_GPU_POINTER_DEV, 0);
    CHECK_BOUNDS(target + 1, target, KIB);
    CHECK_OK(gpumem_ipc_export(block, &handle));
    CHECK_OK(gpumem_ipc_export(target, &handle));
    CHECK_OK(ncclMemFree(block));
    CHECK_OK(ncclMemFree(dirty_block));
    /* Time for the background thread to do harm. */
    sleep_ms(20);
    CHECK_OK(ncclMemFree(nccl_alloc(PAGE)));
}

static void expect_clean_reuse(void)
{
    wait_until_clean();
    uint64_t hits = stats().hits;
    dirty_block = nccl_alloc(2 * PAGE);
    CHECK_EQ(stats().hits - hits, intercept_mode());
    CHECK_ZERO(dirty_block, 2 * PAGE);
    write_pattern(dirty_block, 2 * PAGE, 1);
}

static void prepare(void)
{
    use_device(0);
    target = cuda_alloc(KIB);
    dirty_block = nccl_alloc(2 * PAGE);
    write_pattern(dirty_block, 2 * PAGE, 1);
}

TEST(captures_of_every_mode_survive_on_this_thread_and_another, .keeps_all = true)
{
    prepare();
    const cudaStream_t streams[] = {new_stream(), cudaStreamPerThread};
    for (size_t round = 0; round < 4 * COUNT(capture_modes); round++) {
        bool other_thread = round % 2;
        size_t stream = round / 2 % 2;
        doing("mode %zu, stream %zu, other thread %d", round / 4, stream, other_thread);
        begin_capture(streams[stream], capture_modes[round / 4]);
        if (other_thread) {
            run_threads(1, use_gpumem);
        } else {
            use_gpumem(0);
        }
        end_capture_and_run(streams[stream]);
        expect_clean_reuse();
    }

    doing("trimming");
    begin_capture(streams[0], cudaStreamCaptureModeGlobal);
    CHECK_OK(ncclMemFree(dirty_block));
    CHECK_OK(gpumem_trim());
    end_capture_and_run(streams[0]);
}

TEST(a_capture_begun_before_the_first_call_survives, .keeps_all = true)
{
    use_device(0);
    target = cuda_alloc(KIB);
    cudaStream_t stream = new_stream();
    begin_capture(stream, cudaStreamCaptureModeGlobal);
    dirty_block = nccl_alloc(2 * PAGE);
    use_gpumem(0);
    end_capture_and_run(stream);
    wait_until_clean();
    CHECK_ZERO(nccl_alloc(2 * PAGE), 2 * PAGE);
}

TEST(the_cache_waits_for_the_last_capture_however_it_ends, .modes = INTERCEPT_ON, .keeps_all = true)
{
    cudaGraph_t graph;
    prepare();
    cudaStream_t first = new_stream();
    cudaStream_t second = new_stream();

    doing("two captures that overlap");
    begin_capture(first, cudaStreamCaptureModeRelaxed);
    begin_capture(second, cudaStreamCaptureModeRelaxed);
    CHECK_OK(ncclMemFree(dirty_block));
    CHECK_OK(cudaStreamEndCapture(first, &graph));
    sleep_ms(20);
    end_capture_and_run(second);
    expect_clean_reuse();

    doing("a refused begin and a refused end");
    begin_capture(first, cudaStreamCaptureModeRelaxed);
    CHECK_NE(cudaStreamBeginCapture(cudaStreamLegacy, cudaStreamCaptureModeRelaxed), cudaSuccess);
    CHECK_NE(cudaStreamEndCapture(second, &graph), cudaSuccess);
    use_gpumem(0);
    end_capture_and_run(first);
    expect_clean_reuse();

    doing("a capture into an existing graph");
    CHECK_OK(cuGraphCreate(&graph, 0));
    CHECK_OK(
        cuStreamBeginCaptureToGraph(first, graph, NULL, NULL, 0, CU_STREAM_CAPTURE_MODE_GLOBAL));
    CHECK_OK(cudaMemsetAsync(target, 0, KIB, first));
    use_gpumem(0);
    end_capture_and_run(first);
    expect_clean_reuse();

    doing("a capture that the program invalidates");
    begin_capture(first, cudaStreamCaptureModeGlobal);
    CHECK_OK(ncclMemFree(dirty_block));
    CHECK_EQ(cudaDeviceSynchronize(), cudaErrorStreamCaptureUnsupported);
    CHECK_EQ(cudaStreamEndCapture(first, &graph), cudaErrorStreamCaptureInvalidated);
    expect_clean_reuse();

    doing("a stream destroyed in mid-capture");
    begin_capture(first, cudaStreamCaptureModeRelaxed);
    CHECK_OK(ncclMemFree(dirty_block));
    CHECK_OK(cudaStreamDestroy(first));
    expect_clean_reuse();
}

static _Atomic bool captures_done;

static void capture_or_churn(int index)
{
    CHECK_OK(cudaSetDevice(0));
    if (index > 0) {
        while (!captures_done) {
            CHECK_OK(ncclMemFree(nccl_alloc(PAGE)));
            usleep(100);
        }
        return;
    }
    cudaStream_t stream = new_stream();
    /* On a shared GPU, zeroing may wait longer for its turn than these rounds take. A cache that
     * the captures starve still fails, at the time limit. */
    for (long round = 0; round < rounds(300, 20000) || stats().hits == 0; round++) {
        cudaGraph_t graph;
        begin_capture(stream, cudaStreamCaptureModeGlobal);
        usleep(round % 3 * 100);
        CHECK_OK(cudaStreamEndCapture(stream, &graph));
        CHECK_OK(cudaGraphDestroy(graph));
        usleep(round % 2 * 100);
    }
    captures_done = true;
}

TEST(captures_race_with_the_background_thread, .modes = INTERCEPT_ON,
     .env = {"GPUMEM_CACHE_MAX=64M"})
{
    prepare();
    run_threads(3, capture_or_churn);
}
