/* GSan's configuration, and the runtime state that follows from it. */
#include "triton.h"

static int rank_of(int device)
{
    int rank;
    CHECK_OK(gpumem_gsan_get_rank(device, &rank));
    return rank;
}

TEST(state_is_laid_out_as_kernels_read_it, .modes = INTERCEPT_ON,
     .env = {"TRITON_GSAN_SEED=ignored", "TRITON_GSAN_CLOCK_BUFFER_SIZE=ignored"})
{
    use_device(0);
    int sms;
    CHECK_OK(cudaDeviceGetAttribute(&sms, cudaDevAttrMultiProcessorCount, 0));
    configure_rank(2, 3);
    gpumem_gsan_config_t config = {.has_rng_seed = 1, .rng_seed = 0xfedcba98, .clock_buffer_size = 6};
    CHECK_OK(gpumem_gsan_configure(&config));
    CHECK_EQ(rank_of(0), 2);
    gpumem_gsan_state_layout_t layout;
    CHECK_REFUSED(gpumem_gsan_get_state_layout(2, &layout), GPUMEM_ERR_UNSUPPORTED, "not been mapped");
    CHECK_REFUSED(gpumem_gsan_get_state_layout(3, &layout), INVALID, "[0, 3)");
    CHECK(!is_frozen());
    char *ptr = gsan_alloc(1, 0);
    CHECK(is_frozen());

    layout = state_layout(2);
    CHECK_EQ(layout.global_state, globals_base() + 2 * GIB);
    CHECK_EQ(layout.thread_states, globals_base() + 2 * GIB + 32);
    CHECK_EQ(layout.thread_state_stride, (32 + 2 * 3 * sms * 7 + 7) / 8 * 8);
    CHECK_EQ(layout.thread_state_header_size, 30);
    CHECK(layout.num_sms == sms && layout.num_threads == 3 * sms && layout.clock_buffer_size == 6);
    size_t records = sms * layout.thread_state_stride;

    for (int round = 0; round < 2; round++) {
        doing(round == 0 ? "at first" : "after the reset");
        struct global_state state = read_global_state(2);
        CHECK_EQ(state.reserve_base, reserve_base());
        CHECK_EQ(state.globals_base, globals_base());
        CHECK_EQ(state.rng_seed, 0xfedcba98);
        CHECK(state.num_sms == sms && state.num_devices == 3 && state.num_threads == 3 * sms);
        CHECK_EQ(state.clock_buffer_size, 6);
        CHECK_ZERO(layout.thread_states, records);

        write_pattern(layout.global_state, records, 1);
        CHECK_REFUSED(gpumem_gsan_reset(), INVALID, "allocations are still live");
        CHECK_PATTERN(layout.global_state, records, 1);
        gsan_free(ptr);
        CHECK_OK(gpumem_gsan_reset());
        CHECK(is_frozen());
        ptr = gsan_alloc(1, 0);
    }
}

TEST(defaults_need_no_configuration, .needs = SIMULATOR, .devices = 2, .modes = INTERCEPT_ON)
{
    CHECK_EQ(rank_of(1), 1);
    CHECK(!is_frozen());
    CHECK_OK(gpumem_gsan_freeze());
    CHECK(is_frozen());
    gsan_alloc(1, 0);
    struct global_state first = read_global_state(0);
    CHECK(first.num_devices == 2 && first.clock_buffer_size == 1024);
    gsan_alloc(1, 1);
    use_device(1);
    CHECK_EQ(read_global_state(1).rng_seed, first.rng_seed);
}

TEST(a_bad_variable_is_named_and_freezes_nothing, .needs = SIMULATOR, .modes = INTERCEPT_ON)
{
    const char *const bad[][2] = {
        {"TRITON_GSAN_SEED", "-1"},
        {"TRITON_GSAN_SEED", "4294967296"},
        {"TRITON_GSAN_SEED", "12x"},
        {"TRITON_GSAN_CLOCK_BUFFER_SIZE", "0"},
        {"TRITON_GSAN_CLOCK_BUFFER_SIZE", "65536"},
    };
    for (size_t i = 0; i < COUNT(bad); i++) {
        doing("%s=%s", bad[i][0], bad[i][1]);
        setenv(bad[i][0], bad[i][1], 1);
        CHECK_REFUSED(gsanMalloc(1, 0, NULL), NULL, bad[i][0]);
        CHECK(!is_frozen());
        unsetenv(bad[i][0]);
    }
    setenv("TRITON_GSAN_SEED", "4294967295", 1);
    setenv("TRITON_GSAN_CLOCK_BUFFER_SIZE", "9", 1);
    gsan_alloc(1, 0);
    CHECK_EQ(read_global_state(0).rng_seed, UINT32_MAX);
    CHECK_EQ(read_global_state(0).clock_buffer_size, 9);
}

TEST(a_bad_configuration_changes_nothing, .needs = SIMULATOR, .modes = INTERCEPT_ON)
{
    const struct {
        gpumem_gsan_rank_t ranks[2];
        size_t count;
        int num_devices;
        const char *cause;
    } topologies[] = {
        {{{0, 0}}, 1, 0, "num_devices must be 1 to 32"},
        {{{0, 0}}, 1, 33, "num_devices must be 1 to 32"},
        {{{0, 0}}, 0, 2, "must not be empty"},
        {{{-1, 0}}, 1, 2, "CUDA device must be in"},
        {{{32, 0}}, 1, 2, "CUDA device must be in"},
        {{{0, 2}}, 1, 2, "rank must be in"},
        {{{0, -1}}, 1, 2, "rank must be in"},
        {{{0, 1}, {1, 1}}, 2, 2, "more than one CUDA device"},
        {{{0, 0}, {0, 1}}, 2, 2, "more than one rank"},
    };
    for (size_t i = 0; i < COUNT(topologies); i++) {
        gpumem_gsan_config_t config = {.ranks = topologies[i].ranks,
                                       .rank_count = topologies[i].count,
                                       .num_devices = topologies[i].num_devices};
        CHECK_REFUSED(gpumem_gsan_configure(&config), INVALID, topologies[i].cause);
    }
    gpumem_gsan_config_t config = {.num_devices = 2};
    CHECK_REFUSED(gpumem_gsan_configure(&config), INVALID, "configured together");
    config.ranks = &(gpumem_gsan_rank_t){0, 1};
    config.rank_count = 1;
    config.handle_type = 2;
    CHECK_REFUSED(gpumem_gsan_configure(&config), INVALID, "handle type");
    config.handle_type = 0;
    config.clock_buffer_size = 65536;
    CHECK_REFUSED(gpumem_gsan_configure(&config), INVALID, "1 to 65535");
    CHECK_REFUSED(gpumem_gsan_configure(NULL), INVALID, "config is NULL");
    CHECK_REFUSED(gpumem_gsan_select_triton(NULL), INVALID, "version is NULL");
    CHECK_EQ(rank_of(0), 0);
}

TEST(a_device_without_a_rank_is_refused, .needs = SIMULATOR, .devices = 2, .modes = INTERCEPT_ON,
     .env = {SMALL_STATE})
{
    configure_rank(0, 2);
    gsan_alloc(1, 0);
    struct usage before = usage_now();
    const char *cause = "no GSan device rank configured for CUDA device 1";
    int rank;
    gpumem_gsan_handle_t handle;
    size_t size;
    CHECK_REFUSED(gsanMalloc(1, 1, NULL), NULL, cause);
    CHECK_REFUSED(gpumem_gsan_get_rank(1, &rank), INVALID, cause);
    CHECK_REFUSED(gpumem_gsan_export_state(1, GPUMEM_GSAN_HANDLE_FD, &handle, &size), INVALID, cause);
    CHECK_NO_LEAKS(before);
}

TEST(a_failed_allocation_freezes_nothing, .needs = SIMULATOR, .modes = INTERCEPT_ON,
     .env = {"GPUMEM_SIM_MEMORY=256M"})
{
    use_device(0);
    struct usage before = usage_now();
    void *ptr;
    configure_rank(0, 32);
    CHECK_REFUSED(gpumem_gsan_alloc(&ptr, 1, 0, NULL, 0), GPUMEM_ERR_LIMIT, "4224 threads");
    configure_rank(0, 1);
    CHECK_OK(gpumem_gsan_configure(&(gpumem_gsan_config_t){.clock_buffer_size = 65535}));
    CHECK_REFUSED(gpumem_gsan_alloc(&ptr, 1, 0, NULL, 0), GPUMEM_ERR_LIMIT, "the largest is 30811");
    CHECK_OK(gpumem_gsan_configure(&(gpumem_gsan_config_t){.clock_buffer_size = 2}));
    CHECK_REFUSED(gpumem_gsan_alloc(&ptr, GIB, 0, NULL, 0), GPUMEM_ERR_OUT_OF_MEMORY, "cuMemCreate");
    CHECK_NO_LEAKS(before);

    CHECK_OK(gpumem_gsan_configure(&(gpumem_gsan_config_t){.clock_buffer_size = 3}));
    gsan_alloc(1, 0);
    CHECK_EQ(read_global_state(0).clock_buffer_size, 3);
}

TEST(more_than_32_devices_need_a_topology, .needs = SIMULATOR, .devices = 33, .modes = INTERCEPT_ON,
     .env = {SMALL_STATE})
{
    CHECK_REFUSED(gsanMalloc(1, 0, NULL), NULL, "33 devices are visible");
    configure_rank(0, 1);
    gsan_alloc(1, 0);
}

#ifdef __x86_64__
static __typeof__(cuDeviceGetAttribute) *drivers_attribute;

static CUresult with_a_smaller_device_1(int *value, CUdevice_attribute attribute, CUdevice device)
{
    CUresult result = drivers_attribute(value, attribute, device);
    if (attribute == CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT && device == 1) {
        *value = 108;
    }
    return result;
}

TEST(another_sm_count_leaves_the_layout_alone, .needs = SIMULATOR, .devices = 2,
     .modes = INTERCEPT_OFF, .env = {SMALL_STATE})
{
    /* The simulator's devices are all alike, so wrap the slot that its entry point calls through. */
    const char *call = memmem(driver_symbol("cuDeviceGetAttribute"), 64, "\xff\x15", 2);
    CHECK(call != NULL);
    int32_t displacement;
    memcpy(&displacement, call + 2, sizeof displacement);
    __typeof__(drivers_attribute) *slot = (void *)(call + 6 + displacement);
    drivers_attribute = *slot;
    *slot = with_a_smaller_device_1;

    gsan_alloc(1, 0);
    size_t stride = state_layout(0).thread_state_stride;
    CHECK_REFUSED(gsanMalloc(1, 1, NULL), NULL, "device 1 has 108 SMs");
    CHECK_EQ(state_layout(0).num_sms, 132);
    CHECK_EQ(state_layout(0).thread_state_stride, stride);
}
#endif
