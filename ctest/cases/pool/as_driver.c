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

/* gpumem steps back to the driver's pool sooner where the MPI can send that pool's memory. */
enum way { STOCK, POOL_ON, UNDER_MPICH, ON_UNDER_MPICH };

static const char *const *settings_for(enum way way)
{
    static const char *settings[3];
    const char *core = path_of("libgpumem.so.1");
    settings[0] = way == STOCK     ? NULL
                  : way == POOL_ON ? format_text("LD_PRELOAD=%s", core)
                                   : format_text("LD_PRELOAD=%s %s %s", path_of("libgpumem-preload.so"), core,
                                                 fixture("libmpi-4.0.so"));
    settings[1] = way == UNDER_MPICH ? "GPUMEM_MALLOC_CACHE=off" : "GPUMEM_POOL=on";
    return settings;
}

/* The most that the default pool reserved in the last run. */
static size_t most_reserved;

/* Gives the number of allocations that gpumem served. */
static long transcribe(const char *const *argv, const char *const *env)
{
    int status = run_program(argv, env, served, sizeof served);
    char *end = strstr(served, "\nend\n");
    if (status != 0 || end == NULL) {
        FAIL("the program ended with %d after\n%.3000s", status, served);
    }
    long count = 0;
    CHECK_LE(1, sscanf(end, "\nend\n%zu reserved\n%ld served", &most_reserved, &count));
    end[strlen("\nend\n")] = 0;
    return count;
}

/* Gives how much more gpumem has reserved than the driver, at most. */
static size_t compare_up_to(enum way last, const char *const *argv)
{
    doing("%s under the driver's pool", argv[1]);
    transcribe(argv, NULL);
    strcpy(stock, served);
    size_t stock_reserved = most_reserved, most = stock_reserved;
    for (enum way way = POOL_ON; way <= last; way++) {
        doing("%s under gpumem's pool, in way %d", argv[1], way);
        CHECK_LE(1, transcribe(argv, settings_for(way)));
        most = most_reserved > most ? most_reserved : most;
        size_t line = 0;
        for (size_t at = 0; stock[at] != 0; at++) {
            if (stock[at] != served[at]) {
                FAIL("the driver gave\n%.400s\nand gpumem\n%.400s", stock + line, served + line);
            }
            line = stock[at] == '\n' ? at + 1 : line;
        }
    }
    return most - stock_reserved;
}

#define SCENE(id, name, ...)                                                    \
    CASE(id##_as_the_drivers, ##__VA_ARGS__)                                    \
    {                                                                           \
        compare_up_to(ON_UNDER_MPICH, LIST(fixture("pool-transcript"), name)); \
    }

SCENE(errors_are, "errors")
SCENE(counters_are, "counters")
SCENE(thresholds_and_trims_are, "thresholds")
SCENE(free_memory_is, "free_memory", .exclusive = true)
SCENE(frees_on_other_streams_are, "streams")
SCENE(events_between_streams_are, "pipeline")
SCENE(loops_behind_held_work_are, "loops")
SCENE(captures_are, "captures")
SCENE(created_pools_are, "pools")
/* Resets are slow on a GPU while other cases are creating contexts. */
SCENE(resets_are, "resets", .timeout = 180)
SCENE(other_contexts_are, "contexts")
SCENE(calls_beside_a_waiting_free_are, "beside_a_free", .env = {"GPUMEM_POOL_TIMEOUT=0.2s"})
SCENE(trims_beside_held_queues_are, "beside_held_queues")
SCENE(peer_access_is, "peers", .devices = 2)

static void compare_random(const char *kind, uint64_t stream)
{
    const char *seed = format_text("%lu", random_start(stream));
    const char *steps = format_text("%ld", rounds(2000, 100000));
    /* The bound is what the scene's blocks take when all are live, and one step of the driver's pool. */
    CHECK_LE(compare_up_to(UNDER_MPICH, LIST(fixture("pool-transcript"), kind, seed, steps)), 128 * MIB);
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

static void check_full_device(enum way way, const char *const *argv)
{
    /* The scenes are true of a real driver's pool, which splits and joins blocks as the simulator's does not. */
    for (int is_stock = !on_simulator(); is_stock >= 0; is_stock--) {
        doing("%s in way %d", argv[1], is_stock ? STOCK : way);
        transcribe(argv, is_stock ? NULL : settings_for(way));
        CHECK_CONTAINS(served, ": 1\n");
        if (strstr(served, ": 0\n") != NULL) {
            FAIL("a line is false in\n%s", served);
        }
    }
}

#define ON_A_FULL_DEVICE(id, ...) CASE(id, .exclusive = true, .env = {"GPUMEM_POOL_TIMEOUT=1h"}, ##__VA_ARGS__)
#define IN_EACH_WAY(way) for (enum way way = POOL_ON; way <= ON_UNDER_MPICH; way++)

ON_A_FULL_DEVICE(a_full_device_is_shared_by_waiting_in_stream_order)
{
    IN_EACH_WAY(way) {
        check_full_device(way, LIST(fixture("pool-transcript"), "other_streams_memory"));
    }
}

ON_A_FULL_DEVICE(blocks_that_stay_leave_the_room_that_the_driver_leaves)
{
    check_full_device(POOL_ON, LIST(fixture("pool-transcript"), "survivors"));
    check_full_device(UNDER_MPICH, LIST(fixture("pool-transcript"), "survivors"));
}

ON_A_FULL_DEVICE(a_full_device_waits_for_no_work_where_the_driver_needs_none)
{
    check_full_device(POOL_ON, LIST(fixture("pool-transcript"), "held_work"));
}

ON_A_FULL_DEVICE(what_the_driver_joins_is_served_once_the_work_has_ended)
{
    check_full_device(ON_UNDER_MPICH, LIST(fixture("pool-transcript"), "running_work"));
}

ON_A_FULL_DEVICE(random_sizes_leave_the_room_that_the_driver_leaves)
{
    const char *seed = format_text("%lu", random_start(3));
    IN_EACH_WAY(way) {
        check_full_device(way, LIST(fixture("pool-transcript"), "sizes", seed, "60", "16"));
        /* With the host ahead, the simulator's own pool runs out of memory that a driver's would join. */
        if (!on_simulator() || way == ON_UNDER_MPICH) {
            check_full_device(way, LIST(fixture("pool-transcript"), "sizes_ahead", seed, "10", "200"));
        }
    }
}

ON_A_FULL_DEVICE(changing_sizes_are_served_under_work_that_does_not_end)
{
    check_full_device(POOL_ON, LIST(fixture("pool-transcript"), "changing_sizes_under_held_work"));
}

CASE(a_wait_for_endless_work_ends_with_one_warning, .exclusive = true, .env = {"GPUMEM_POOL_TIMEOUT=0.2s"})
{
    transcribe(LIST(fixture("pool-transcript"), "endless_work"), settings_for(ON_UNDER_MPICH));
    CHECK_CONTAINS(served, "(hold, stream): 0\n");
    const char *warning = strstr(served, "GPUMEM_POOL_TIMEOUT (200ms)");
    CHECK(warning != NULL && strstr(warning, "warning") == NULL);
}

CASE(auto_serves_under_the_cache_or_for_an_mpi_that_needs_it, .needs = SIMULATOR)
{
    const char *const *argv = LIST(fixture("pool-transcript"), "counters");
    const char *core = path_of("libgpumem.so.1"), *no_cache = "GPUMEM_MALLOC_CACHE=off";
    const char *no_mpi = format_text("LD_PRELOAD=%s %s", path_of("libgpumem-preload.so"), core);
    const char *mpich = format_text("%s %s", no_mpi, fixture("libmpi-4.0.so"));
    CHECK_LE(1, transcribe(argv, LIST(mpich, no_cache, "GPUMEM_POOL= 'Auto' ")));
    CHECK_EQ(transcribe(argv, LIST(mpich, "GPUMEM_POOL=off")), 0);
    CHECK_EQ(transcribe(argv, LIST(mpich, "GPUMEM_POOL=on", "GPUMEM_INTERCEPT=off")), 0);
    CHECK_EQ(transcribe(argv, LIST(no_mpi)), 0);
    CHECK_EQ(transcribe(argv, LIST(format_text("LD_PRELOAD=%s %s", core, fixture("libmpi-4.0.so")))), 0);
    const char *others[] = {"libmpi-open.so", "libucp-1.22.so", "libmpi-9.0.so"};
    for (size_t i = 0; i < COUNT(others); i++) {
        doing("%s", others[i]);
        const char *other = format_text("%s %s", no_mpi, fixture(others[i]));
        const char *rank = "OMPI_COMM_WORLD_LOCAL_RANK=0", *ranks = "OMPI_COMM_WORLD_LOCAL_SIZE=1";
        CHECK_LE(1, transcribe(argv, LIST(other, rank, ranks)));
        CHECK_EQ(transcribe(argv, LIST(other, rank, ranks, no_cache)), 0);
        /* Without a launcher, nothing shows that the receivers run gpumem. */
        CHECK_EQ(transcribe(argv, LIST(other)), 0);
    }
}
