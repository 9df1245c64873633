/* How long an importer keeps its mappings. */
#include "support.h"

static void step_map_warm(void *state)
{
    struct share *share = state;
    void *base;
    uint64_t calls = on_simulator() ? SIM(calls)(NULL) : 0;
    CHECK_OK(gpumem_ipc_map(&share->handle, 0, 0, &base, NULL));
    CHECK_OK(gpumem_ipc_unmap(base));
    CHECK_EQ(base, share->mapped);
    if (on_simulator() && intercept_mode()) {
        CHECK_EQ(SIM(calls)(NULL), calls);
    }
}

TEST(an_unmapped_buffer_stays_mapped_for_the_next_message)
{
    struct peer peer = peer_start(NULL);
    use_device(0);
    for (enum kind kind = NCCL; kind <= VMM; kind++) {
        struct share share = share_new(kind, PAGE, 1 + kind);
        ON_PEER(peer, step_receive, &share);
        /* A warm map needs nothing of the exporter. */
        ON_PEER(peer, step_map_warm, &share);
    }
    gpumem_stats_t importer = peer_stats(peer);
    CHECK_EQ(importer.map_misses, 3);
    CHECK_EQ(importer.map_hits, 3);
    CHECK_EQ(importer.mappings_idle, 3);
    CHECK_EQ(importer.mappings_in_use, 0);
    peer_finish(peer);
}

TEST(the_cap_evicts_only_idle_mappings, .modes = INTERCEPT_ON, .env = {"GPUMEM_IPC_CACHE_MAX=2"})
{
    struct peer peer = peer_start(NULL);
    struct share shares[6];
    use_device(0);
    for (uint32_t i = 0; i < COUNT(shares); i++) {
        shares[i] = share_new(i % 2 ? NCCL : PLAIN, PAGE, i + 1);
        ON_PEER(peer, step_map, &shares[i]);
    }
    CHECK_EQ(peer_stats(peer).mappings_in_use, COUNT(shares));
    for (size_t done = 0; done < COUNT(shares); done++) {
        for (size_t i = done; i < COUNT(shares); i++) {
            ON_PEER(peer, step_check, &shares[i]);
        }
        ON_PEER(peer, step_unmap, &shares[done]);
        CHECK_LE(peer_stats(peer).mappings_idle, 2);
    }
    ON_PEER(peer, step_map_warm, &shares[COUNT(shares) - 1]);
    ON_PEER(peer, step_receive, &shares[0]);
    CHECK_EQ(peer_stats(peer).map_misses, COUNT(shares) + 1);
    peer_finish(peer);
}

/* A smaller change than this is the driver's own bookkeeping. */
#define LARGE (128 * MIB)

static struct share large_share(enum kind kind)
{
    struct buffer buffer = buffer_new(kind, LARGE);
    struct share share = {.kind = kind, .size = KIB, .seed = 1, .ptr = buffer.ptr};
    write_pattern(share.ptr, share.size, share.seed);
    CHECK_OK(gpumem_ipc_export(share.ptr, &share.handle));
    return share;
}

TEST(memory_returns_while_the_peer_is_idle, .exclusive = true, .modes = INTERCEPT_ON)
{
    struct peer peer = peer_start(NULL);
    use_device(0);
    struct share warm_up = share_new(NCCL, PAGE, 1);
    ON_PEER(peer, step_receive, &warm_up);
    size_t before = free_device_bytes();

    for (int round = 0; round < 6; round++) {
        struct share share = large_share((enum kind)(round / 2));
        share.flags = round % 2 ? GPUMEM_MAP_HELD : 0;
        doing("%s memory, flags %u", kind_name(share.kind), share.flags);
        ON_PEER(peer, share.flags == 0 ? step_receive : step_map, &share);
        CHECK_LE(free_device_bytes(), before - LARGE / 2);
        share.size = LARGE;
        step_free(&share);
        CHECK_OK(gpumem_trim());
        WAIT_UNTIL(free_device_bytes() > before - LARGE / 2);
        if (share.flags != 0) {
            ON_PEER(peer, step_unmap, &share);
        }
    }
    peer_finish(peer);
}

TEST(peers_let_go_when_a_block_ages_out_of_the_cache, .needs = SIMULATOR,
     .env = {"GPUMEM_CACHE_IDLE=50ms"}, .keeps_all = true)
{
    struct peer peer = peer_start(NULL);
    size_t before = free_device_bytes();
    struct share share = share_new(NCCL, PAGE, 1);
    ON_PEER(peer, step_receive, &share);
    step_free(&share);
    WAIT_UNTIL(stats().cached_bytes == 0 && free_device_bytes() == before);
    CHECK_EQ(peer_stats(peer).mappings_idle, 0);
    peer_finish(peer);
}

static void step_receive_without_importing(void *state)
{
    uint64_t maps = on_simulator() ? SIM(calls)("cuMemMap") : 0;
    step_receive(state);
    if (on_simulator()) {
        CHECK_EQ(SIM(calls)("cuMemMap"), maps);
    }
}

TEST(a_recycled_block_keeps_its_peers_mapping_unless_that_is_in_use, .modes = INTERCEPT_ON,
     .keeps_all = true)
{
    struct peer peer = peer_start(NULL);
    struct share old = share_new(NCCL, PAGE, 1);
    ON_PEER(peer, step_receive, &old);
    step_free(&old);
    old.status = GPUMEM_ERR_STALE_HANDLE;
    ON_PEER(peer, step_refused, &old);
    wait_until_clean();

    struct share new = share_new(NCCL, PAGE, 2);
    CHECK_EQ(new.ptr, old.ptr);
    ON_PEER(peer, step_receive_without_importing, &new);
    CHECK_EQ(new.mapped, old.mapped);
    ON_PEER(peer, step_refused, &old);

    doing("a peer that still uses the block must not reach its next owner");
    ON_PEER(peer, step_map, &new);
    step_free(&new);
    wait_until_clean();
    struct share next = share_new(NCCL, PAGE, 3);
    ON_PEER(peer, step_check, &new);
    new.seed = 4;
    ON_PEER(peer, step_write, &new);
    CHECK_PATTERN(next.ptr, PAGE, 3);
    ON_PEER(peer, step_unmap, &new);
    WAIT_UNTIL(peer_stats(peer).mappings_idle == 0);
    peer_finish(peer);
}

static void step_reset(void *unused)
{
    (void)unused;
    CHECK_OK(cudaDeviceReset());
}

TEST(no_mapping_or_handle_outlives_a_reset)
{
    struct peer peer = peer_start(NULL);
    struct share plain = share_new(PLAIN, PAGE, 1);
    struct share block = share_new(NCCL, PAGE, 2);
    for (int round = 0; round < 2; round++) {
        doing("the importer resets");
        ON_PEER(peer, step_receive, &plain);
        ON_PEER(peer, step_receive, &block);
        if (round == 0) {
            ON_PEER(peer, step_reset, &round);
        }
    }

    doing("the exporter resets");
    step_reset(NULL);
    use_device(0);
    struct share new = share_new(PLAIN, PAGE, 3);
    ON_PEER(peer, step_receive, &new);
    ON_PEER(peer, step_receive, &block);
    if (intercept_mode() || new.ptr == plain.ptr) {
        plain.status = GPUMEM_ERR_STALE_HANDLE;
        ON_PEER(peer, step_refused, &plain);
    }
    peer_finish(peer);
}

TEST(letting_go_of_a_mapping_leaves_a_capture_valid)
{
    struct peer exporter = peer_start(NULL);
    use_device(0);
    cudaStream_t stream = new_stream();
    for (enum kind kind = 0; kind < EXPORTABLE_KINDS; kind++) {
        cudaGraph_t graph;
        struct share share = {.kind = kind, .size = PAGE, .seed = 1};
        ON_PEER(exporter, step_create, &share);
        step_receive(&share);
        CHECK_OK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
        ON_PEER(exporter, step_free, &share);
        ON_PEER(exporter, step_trim, &share);
        sleep_ms(30);
        CHECK_OK(cudaStreamEndCapture(stream, &graph));
    }
    if (intercept_mode()) {
        WAIT_UNTIL(stats().mappings_idle == 0);
    }
    peer_finish(exporter);
}
