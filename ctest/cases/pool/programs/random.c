/* Blocks come, move between streams and go at random, while streams are held back. Each is read just
 * before its free, so memory that is reused too soon shows as a wrong word. */
#include "transcript.h"

#include <dlfcn.h>
#include <pthread.h>

enum { SLOTS = 24, STREAMS = 6, BLOCKING = 2, LEGACY = 5, SAMPLES = 3, MOST_HELD_STEPS = 40 };

struct block {
    CUdeviceptr ptr;
    size_t words;
    uint32_t pattern;
    int stream;
};

static CUstream streams[STREAMS];
static CUcontext context;
static CUevent event;
static bool takes_turns;
static uint32_t *seen;
static uint32_t *expected;
static size_t samples;

static void wait_for(int stream)
{
    let_go();
    switch (below(3)) {
    case 0:
        REQUIRE(cuStreamSynchronize(streams[stream]));
        break;
    case 1:
        REQUIRE(cuEventRecord(event, streams[stream]));
        REQUIRE(cuEventSynchronize(event));
        break;
    default:
        REQUIRE(cuCtxSynchronize());
    }
}

static void move_somewhere(struct block *block)
{
    int from = block->stream;
    int to = below(2) ? from : (int)below(STREAMS);
    bool is_implied = from >= BLOCKING && to >= BLOCKING && (from == LEGACY || to == LEGACY);
    block->stream = to;
    if (from == to || (takes_turns && is_implied)) {
        return;
    }
    if (below(16) == 0) {
        wait_for(from);
    } else {
        REQUIRE(cuEventRecord(event, streams[from]));
        REQUIRE(cuStreamWaitEvent(streams[to], event, 0));
    }
}

static void create(struct block *block, uint32_t pattern)
{
    static const size_t most_words[] = {200, 8 * KIB, 200 * KIB, 600 * KIB};
    size_t words = below(2) ? most_words[below(4)] : 1 + below(most_words[below(4)]);
    *block = (struct block){0, words, pattern, (int)below(STREAMS)};
    block->ptr = allocate(4 * words, streams[block->stream]);
    REQUIRE(block->ptr % 256 != 0);
    move_somewhere(block);
    REQUIRE(cuMemsetD32Async(block->ptr, pattern, words, streams[block->stream]));
}

static void *free_on_own_stream(void *block)
{
    REQUIRE(cuCtxSetCurrent(context));
    REQUIRE(cuStreamWaitEvent(CU_STREAM_PER_THREAD, event, 0));
    REQUIRE(cuMemFreeAsync(((struct block *)block)->ptr, CU_STREAM_PER_THREAD));
    /* Driver 580 can deadlock, without gpumem too, if a thread ends while its stream has work. */
    if (dlsym(RTLD_DEFAULT, "gpumem_sim_hold") == NULL) {
        REQUIRE(cuStreamSynchronize(CU_STREAM_PER_THREAD));
    }
    return NULL;
}

/* A thread's stream ends with it. */
static void free_in_a_short_thread(struct block *block)
{
    pthread_t thread;
    REQUIRE(cuCtxGetCurrent(&context));
    REQUIRE(cuEventRecord(event, streams[block->stream]));
    REQUIRE(pthread_create(&thread, NULL, free_on_own_stream, block));
    /* On a GPU the thread waits for its stream. */
    let_go();
    REQUIRE(pthread_join(thread, NULL));
}

/* The graph has memory of its own, through which it passes the block's first word. */
static void use_in_a_graph(struct block *block)
{
    CUgraph graph;
    CUgraphExec launched;
    CUstream captured = new_stream(CU_STREAM_NON_BLOCKING);
    REQUIRE(cuStreamBeginCapture(captured, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL));
    CUdeviceptr own = allocate(KIB, captured);
    REQUIRE(cuMemcpyDtoDAsync(own, block->ptr, 4, captured));
    REQUIRE(cuMemsetD32Async(block->ptr, 0, 1, captured));
    REQUIRE(cuMemcpyDtoDAsync(block->ptr, own, 4, captured));
    REQUIRE(cuMemFreeAsync(own, captured));
    REQUIRE(cuStreamEndCapture(captured, &graph));
    /* A graph's first launch may wait for the device. */
    let_go();
    REQUIRE(cuGraphInstantiate(&launched, graph, 0));
    REQUIRE(cuGraphLaunch(launched, streams[block->stream]));
    REQUIRE(cuGraphExecDestroy(launched) || cuGraphDestroy(graph) || cuStreamDestroy(captured));
}

static void end(struct block *block)
{
    move_somewhere(block);
    if (below(32) == 0) {
        use_in_a_graph(block);
    }
    for (size_t i = 0; i < SAMPLES; i++) {
        CUdeviceptr word = block->ptr + 4 * ((block->words - 1) * i / (SAMPLES - 1));
        expected[samples] = block->pattern;
        REQUIRE(cuMemcpyDtoHAsync(&seen[samples++], word, 4, streams[block->stream]));
    }
    if (takes_turns && below(24) == 0) {
        wait_for(block->stream);
        REQUIRE(cuMemFree(block->ptr));
    } else if (below(24) == 0) {
        free_in_a_short_thread(block);
    } else {
        move_somewhere(block);
        REQUIRE(cuMemFreeAsync(block->ptr, streams[block->stream]));
    }
    block->ptr = 0;
}

static void replace_stream(struct block *blocks)
{
    int stream = (int)below(LEGACY - 1);
    REQUIRE(cuEventRecord(event, streams[stream]));
    REQUIRE(cuStreamDestroy(streams[stream]));
    streams[stream] = new_stream(stream < BLOCKING ? CU_STREAM_NON_BLOCKING : 0);
    for (size_t i = 0; i < SLOTS; i++) {
        if (blocks[i].ptr != 0 && blocks[i].stream == stream) {
            REQUIRE(cuStreamWaitEvent(streams[stream], event, 0));
        }
    }
}

void random_work(unsigned long seed, long steps, bool takes_turns_with_legacy)
{
    static struct block blocks[SLOTS];
    seed_choices(seed);
    takes_turns = takes_turns_with_legacy;
    seen = host_words(SAMPLES * (size_t)steps);
    expected = calloc(SAMPLES * (size_t)steps, sizeof *expected);
    REQUIRE(cuEventCreate(&event, CU_EVENT_DISABLE_TIMING));
    for (int i = 0; i < LEGACY - 1; i++) {
        streams[i] = new_stream(i < BLOCKING ? CU_STREAM_NON_BLOCKING : 0);
    }
    streams[LEGACY - 1] = CU_STREAM_PER_THREAD;
    streams[LEGACY] = NULL;

    for (long step = 1; step <= steps; step++) {
        struct block *block = &blocks[below(SLOTS)];
        size_t choice = below(100);
        /* A stream's queue has a limit, beyond which the host would wait. */
        if (step % MOST_HELD_STEPS == 0) {
            let_go();
            /* The run that takes turns has plain frees too, which driver 580 does not count. */
            SHOW(takes_turns ? 0 : counter(default_pool, CU_MEMPOOL_ATTR_USED_MEM_CURRENT));
        } else if (choice < 8) {
            hold(streams[below(STREAMS)]);
        } else if (choice < 10) {
            wait_for((int)below(STREAMS));
        } else if (choice == 10) {
            replace_stream(blocks);
        } else if (choice == 11) {
            set_threshold(default_pool, below(2) ? 0 : UINT64_MAX);
            REQUIRE(cuMemPoolTrimTo(default_pool, below(2) * 8 * MIB));
        } else if (block->ptr == 0) {
            create(block, (uint32_t)step);
        } else {
            end(block);
        }
    }
    let_go();
    REQUIRE(cuCtxSynchronize());
    size_t wrong_words = 0;
    for (size_t i = 0; i < samples; i++) {
        wrong_words += seen[i] != expected[i];
    }
    SHOW(samples);
    SHOW(wrong_words);
}
