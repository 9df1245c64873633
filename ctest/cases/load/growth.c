/* Many processes and many buffers. Cost is counted in driver calls, descriptors and bytes. */
#include "support.h"

enum { RANKS = 64, DEVICES = 8 };

struct exchange {
    int rank;
    int descriptors;
    struct share shares[RANKS];
};

/* An exporter's thread closes a first map's connection and descriptor a moment after its reply. */
static int lasting_descriptors(void)
{
    int fewest = open_descriptors();
    for (int look = 0; look < 20; look++) {
        sleep_ms(10);
        int count = open_descriptors();
        fewest = count < fewest ? count : fewest;
    }
    return fewest;
}

static void step_offer(void *state)
{
    struct exchange *exchange = state;
    int rank = exchange->rank;
    use_device(rank % DEVICES);
    exchange->shares[rank] = share_new((enum kind)(rank % 3), KIB, (uint32_t)rank + 1);
    exchange->shares[rank].size = KIB;
}

static void step_read_all(void *state)
{
    struct exchange *exchange = state;
    for (int i = 0; i < RANKS; i++) {
        /* Every rank starts with rank 0, as a gather does. */
        exchange->shares[i].device = exchange->rank % DEVICES;
        step_receive(&exchange->shares[i]);
    }
    exchange->descriptors = lasting_descriptors();
}

TEST(sixty_four_processes_share_all_to_all, .needs = SIMULATOR, .modes = INTERCEPT_ON,
     .devices = DEVICES, .env = {"GPUMEM_IPC_TIMEOUT=30s"})
{
    static struct exchange exchange;
    struct peer ranks[RANKS];
    for (exchange.rank = 0; exchange.rank < RANKS; exchange.rank++) {
        ranks[exchange.rank] = peer_start(NULL);
        ON_PEER(ranks[exchange.rank], step_offer, &exchange);
    }
    for (exchange.rank = 0; exchange.rank < RANKS; exchange.rank++) {
        PEER_BEGIN(ranks[exchange.rank], step_read_all, &exchange);
    }
    for (int rank = 0; rank < RANKS; rank++) {
        PEER_WAIT(ranks[rank], &exchange);
        /* One socket to each peer, and one from it. */
        CHECK_LE(exchange.descriptors, 2 * RANKS + 20);
        CHECK_EQ(peer_stats(ranks[rank]).mappings_idle, RANKS - 1);
    }
    for (int rank = 0; rank < RANKS; rank++) {
        peer_finish(ranks[rank]);
    }
}

struct cost {
    long calls;
    long heap;
    long descriptors;
};

static void step_cost_so_far(void *state)
{
    *(struct cost *)state =
        (struct cost){(long)SIM(calls)(NULL), (long)heap_bytes(), lasting_descriptors()};
}

struct job {
    int buffers;
    int importers;
    struct cost exporter;
    struct cost importer;
};

/* Every importer receives every buffer. Driver calls are counted up to the last free. */
static void run_job(void *state)
{
    struct job *job = state;
    struct peer importers[job->importers];
    static struct share shares[1000];
    CHECK_LE(job->buffers, COUNT(shares));
    use_device(0);
    for (int i = 0; i < job->buffers; i++) {
        /* The free of a smaller buffer waits for its peers, and the calls that takes vary. */
        shares[i] = share_new(i % 2 ? NCCL : PLAIN, job->importers > 1 ? PAGE : 64, 1);
    }
    for (int peer = 0; peer < job->importers; peer++) {
        importers[peer] = peer_start(NULL);
        for (int i = 0; i < job->buffers; i++) {
            ON_PEER(importers[peer], step_receive, &shares[i]);
        }
    }
    step_cost_so_far(&job->exporter);
    ON_PEER(importers[0], step_cost_so_far, &job->importer);
    for (int i = 0; i < job->buffers; i++) {
        step_free(&shares[i]);
    }
    CHECK_OK(gpumem_trim());
    /* A small buffer stays in the registry, and its last calls are to come, until its peers let go. */
    WAIT_UNTIL(stats().registry_entries == 0);
    job->exporter.calls = (long)SIM(calls)(NULL);
    for (int peer = 0; peer < job->importers; peer++) {
        peer_finish(importers[peer]);
    }
}

static struct job cost_of(int buffers, int importers)
{
    struct job job = {.buffers = buffers, .importers = importers};
    /* The block cache polls the driver as often as time allows, which would blur the count. */
    IN_NEW_PROCESS(LIST("GPUMEM_CACHE=off"), run_job, &job);
    printf("%4d buffers, %2d importers: exporter %ld calls, %ld bytes, %ld descriptors; "
           "importer %ld calls, %ld bytes, %ld descriptors\n",
           buffers, importers, job.exporter.calls, job.exporter.heap, job.exporter.descriptors,
           job.importer.calls, job.importer.heap, job.importer.descriptors);
    return job;
}

/* From 1 unit of work to 100 is 11 times as far as from 1 to 10. Tables double as they grow. */
static void expect_linear(struct cost one, struct cost ten, struct cost hundred)
{
    CHECK_LE(hundred.calls - one.calls, 13 * labs(ten.calls - one.calls) + 100);
    CHECK_LE(hundred.heap - one.heap, 2 * 11 * labs(ten.heap - one.heap) + (long)MIB);
}

TEST(cost_grows_no_faster_than_the_buffers, .needs = SIMULATOR)
{
    struct job one = cost_of(10, 1);
    struct job ten = cost_of(100, 1);
    struct job hundred = cost_of(1000, 1);
    expect_linear(one.exporter, ten.exporter, hundred.exporter);
    expect_linear(one.importer, ten.importer, hundred.importer);
    CHECK_LE(hundred.exporter.descriptors, one.exporter.descriptors + 1);
    CHECK_LE(hundred.importer.descriptors, one.importer.descriptors + 1);
}

TEST(cost_grows_no_faster_than_the_peers, .needs = SIMULATOR, .modes = INTERCEPT_ON)
{
    enum { BUFFERS = 10, USUAL = 4, MORE = 9 * USUAL };
    struct job usual = cost_of(BUFFERS, USUAL);
    struct job tenfold = cost_of(BUFFERS, USUAL + MORE);
    long for_each_peer = usual.exporter.calls - cost_of(BUFFERS, USUAL - 1).exporter.calls;
    CHECK_LE(tenfold.exporter.calls - usual.exporter.calls, MORE * for_each_peer);
    CHECK_LE(tenfold.exporter.heap - usual.exporter.heap, MORE * KIB);
    /* For each peer, gpumem's socket and the harness's. */
    CHECK_LE(tenfold.exporter.descriptors - usual.exporter.descriptors, MORE * 2 + 1);
    CHECK_EQ(tenfold.importer.calls, usual.importer.calls);
}

#define ALLOCATIONS ((size_t)rounds(20000, 100000))

static void allocate_many(void *state)
{
    use_device(0);
    start_mpl();
    size_t before = heap_bytes();
    for (size_t i = 0; i < ALLOCATIONS; i++) {
        char *ptr = cuda_alloc(KIB);
        CHECK_BOUNDS(ptr + 1, ptr, KIB);
    }
    *(size_t *)state = heap_bytes() - before;
    CHECK(!intercept_mode() || stats().registry_entries >= ALLOCATIONS);
}

TEST(the_registry_takes_at_most_256_bytes_for_each_allocation, .needs = SIMULATOR,
     .modes = INTERCEPT_ON)
{
    size_t with_registry = 0;
    size_t driver_alone = 0;
    allocate_many(&with_registry);
    IN_NEW_PROCESS(LIST("GPUMEM_INTERCEPT=off"), allocate_many, &driver_alone);
    printf("%zu bytes for each allocation\n", (with_registry - driver_alone) / ALLOCATIONS);
    CHECK_LE(with_registry - driver_alone, 256 * ALLOCATIONS);
}
