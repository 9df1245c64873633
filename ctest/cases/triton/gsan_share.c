/* Allocations and runtime state in another process, by descriptor and by fabric handle. */
#include "triton.h"

#include <fcntl.h>
#include <pthread.h>

#define FD GPUMEM_GSAN_HANDLE_FD
#define FABRIC GPUMEM_GSAN_HANDLE_FABRIC

struct parcel {
    gpumem_gsan_shared_t shared;
    gpumem_gsan_handle_t state;
    size_t state_size;
};

static struct parcel pack(const void *ptr, int kind)
{
    struct parcel parcel;
    CHECK_OK(gpumem_gsan_export(ptr, kind, &parcel.shared));
    CHECK_OK(gpumem_gsan_export_state(0, kind, &parcel.state, &parcel.state_size));
    return parcel;
}

static void step_import_as_rank_1(void *state)
{
    struct parcel *parcel = state;
    CHECK_OK(gpumem_gsan_select_triton("3.9"));
    configure_rank(1, 2);
    CHECK_OK(gpumem_gsan_import_state(&parcel->state, parcel->state_size, 0, 0));
    CHECK_EQ(read_global_state(0).rng_seed, 77);
    write_pattern(state_layout(0).thread_states, KIB, 5);

    void *ptr;
    CHECK_OK(gpumem_gsan_import(&parcel->shared, 0, &ptr));
    gpumem_gsan_regions_t regions = regions_of(ptr);
    CHECK_EQ(regions.pool, parcel->shared.pool);
    CHECK_PATTERN(ptr, regions.real_size, 1);
    CHECK_ZERO(regions.shadow, regions.shadow_size);
    write_pattern(ptr, regions.real_size, 2);
    write_pattern(regions.shadow, regions.shadow_size, 3);

    gpumem_gsan_shared_t again;
    CHECK_REFUSED(gpumem_gsan_export(ptr, FD, &again), GPUMEM_ERR_UNSUPPORTED, "imported");
    record_frees(0);
    gsan_free(ptr);
    CHECK_NOTHING_FREED();
}

static void share_with_a_peer(int kind, int pool)
{
    use_device(0);
    CHECK_OK(gpumem_gsan_select_triton("3.9"));
    configure_rank(0, 2);
    gpumem_gsan_config_t config = {.handle_type = kind, .has_rng_seed = 1, .rng_seed = 77};
    CHECK_OK(gpumem_gsan_configure(&config));
    void *ptr;
    CHECK_OK(gpumem_gsan_alloc(&ptr, 2 * PAGE + 1, 0, NULL, pool));
    write_pattern(ptr, 3 * PAGE, 1);
    struct parcel parcel = pack((char *)ptr + 128, kind);
    CHECK_EQ(parcel.shared.size, 3 * PAGE);
    if (kind == FD) {
        /* The peer inherits them under the same numbers. */
        CHECK_OK(fcntl(parcel.shared.real.fd, F_SETFD, 0));
        CHECK_OK(fcntl(parcel.shared.shadow.fd, F_SETFD, 0));
        CHECK_OK(fcntl(parcel.state.fd, F_SETFD, 0));
    }

    IN_NEW_PROCESS(NULL, step_import_as_rank_1, &parcel);
    gpumem_gsan_regions_t regions = regions_of(ptr);
    CHECK_PATTERN(ptr, 3 * PAGE, 2);
    CHECK_PATTERN(regions.shadow, regions.shadow_size, 3);
    CHECK_PATTERN(state_layout(0).thread_states, KIB, 5);
}

TEST(a_peer_shares_memory_and_state_by_descriptor, .env = {SMALL_STATE})
{
    share_with_a_peer(FD, GPUMEM_GSAN_POOL_NORMAL);
}

TEST(a_peer_shares_write_once_memory_by_fabric_handle, .needs = SIMULATOR,
     .env = {SMALL_STATE, "GPUMEM_SIM_FABRIC=working"})
{
    share_with_a_peer(FABRIC, GPUMEM_GSAN_POOL_WRITE_ONCE);
}

TEST(bad_imports_are_refused, .env = {SMALL_STATE}, .modes = INTERCEPT_ON)
{
    use_device(0);
    configure_rank(0, 2);
    char *ptr = gsan_alloc(1, 0);
    struct parcel good = pack(ptr, FD);
    struct usage before = usage_now();

    size_t size = good.state_size;
    CHECK_REFUSED(gpumem_gsan_import_state(&good.state, size, 0, 0), INVALID, "rank 0 is not a peer");
    CHECK_REFUSED(gpumem_gsan_import_state(&good.state, size, 2, 0), INVALID, "[0, 2)");
    CHECK_REFUSED(gpumem_gsan_import_state(&good.state, size, -1, 0), INVALID, "[0, 2)");
    CHECK_REFUSED(gpumem_gsan_import_state(&good.state, 2 * size, 1, 0), INVALID, "the same");
    CHECK_REFUSED(gpumem_gsan_import_state(NULL, size, 1, 0), INVALID, "handle is NULL");

    gpumem_gsan_shared_t bad = good.shared;
    void *mapped;
    CHECK_REFUSED(gpumem_gsan_export(ptr, FABRIC, &bad), INVALID, "configure handle_type");
    CHECK_REFUSED(gpumem_gsan_export(ptr, 0, &bad), INVALID, "handle type");
    CHECK_REFUSED(gpumem_gsan_export(NULL, FD, &bad), INVALID, "not in a live");
    bad.size = 4096;
    CHECK_REFUSED(gpumem_gsan_import(&bad, 0, &mapped), INVALID, "positive multiple");
    bad.size = 2 * PAGE;
    CHECK_REFUSED(gpumem_gsan_import(&bad, 0, &mapped), GPUMEM_ERR_DRIVER, "cuMemMap");
    bad = good.shared;
    bad.shadow = bad.real;
    CHECK_REFUSED(gpumem_gsan_import(&bad, 0, &mapped), GPUMEM_ERR_DRIVER, "cuMemMap");
    bad.shadow.fd = -1;
    CHECK_REFUSED(gpumem_gsan_import(&bad, 0, &mapped), INVALID, "negative");
    CHECK_NO_LEAKS(before);

    CHECK_OK(gpumem_gsan_import(&good.shared, 0, &mapped));
    CHECK_EQ(mapped, ptr + PAGE);
    CHECK_OK(gpumem_gsan_import_state(&good.state, size, 1, 0));
    CHECK_REFUSED(gpumem_gsan_import_state(&good.state, size, 1, 0), INVALID, "already imported");
}

TEST(a_local_rank_is_no_peer_even_before_its_first_use, .needs = SIMULATOR, .devices = 2,
     .env = {SMALL_STATE}, .modes = INTERCEPT_ON)
{
    struct parcel parcel = pack(gsan_alloc(1, 0), FD);
    CHECK_REFUSED(gpumem_gsan_import_state(&parcel.state, parcel.state_size, 1, 0), INVALID,
                  "this process's device 1");
    gsan_alloc(1, 1);
}

static _Atomic bool exported;

static void *run_export(void *ptr)
{
    gpumem_gsan_shared_t shared;
    CHECK_OK(gpumem_gsan_export(ptr, FD, &shared));
    exported = true;
    close_shared(&shared);
    return NULL;
}

TEST(an_export_waits_until_the_shadow_is_zero, .env = {SMALL_STATE}, .modes = INTERCEPT_ON)
{
    use_device(0);
    gsan_free(gsan_alloc(1, 0));
    struct gate gate;
    gate_close(&gate);
    void *ptr = gsanMalloc(1, 0, gate.stream);
    pthread_t thread;
    CHECK_OK(pthread_create(&thread, NULL, run_export, ptr));
    sleep_ms(100);
    CHECK(!exported);
    gate_open(&gate);
    CHECK_OK(pthread_join(thread, NULL));
}

static void step_export_by(void *kind)
{
    pack(gsan_alloc(1, 0), *(int *)kind);
}

TEST(pytorchs_settings_choose_the_handle_type, .needs = SIMULATOR, .modes = INTERCEPT_ON,
     .env = {SMALL_STATE, "GPUMEM_SIM_FABRIC=working"})
{
    int kind = FABRIC;
    IN_NEW_PROCESS(LIST("PYTORCH_CUDA_ALLOC_CONF=fabric_handles:True"), step_export_by, &kind);
    IN_NEW_PROCESS(LIST("PYTORCH_ALLOC_CONF=a:1, fabric_handles: True"), step_export_by, &kind);
    kind = FD;
    IN_NEW_PROCESS(LIST("PYTORCH_ALLOC_CONF=fabric_handles:False"), step_export_by, &kind);
    setenv("PYTORCH_ALLOC_CONF", "fabric_handles:True", 1);
    CHECK_OK(gpumem_gsan_configure(&(gpumem_gsan_config_t){.handle_type = FD}));
    step_export_by(&kind);
}

TEST(forbidden_fabric_handles_are_explained, .needs = SIMULATOR, .modes = INTERCEPT_ON,
     .env = {SMALL_STATE, "PYTORCH_ALLOC_CONF=fabric_handles:True"})
{
    int advertised;
    CHECK_OK(gpumem_gsan_supports_fabric(0, &advertised));
    CHECK_EQ(advertised, 1);
    CHECK_REFUSED(gsanMalloc(1, 0, NULL), NULL, "operation not permitted");
    CHECK_OK(gpumem_gsan_configure(&(gpumem_gsan_config_t){.handle_type = FD}));
    gsan_alloc(1, 0);
}

TEST(an_old_driver_has_no_fabric_handles, .needs = SIMULATOR, .modes = INTERCEPT_ON,
     .env = {"GPUMEM_SIM_DRIVER=12000"})
{
    int advertised = 1;
    CHECK_OK(gpumem_gsan_supports_fabric(0, &advertised));
    CHECK_EQ(advertised, 0);
}
