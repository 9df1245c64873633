/* The other process dies or stops at each step of sharing. */
#include "support.h"

#include <signal.h>

/* A dead peer must be noticed without this timeout, which outlasts the case. */
#define NEVER_TIME_OUT "GPUMEM_IPC_TIMEOUT=1h"

static struct share page_of(struct peer exporter, enum kind kind, uint32_t seed)
{
    struct share share = made_by(exporter, kind, PAGE, seed);
    share.status = GPUMEM_ERR_PEER;
    return share;
}

/* A handle of a dead exporter is refused as dead or, once its mapping has gone, as stale. */
static void expect_refusal(const struct share *share)
{
    void *base;
    int status = gpumem_ipc_map(&share->handle, 0, 0, &base, NULL);
    CHECK(status == GPUMEM_ERR_PEER || status == GPUMEM_ERR_STALE_HANDLE);
    CHECK_LOGGED("error", "");
}

static struct usage usage_after_a_first_import(void)
{
    struct peer exporter = peer_start(NULL);
    struct share share = page_of(exporter, NCCL, 1);
    step_receive(&share);
    peer_finish(exporter);
    WAIT_UNTIL(stats().mappings_idle == 0);
    return usage_now();
}

static void kill_exporter_with_buffers_at_every_step(void)
{
    struct share unopened[EXPORTABLE_KINDS];
    struct share in_use[EXPORTABLE_KINDS];
    struct share idle[EXPORTABLE_KINDS];
    struct peer exporter = peer_start(NULL);
    for (enum kind kind = 0; kind < EXPORTABLE_KINDS; kind++) {
        unopened[kind] = page_of(exporter, kind, 1);
        in_use[kind] = page_of(exporter, kind, 2);
        idle[kind] = page_of(exporter, kind, 3);
        step_map(&in_use[kind]);
        step_receive(&idle[kind]);
    }
    peer_kill(exporter);
    WAIT_UNTIL(stats().mappings_idle == 0);
    for (enum kind kind = 0; kind < EXPORTABLE_KINDS; kind++) {
        doing("%s memory", kind_name(kind));
        step_refused(&unopened[kind]);
        expect_refusal(&idle[kind]);
        expect_refusal(&in_use[kind]);
        /* CUDA keeps only VMM memory alive beyond its exporter. */
        if (kind == NCCL || kind == VMM) {
            step_check(&in_use[kind]);
        }
        step_unmap(&in_use[kind]);
    }
    CHECK_EQ(stats().mappings_in_use + stats().mappings_idle, 0);
}

TEST(the_exporter_dies_with_buffers_at_every_step, .modes = INTERCEPT_ON, .env = {NEVER_TIME_OUT})
{
    skip_if_emulated("robust futexes, by which a death shows");
    struct usage before = usage_after_a_first_import();
    kill_exporter_with_buffers_at_every_step();
    if (on_simulator()) {
        CHECK_NO_LEAKS(before);
    }
}

/* After this, a map soon gets as far as its request. */
static void step_start_cuda(void *unused)
{
    (void)unused;
    use_device(0);
}

TEST(the_exporter_dies_in_mid_request, .needs = SIMULATOR, .env = {NEVER_TIME_OUT})
{
    struct peer importer = peer_start(NULL);
    for (int connected = 0; connected < 2; connected++) {
        struct peer exporter = peer_start(NULL);
        struct share share = page_of(exporter, NCCL, 1);
        if (connected) {
            ON_PEER(importer, step_receive, &share);
            share = page_of(exporter, NCCL, 2);
        }
        ON_PEER(importer, step_start_cuda, &share);
        peer_stop(exporter);
        PEER_BEGIN(importer, step_refused, &share);
        sleep_ms((unsigned)patience(100));
        peer_kill(exporter);
        PEER_WAIT(importer, &share);
    }
    peer_finish(importer);
}

static void step_fork_a_sleeper(void *state)
{
    pid_t child = fork();
    CHECK(child >= 0);
    if (child == 0) {
        sleep_ms(30000);
        _exit(EXIT_SUCCESS);
    }
    *(pid_t *)state = child;
}

TEST(a_forked_child_does_not_hide_the_exporters_death, .needs = SIMULATOR, .modes = INTERCEPT_ON,
     .env = {NEVER_TIME_OUT})
{
    skip_if_emulated("robust futexes, by which a death shows");
    pid_t child = 0;
    struct peer exporter = peer_start(NULL);
    struct share idle = page_of(exporter, NCCL, 1);
    struct share unopened = page_of(exporter, NCCL, 2);
    step_receive(&idle);
    ON_PEER(exporter, step_fork_a_sleeper, &child);
    peer_kill(exporter);
    WAIT_UNTIL(stats().mappings_idle == 0);
    step_refused(&unopened);
    CHECK_OK(kill(child, SIGKILL));
}

static void step_time_out_soon(void *state)
{
    step_refused(state);
    CHECK_CONTAINS(gpumem_last_error(), "GPUMEM_IPC_TIMEOUT");
}

TEST(a_stopped_exporter_times_out_and_then_recovers, .needs = SIMULATOR, .modes = INTERCEPT_ON)
{
    struct peer importer = peer_start(LIST(format_text("GPUMEM_IPC_TIMEOUT=%.1fs", patience(0.7))));
    struct peer exporter = peer_start(NULL);
    struct peer healthy = peer_start(NULL);
    struct share first = page_of(exporter, NCCL, 1);
    struct share second = page_of(exporter, NCCL, 2);
    struct share third = page_of(exporter, VMM, 3);
    struct share elsewhere = page_of(healthy, NCCL, 4);

    doing("before the first map");
    peer_stop(exporter);
    ON_PEER(importer, step_time_out_soon, &first);
    ON_PEER(importer, step_receive, &elsewhere);
    peer_resume(exporter);
    ON_PEER(importer, step_map, &first);

    doing("with a mapping in use");
    peer_stop(exporter);
    ON_PEER(importer, step_time_out_soon, &second);
    ON_PEER(importer, step_check, &first);
    ON_PEER(importer, step_unmap, &first);
    ON_PEER(importer, step_receive, &first);
    ON_PEER(importer, step_trim, &first);

    doing("the late reply must not answer the next request");
    peer_resume(exporter);
    ON_PEER(importer, step_receive, &third);
    ON_PEER(importer, step_receive, &second);
    peer_finish(importer);
    peer_finish(exporter);
    peer_finish(healthy);
}

enum step { REQUEST_SENT, MAPPED, UNMAPPED, STEPS };

static void halt_importer(struct peer exporter, struct peer witness, enum step step, bool die)
{
    struct peer importer = peer_start(NULL);
    struct share share = page_of(exporter, NCCL, 1);
    if (step == REQUEST_SENT) {
        ON_PEER(importer, step_start_cuda, &share);
        peer_stop(exporter);
        PEER_BEGIN(importer, step_map, &share);
        sleep_ms((unsigned)patience(100));
    } else {
        ON_PEER(importer, step == MAPPED ? step_map : step_receive, &share);
    }
    (die ? peer_kill : peer_stop)(importer);
    peer_resume(exporter);

    /* The exporter goes on freeing, allocating and serving. */
    struct share copy = share;
    ON_PEER(witness, step_receive, &copy);
    ON_PEER(exporter, step_free, &share);
    for (uint32_t seed = 2; seed < 5; seed++) {
        struct share next = page_of(exporter, NCCL, seed);
        ON_PEER(witness, step_receive, &next);
        ON_PEER(exporter, step_free, &next);
        ON_PEER(exporter, step_trim, &next);
    }
    if (!die && step != REQUEST_SENT) {
        peer_resume(importer);
        if (step == MAPPED) {
            ON_PEER(importer, step_check, &share);
        }
        share.status = GPUMEM_ERR_STALE_HANDLE;
        ON_PEER(importer, step_refused, &share);
    }
    if (!die) {
        peer_kill(importer);
    }
}

TEST(the_importer_dies_or_stops_at_every_step, .needs = SIMULATOR, .env = {NEVER_TIME_OUT})
{
    struct peer exporter = peer_start(NULL);
    struct peer witness = peer_start(NULL);
    struct usage before = {0};
    struct share kept = page_of(exporter, NCCL, 9);
    ON_PEER(witness, step_receive, &kept);
    ON_PEER(exporter, step_count_usage, &before);
    for (int round = 0; round < 2 * STEPS; round++) {
        doing("step %d, %s", round / 2, round % 2 ? "killed" : "stopped");
        halt_importer(exporter, witness, (enum step)(round / 2), round % 2);
        ON_PEER(exporter, step_expect_no_leaks, &before);
    }
    peer_finish(exporter);
    peer_finish(witness);
}

TEST(a_stopped_importer_never_blocks_the_exporters_frees, .needs = SIMULATOR, .modes = INTERCEPT_ON,
     .env = {NEVER_TIME_OUT})
{
    /* More notices than a socket's buffer holds. */
    static struct share shares[1000];
    struct peer importer = peer_start(NULL);
    for (size_t i = 0; i < COUNT(shares); i++) {
        shares[i] = share_new(PLAIN, 64, 1);
        ON_PEER(importer, step_receive, &shares[i]);
    }
    peer_stop(importer);
    for (size_t i = 0; i < COUNT(shares); i++) {
        step_free(&shares[i]);
    }
    peer_resume(importer);
    WAIT_UNTIL(peer_stats(importer).mappings_idle == 0);
    peer_finish(importer);
}

TEST(a_reused_process_id_inherits_no_handles, .needs = SIMULATOR, .env = {NEVER_TIME_OUT})
{
    skip_if_emulated("robust futexes, by which a death shows");
    struct peer exporter = peer_start(NULL);
    struct share idle = page_of(exporter, NCCL, 1);
    struct share unopened = page_of(exporter, NCCL, 2);
    step_receive(&idle);
    peer_replace(exporter);
    struct share successors[] = {page_of(exporter, NCCL, 3), page_of(exporter, NCCL, 4)};
    step_receive(&successors[0]);
    step_receive(&successors[1]);
    WAIT_UNTIL(stats().mappings_idle == 2);
    expect_refusal(&idle);
    expect_refusal(&unopened);
    peer_finish(exporter);
}

static struct share storm[EXPORTABLE_KINDS];
static struct peer victim;
static unsigned delay_us;

static void map_or_kill(int index)
{
    if (index == EXPORTABLE_KINDS) {
        usleep(delay_us);
        peer_kill(victim);
        return;
    }
    for (void *base; gpumem_ipc_map(&storm[index].handle, 0, 0, &base, NULL) == GPUMEM_SUCCESS;) {
        CHECK_OK(gpumem_ipc_unmap(base));
    }
}

TEST(the_exporter_dies_at_a_random_moment, .needs = SIMULATOR, .modes = INTERCEPT_ON,
     .env = {NEVER_TIME_OUT, "GPUMEM_IPC_CACHE_MAX=0", "GPUMEM_LOG=off"})
{
    uint64_t chance = random_start(0);
    struct usage before = usage_after_a_first_import();
    for (long round = 0; round < rounds(10, 500); round++) {
        victim = peer_start(NULL);
        for (enum kind kind = 0; kind < EXPORTABLE_KINDS; kind++) {
            storm[kind] = page_of(victim, kind, 1);
        }
        delay_us = (unsigned)random_below(&chance, 5000);
        run_threads(EXPORTABLE_KINDS + 1, map_or_kill);
        CHECK_NO_LEAKS(before);
    }
}
