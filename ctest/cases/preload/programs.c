/* LD_PRELOAD under programs that know nothing of gpumem. */
#include "preload.h"

#include <dlfcn.h>
#include <link.h>

#define CACHED "9 hits, 1 misses"

static char output[64 * KIB];

static const char *path_of(const char *library)
{
    struct link_map *map;
    CHECK_OK(dlinfo(dlopen(library, RTLD_LAZY), RTLD_DI_LINKMAP, &map));
    return realpath(map->l_name, NULL);
}

static const char *preload(void)
{
    return format_text("LD_PRELOAD=%s", path_of("libgpumem-preload.so"));
}

/* NVIDIA's runtime does not start on the simulator. */
static const char *static_build(const char *name)
{
    return fixture(format_text("%s%s", name, on_simulator() ? "-sim" : ""));
}

static void check_output(const char *const *argv, const char *const *env, const char *expected)
{
    doing("%s %s", argv[0], argv[1] != NULL ? argv[1] : "");
    CHECK_OK(run_program(argv, env, output, sizeof output));
    CHECK_CONTAINS(output, expected);
    CHECK(strstr(output, "gpumem[") == NULL);
}

CASE(every_way_to_the_driver_is_cached)
{
    const char *const *env = LIST(preload());
    const char *host = fixture("preload-host");
    check_output(LIST(fixture("preload-runtime")), env, CACHED);
    check_output(LIST(static_build("preload-static")), env, CACHED);
    check_output(LIST(fixture("preload-driver")), env, CACHED);
    check_output(LIST(fixture("preload-driver-opened")), env, CACHED);
    check_output(LIST(host, fixture("libpreload-runtime-plugin.so")), env, CACHED);
    check_output(LIST(host, fixture("libpreload-driver-plugin.so")), env, CACHED);
}

static void run_behind(const char *tool)
{
    const char *const *env = LIST(format_text("LD_PRELOAD=%s %s", tool, path_of("libgpumem-preload.so")));
    check_output(LIST(fixture("preload-runtime")), env, CACHED);
    check_output(LIST(fixture("preload-driver")), env, CACHED);
    check_output(LIST(fixture("preload-driver-opened")), env, CACHED);
}

CASE(an_earlier_tool_may_wrap_dlsym_or_dlvsym)
{
    run_behind(fixture("libpreload-dlsym-tool.so"));
    run_behind(fixture("libpreload-dlvsym-tool.so"));
}

CASE(the_cache_is_off_unless_asked_for, .needs = SIMULATOR)
{
    const char *const *argv = LIST(fixture("preload-driver"));
    const char *core = format_text("LD_PRELOAD=%s", path_of("libgpumem.so.1"));
    check_output(argv, LIST(core), "0 hits, 0 misses");
    check_output(argv, LIST(preload(), "GPUMEM_MALLOC_CACHE=off"), "0 hits, 0 misses");
    check_output(argv, LIST(preload(), "GPUMEM_INTERCEPT=off", "GPUMEM_SHARE=off"),
                 "0 hits, 0 misses");
    check_output(argv, LIST(format_text("%s %s", core, path_of("libgpumem-preload.so"))), CACHED);
}

CASE(an_unknown_driver_gets_a_warning_and_no_cache, .needs = SIMULATOR)
{
    const char *const *env = LIST(preload(), "GPUMEM_SIM_STUBS=unknown");
    CHECK_OK(run_program(LIST(fixture("preload-driver")), env, output, sizeof output));
    CHECK_CONTAINS(output, "0 hits, 0 misses");
    CHECK_CONTAINS(output, "warning: not intercepting the driver");
}

CASE(a_program_without_cuda_runs_silently_and_never_loads_the_driver)
{
    skip_if_emulated("true and cat of its own architecture");
    CHECK_OK(run_program(LIST("/bin/true"), LIST(preload(), "LD_LIBRARY_PATH"), output, KIB));
    CHECK_EQ(strlen(output), 0);
    check_output(LIST("/bin/cat", "/proc/self/maps"), LIST(preload()), "libgpumem-preload.so");
    CHECK(strstr(output, "libcuda") == NULL);
    check_output(LIST("/bin/cat", "/proc/self/status"), LIST(preload()), "Threads:\t1\n");
}

CASE(a_child_forked_before_first_use_has_its_own_cache)
{
    const char *programs[] = {static_build("preload-static"), fixture("preload-driver")};
    for (size_t i = 0; i < COUNT(programs); i++) {
        check_output(LIST(programs[i], "fork"), LIST(preload()), "\n" CACHED);
        CHECK(strncmp(output, CACHED, strlen(CACHED)) == 0);
    }
}

CASE(frees_during_exit_end_as_stock)
{
    const char *programs[] = {fixture("preload-runtime"), static_build("preload-static"),
                              fixture("preload-driver")};
    for (size_t i = 0; i < COUNT(programs); i++) {
        check_output(LIST(programs[i], "exit"), NULL, "in a destructor");
        const char *stock = format_text("%s", strstr(output, "\nin a "));
        check_output(LIST(programs[i], "exit"), LIST(preload()), stock);
        CHECK_CONTAINS(output, "9 hits, 3 misses");
    }
}

CASE(dlopen_still_searches_the_callers_run_path, .needs = SIMULATOR)
{
    const char *host = fixture("preload-host");
    check_output(LIST(host, "libpreload-driver-plugin.so"), LIST(preload()), CACHED);
    CHECK_EQ(run_program(LIST(host, "libcuda.so.9"), LIST(preload()), output, sizeof output), 2);
    CHECK_CONTAINS(output, "libcuda.so.9: cannot open shared object file");
}

CASE(a_driver_on_the_callers_run_path_is_the_one_that_is_loaded)
{
    const char *program = format_text("%s/program", scratch_dir());
    const char *driver = format_text("%s/libcuda.so.1", scratch_dir());
    const char *const *copy = LIST("/bin/cp", fixture("preload-driver-opened"), program);
    CHECK_OK(run_program(copy, NULL, output, sizeof output));
    CHECK_OK(symlink(path_of("libcuda.so.1"), driver));
    check_output(LIST(program), LIST(preload(), "LD_LIBRARY_PATH"),
                 format_text(CACHED ", from %s", driver));
}

static void check_same_transcript(const char *stock, const char *cached)
{
    const char *end = strstr(stock, "\nend\n");
    CHECK(end != NULL);
    size_t length = (size_t)(end - stock) + strlen("\nend\n");
    for (size_t at = 0; at < length; at++) {
        if (stock[at] != cached[at]) {
            size_t from = at < 400 ? 0 : at - 400;
            FAIL("stock gave\n%.500s\nand the cache\n%.500s", stock + from, cached + from);
        }
    }
    CHECK_LE(20, atol(cached + length));
}

static void compare_random_program(const char *program, uint64_t stream)
{
    const char *modes[] = {"GPUMEM_MALLOC_WAIT=on", "GPUMEM_MALLOC_WAIT=off"};
    const long steps = rounds(on_simulator() ? 1000 : 3000, 50000);
    const size_t capacity = (size_t)steps * KIB;
    const char *seed = format_text("%lu", random_start(stream));
    const char *const *argv = LIST(program, seed, format_text("%ld", steps));
    char *stock = malloc(capacity);
    char *cached = malloc(capacity);
    CHECK_OK(run_program(argv, NULL, stock, capacity));
    CHECK_CONTAINS(stock, "cudaFree(block->ptr) = 900");
    CHECK_CONTAINS(stock, "cudaFree(freed) = 1");
    for (size_t i = 0; i < COUNT(modes); i++) {
        doing("%s %s %ld with %s", program, seed, steps, modes[i]);
        CHECK_OK(run_program(argv, LIST(preload(), modes[i]), cached, capacity));
        check_same_transcript(stock, cached);
    }
    free(stock);
    free(cached);
}

CASE(a_random_program_cannot_tell, .timeout = 120)
{
    compare_random_program(fixture("preload-random"), 1);
}

CASE(a_random_program_with_a_static_runtime_cannot_tell, .timeout = 120)
{
    compare_random_program(static_build("preload-random-static"), 2);
}

TEST(what_fits_or_returns_on_stock_does_so_on_a_crowded_device, .modes = INTERCEPT_ON,
     .exclusive = true, .timeout = 120, .env = {"GPUMEM_SIM_MEMORY=8G"})
{
    const char *modes[] = {"GPUMEM_CACHE_KEEP=reused", "GPUMEM_CACHE_KEEP=always"};
    const char *pools[] = {"GPUMEM_POOL=off", "GPUMEM_POOL=on"};
    const long steps = rounds(2000, 20000);
    const size_t capacity = (size_t)steps * KIB;
    const char *both = format_text("%s %s", preload(), path_of("libgpumem.so.1"));
    const char *seed = format_text("%lu", random_start(3));
    const char *const *argv = LIST(fixture("preload-crowding"), seed, format_text("%ld", steps));
    char *stock = malloc(capacity);
    char *cached = malloc(capacity);
    CHECK_OK(run_program(argv, NULL, stock, capacity));
    CHECK_CONTAINS(stock, "too much, is refused: 1");
    CHECK_CONTAINS(stock, "the capture survives: 1");
    CHECK(strstr(stock, ": 0") == NULL);
    for (size_t i = 0; i < COUNT(modes) * COUNT(pools); i++) {
        const char *mode = modes[i % COUNT(modes)], *pool = pools[i / COUNT(modes)];
        doing("seed %s with %s and %s", seed, mode, pool);
        CHECK_OK(run_program(argv, LIST(both, mode, pool, "GPUMEM_LOG=off"), cached, capacity));
        check_same_transcript(stock, cached);
    }
    free(stock);
    free(cached);
}
