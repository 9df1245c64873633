/* One program prints the same under the driver's pool and under gpumem's. */
#include "support.h"

#include <dlfcn.h>
#include <link.h>

#define CASE(id, ...) TEST(id, .modes = INTERCEPT_ON, ##__VA_ARGS__)

static char stock[256 * KIB];
static char served[256 * KIB];

static const char *path_of(const char *library)
{
    struct link_map *map;
    CHECK_OK(dlinfo(dlopen(library, RTLD_LAZY), RTLD_DI_LINKMAP, &map));
    return realpath(map->l_name, NULL);
}

static const char *preloading_core(void)
{
    return format_text("LD_PRELOAD=%s", path_of("libgpumem.so.1"));
}

/* Gives the number of allocations that gpumem served. */
static long transcribe(const char *const *argv, const char *const *env)
{
    int status = run_program(argv, env, served, sizeof served);
    char *end = strstr(served, "\nend\n");
    if (status != 0 || end == NULL) {
        FAIL("the program ended with %d after\n%.3000s", status, served);
    }
    long count = atol(end + strlen("\nend\n"));
    end[strlen("\nend\n")] = 0;
    return count;
}

static void compare(const char *const *argv)
{
    doing("%s under the driver's pool", argv[1]);
    transcribe(argv, NULL);
    strcpy(stock, served);
    doing("%s under gpumem's pool", argv[1]);
    CHECK_LE(1, transcribe(argv, LIST(preloading_core(), "GPUMEM_POOL=on")));
    size_t line = 0;
    for (size_t at = 0; stock[at] != 0; at++) {
        if (stock[at] != served[at]) {
            FAIL("the driver gave\n%.400s\nand gpumem\n%.400s", stock + line, served + line);
        }
        line = stock[at] == '\n' ? at + 1 : line;
    }
}

#define SCENE(id, name, ...)                             \
    CASE(id##_as_the_drivers, ##__VA_ARGS__)             \
    {                                                    \
        compare(LIST(fixture("pool-transcript"), name)); \
    }

SCENE(errors_are, "errors")
SCENE(counters_are, "counters")
SCENE(thresholds_and_trims_are, "thresholds")
SCENE(frees_on_other_streams_are, "streams")
SCENE(captures_are, "captures")
SCENE(created_pools_are, "pools")
SCENE(resets_are, "resets")
SCENE(other_contexts_are, "contexts")
SCENE(peer_access_is, "peers", .devices = 2)

static void compare_random(const char *kind, uint64_t stream)
{
    const char *seed = format_text("%lu", random_start(stream));
    compare(LIST(fixture("pool-transcript"), kind, seed, format_text("%ld", rounds(2000, 100000))));
    CHECK_CONTAINS(served, "wrong_words: 0\n");
}

CASE(random_work_is_never_disturbed)
{
    compare_random("events", 1);
}

CASE(random_work_may_rely_on_the_legacy_streams_turns)
{
    compare_random("turns", 2);
}

/* The simulator's own pool reuses nothing that work is still using, so only a GPU has the stock run. */
static void check_full_device(const char *const *argv)
{
    if (on_simulator()) {
        transcribe(argv, LIST(preloading_core(), "GPUMEM_POOL=on"));
    } else {
        compare(argv);
    }
    CHECK_CONTAINS(served, ": 1\n");
    if (strstr(served, ": 0\n") != NULL) {
        FAIL("a line is false in\n%s", served);
    }
}

#define ON_A_FULL_DEVICE(id, ...) CASE(id, .exclusive = true, ##__VA_ARGS__)

ON_A_FULL_DEVICE(a_full_device_is_shared_by_waiting_in_stream_order)
{
    check_full_device(LIST(fixture("pool-transcript"), "other_streams_memory"));
}

ON_A_FULL_DEVICE(blocks_that_stay_do_not_keep_larger_chunks)
{
    check_full_device(LIST(fixture("pool-transcript"), "survivors"));
}

ON_A_FULL_DEVICE(a_full_device_waits_for_no_work_where_the_driver_needs_none,
                 .env = {"GPUMEM_POOL_TIMEOUT=1h"})
{
    check_full_device(LIST(fixture("pool-transcript"), "held_work"));
}

ON_A_FULL_DEVICE(what_the_driver_joins_is_served_once_the_work_has_ended)
{
    check_full_device(LIST(fixture("pool-transcript"), "running_work"));
}

ON_A_FULL_DEVICE(random_sizes_leave_the_room_that_the_driver_leaves)
{
    const char *seed = format_text("%lu", random_start(3));
    check_full_device(LIST(fixture("pool-transcript"), "sizes", seed, "250", "8"));
    check_full_device(LIST(fixture("pool-transcript"), "sizes", seed, "25", "400"));
}

ON_A_FULL_DEVICE(random_sizes_leave_that_room_with_the_host_ahead_of_the_gpu)
{
    const char *seed = format_text("%lu", random_start(4));
    check_full_device(LIST(fixture("pool-transcript"), "sizes_ahead", seed, "50", "400"));
}

ON_A_FULL_DEVICE(changing_sizes_are_served_under_work_that_does_not_end,
                 .env = {"GPUMEM_POOL_TIMEOUT=1h"})
{
    check_full_device(LIST(fixture("pool-transcript"), "changing_sizes_under_held_work"));
}

ON_A_FULL_DEVICE(a_wait_for_endless_work_ends_with_one_warning)
{
    transcribe(LIST(fixture("pool-transcript"), "endless_work"),
               LIST(preloading_core(), "GPUMEM_POOL=on", "GPUMEM_POOL_TIMEOUT=2s"));
    CHECK_CONTAINS(served, "(hold, stream): 0\n");
    CHECK_CONTAINS(served, "(work_a_while, stream): 1\n");
    const char *warning = strstr(served, "GPUMEM_POOL_TIMEOUT (2s)");
    CHECK(warning != NULL && strstr(warning, "warning") == NULL);
}

CASE(auto_needs_both_an_mpi_and_the_preload_library, .needs = SIMULATOR)
{
    const char *const *argv = LIST(fixture("pool-transcript"), "counters");
    const char *core = path_of("libgpumem.so.1"), *preload = path_of("libgpumem-preload.so");
    const char *mpi = format_text("%s/libmpi.so.12", scratch_dir());
    CHECK_OK(symlink(fixture("libucm-mock.so"), mpi));
    const char *all = format_text("LD_PRELOAD=%s %s %s", preload, core, mpi);
    const char *no_mpi = format_text("LD_PRELOAD=%s %s", preload, core);
    CHECK_LE(1, transcribe(argv, LIST(all)));
    CHECK_LE(1, transcribe(argv, LIST(all, "GPUMEM_POOL= 'Auto' ")));
    CHECK_EQ(transcribe(argv, LIST(all, "GPUMEM_POOL=off")), 0);
    CHECK_EQ(transcribe(argv, LIST(all, "GPUMEM_POOL=on", "GPUMEM_INTERCEPT=off")), 0);
    CHECK_EQ(transcribe(argv, LIST(no_mpi, "GPUMEM_POOL=auto")), 0);
    const char *no_preload = format_text("LD_PRELOAD=%s %s", core, mpi);
    CHECK_EQ(transcribe(argv, LIST(no_preload, "GPUMEM_POOL=auto")), 0);
}
