/* Another library has patched the driver before gpumem is opened. */
#include "../linking/opened.h"

#include <gpumem/sim.h>

static void expect_a_free_to_be_seen(void)
{
    void *ptr;
    start_mpl_with_hook();
    CHECK_EQ(GPUMEM(gpumem_is_intercepting)(), 1);
    CHECK_OK(cudaMalloc(&ptr, KIB));
    CHECK_OK(cudaFree(ptr));
    expect_one_hook_call(ptr);
}

static void open_under_a_wrapper(void)
{
    CHECK_OK(SIM(wrap)(NULL));
    CHECK_OK(SIM(profiler_attach)());
    CHECK(dlopen("libgpumem.so.1", RTLD_NOW) != NULL);
    /* The probes went through the wrappers, but reached neither the profiler nor the driver. */
    CHECK_NE(SIM(wrapped_calls)(), 0);
    CHECK_EQ(SIM(profiler_calls)(), 0);
    CHECK_EQ(SIM(calls)(NULL), 0);
    expect_a_free_to_be_seen();
}

#define ON_SHAPE(name, setting)                                                    \
    TEST(name##_is_found_under_a_wrapper, .needs = SIMULATOR, .modes = INTERCEPT_ON, \
         .env = {setting})                                                         \
    {                                                                              \
        open_under_a_wrapper();                                                    \
    }

ON_SHAPE(shape_a, "GPUMEM_SIM_STUBS=A")
ON_SHAPE(shape_b, "GPUMEM_SIM_STUBS=B")
ON_SHAPE(shape_c, "GPUMEM_SIM_STUBS=C")

TEST(a_diverted_entry_point_costs_only_what_rests_on_it, .needs = SIMULATOR, .modes = INTERCEPT_ON)
{
    CHECK_OK(SIM(displace)("cuModuleLoadData"));
    CHECK_OK(SIM(displace)("cuModuleGetFunction"));
    expect_a_free_to_be_seen();
    CHECK_LOGGED("warning", "each host address");
}

TEST(with_a_diverted_free_nothing_is_patched, .needs = SIMULATOR, .modes = INTERCEPT_ON)
{
    char before[64];
    const void *code = library_symbol("libcuda.so.1", "cuMemAlloc_v2");
    memcpy(before, code, sizeof before);
    CHECK_OK(SIM(displace)("cuMemFree_v2"));
    CHECK_EQ(GPUMEM(gpumem_is_intercepting)(), 0);
    CHECK_LOGGED("warning", "libcuda.so.1 has patched it");
    CHECK_EQ(memcmp(before, code, sizeof before), 0);
}
