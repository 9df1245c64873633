/* GPUMEM_* settings and the log. Parsing is the same on every back end. */
#include "support.h"

struct outcome {
    size_t cached_bytes;
    int log_lines;
    char log[1024];
};

static void cache_four_pages(void *state)
{
    struct outcome *outcome = state;
    char *blocks[4];
    for (size_t i = 0; i < COUNT(blocks); i++) {
        blocks[i] = nccl_alloc(PAGE);
    }
    for (size_t i = 0; i < COUNT(blocks); i++) {
        CHECK_OK(ncclMemFree(blocks[i]));
        wait_until_clean();
    }
    outcome->cached_bytes = stats().cached_bytes;
    outcome->log_lines = log_read(outcome->log, sizeof outcome->log);
}

static struct outcome outcome_of(const char *setting)
{
    struct outcome outcome = {0};
    doing("%s", setting);
    IN_NEW_PROCESS(LIST(setting), cache_four_pages, &outcome);
    return outcome;
}

TEST(settings_accept_what_people_type, .needs = SIMULATOR, .modes = INTERCEPT_ON, .keeps_all = true)
{
    static const struct {
        const char *setting;
        size_t cached_pages;
    } spellings[] = {
        {"GPUMEM_CACHE=ON", 4},
        {"GPUMEM_CACHE=true", 4},
        {"GPUMEM_CACHE= 1 ", 4},
        {"GPUMEM_CACHE=Yes", 4},
        {"GPUMEM_CACHE=", 4},
        {"GPUMEM_CACHE=OFF", 0},
        {"GPUMEM_CACHE=False", 0},
        {"GPUMEM_CACHE=0", 0},
        {"GPUMEM_CACHE= no\t", 0},
        {"GPUMEM_CACHE_MAX=4G", 4},
        {"GPUMEM_CACHE_MAX=4 GiB", 4},
        {"GPUMEM_CACHE_MAX=4M", 2},
        {"GPUMEM_CACHE_MAX= 4 mib ", 2},
        {"GPUMEM_CACHE_MAX=6MB", 3},
        {"GPUMEM_CACHE_MAX=2048k", 1},
        {"GPUMEM_CACHE_MAX=4194303", 1},
        {"GPUMEM_CACHE_MAX=0.5G", 4},
        {"GPUMEM_CACHE_MAX=0", 0},
        {"GPUMEM_CACHE_IDLE=1m", 4},
        {"GPUMEM_CACHE_IDLE=60 s", 4},
        {"GPUMEM_CACHE_IDLE=60", 4},
        {"GPUMEM_IPC_TIMEOUT=200ms", 4},
        {"GPUMEM_IPC_CACHE_MAX= 16", 4},
        {"GPUMEM_POOL_TIMEOUT=0", 4},
        {"GPUMEM_LOG= WARN ", 4},
    };
    for (size_t i = 0; i < COUNT(spellings); i++) {
        struct outcome outcome = outcome_of(spellings[i].setting);
        CHECK_EQ(outcome.log_lines, 0);
        CHECK_EQ(outcome.cached_bytes, spellings[i].cached_pages * PAGE);
    }
}

TEST(a_bad_value_gives_one_warning_and_the_default, .needs = SIMULATOR, .modes = INTERCEPT_ON,
     .keeps_all = true)
{
    static const char *const mistakes[][2] = {
        {"GPUMEM_CACHE", "maybe"},
        {"GPUMEM_CACHE_MAX", "lots"},
        {"GPUMEM_CACHE_MAX", "-1"},
        {"GPUMEM_CACHE_MAX", "4 parsecs"},
        {"GPUMEM_CACHE_MAX", "99999999999999999999T"},
        {"GPUMEM_CACHE_IDLE", "soon"},
        {"GPUMEM_CACHE_IDLE", "1e999"},
        {"GPUMEM_ZERO", "2"},
        {"GPUMEM_PEER_ACCESS", "%s%n"},
        {"GPUMEM_INTERCEPT", "of"},
        {"GPUMEM_IPC_CACHE_MAX", "many"},
        {"GPUMEM_IPC_TIMEOUT", "-5s"},
        {"GPUMEM_POOL_TIMEOUT", "a while"},
        {"GPUMEM_LOG", "loud"},
    };
    for (size_t i = 0; i < COUNT(mistakes); i++) {
        struct outcome outcome = outcome_of(format_text("%s=%s", mistakes[i][0], mistakes[i][1]));
        CHECK_EQ(outcome.log_lines, 1);
        CHECK_CONTAINS(outcome.log, "] warning: ");
        CHECK_CONTAINS(outcome.log, mistakes[i][0]);
        CHECK_CONTAINS(outcome.log, mistakes[i][1]);
        CHECK_EQ(outcome.cached_bytes, 4 * PAGE);
    }
    /* A value cannot forge a log line, nor need it be UTF-8. */
    CHECK_EQ(outcome_of("GPUMEM_ZERO=x\ngpumem[rank 0] error: forged").log_lines, 1);
    CHECK_EQ(outcome_of("GPUMEM_ZERO=\xff\xfe").log_lines, 1);
}

static void make_one_error(void *state)
{
    struct outcome *outcome = state;
    CHECK_EQ(ncclMemAlloc(NULL, 1), NCCL_CUDA_ERROR);
    CHECK_CONTAINS(gpumem_last_error(), "null");
    outcome->log_lines = log_read(outcome->log, sizeof outcome->log);
}

TEST(the_log_names_the_rank_and_keeps_to_its_level, .needs = SIMULATOR, .modes = INTERCEPT_ON)
{
    static const char *const rank_variables[] = {"PMI_RANK", "PMIX_RANK", "OMPI_COMM_WORLD_RANK",
                                                 "SLURM_PROCID", "RANK"};
    struct outcome outcome = {0};
    for (size_t i = 0; i < COUNT(rank_variables); i++) {
        doing("%s", rank_variables[i]);
        IN_NEW_PROCESS(LIST(format_text("%s=3", rank_variables[i])), make_one_error, &outcome);
        CHECK_CONTAINS(outcome.log, "gpumem[rank 3] error: ");
    }
    make_one_error(&outcome);
    CHECK_CONTAINS(outcome.log, format_text("gpumem[pid %d] error: ", getpid()));

    IN_NEW_PROCESS(LIST("GPUMEM_LOG=off"), make_one_error, &outcome);
    CHECK_EQ(outcome.log_lines, 0);
    IN_NEW_PROCESS(LIST("GPUMEM_LOG=error", "GPUMEM_ZERO=bad"), make_one_error, &outcome);
    CHECK_EQ(outcome.log_lines, 1);
    outcome = outcome_of("GPUMEM_LOG=info");
    CHECK_CONTAINS(outcome.log, "] info: ");
    CHECK_CONTAINS(outcome.log, "fabric");
}
