/* Mappings that their holder unmaps late or never, as MPICH does. */
#include "support.h"

TEST(a_held_mapping_outlasts_the_cap_and_a_trim, .needs = SIMULATOR,
     .env = {"GPUMEM_IPC_CACHE_MAX=0"})
{
    struct peer exporter = peer_start(NULL);
    struct share held = {.kind = PLAIN, .size = PAGE, .seed = 1};
    struct share passing = {.kind = NCCL, .size = PAGE, .seed = 2};
    ON_PEER(exporter, step_create, &held);
    ON_PEER(exporter, step_create, &passing);
    held.flags = GPUMEM_MAP_HELD;
    step_map(&held);
    step_receive(&passing);
    CHECK_EQ(stats().mappings_idle, 0);
    CHECK_OK(gpumem_trim());
    step_check(&held);

    /* A late unmap must not end the mapping that has since taken the address. */
    struct share next = held;
    next.seed = 3;
    ON_PEER(exporter, step_free, &held);
    WAIT_UNTIL(stats().mappings_in_use == 0);
    ON_PEER(exporter, step_create, &next);
    step_map(&next);
    step_unmap(&held);
    CHECK_OK(gpumem_trim());
    step_check(&next);
    step_unmap(&next);
    peer_finish(exporter);
}

TEST(a_mapping_held_forever_ends_with_its_buffer_and_owes_no_unmap, .needs = SIMULATOR,
     .modes = INTERCEPT_ON, .env = {"GPUMEM_IPC_CACHE_MAX=0"})
{
    struct peer exporter = peer_start(NULL);
    for (enum kind kind = NCCL; kind <= VMM; kind++) {
        struct share held = {.kind = kind, .size = PAGE, .seed = 1};
        struct share next = {.kind = kind, .size = PAGE, .seed = 2};
        ON_PEER(exporter, step_create, &held);
        held.flags = GPUMEM_MAP_FOREVER;
        step_map(&held);
        CHECK_OK(gpumem_trim());
        step_check(&held);
        ON_PEER(exporter, step_free, &held);
        ON_PEER(exporter, step_trim, &held);
        WAIT_UNTIL(stats().mappings_in_use == 0);
        CHECK_OK(gpumem_trim());

        /* The unmap at that address belongs to the next mapping there. */
        ON_PEER(exporter, step_create, &next);
        step_receive(&next);
        CHECK_EQ(next.mapped, held.mapped);
        CHECK_EQ(stats().mappings_in_use, 0);
        CHECK_UNKNOWN(next.mapped);
    }
    peer_finish(exporter);
}

static void export_two_segments(struct share *share, size_t reserved)
{
    share->ptr = vmm_reserve(reserved);
    vmm_map(share->ptr, PAGE, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
    vmm_map(share->ptr + PAGE, PAGE, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
    write_pattern(share->ptr, PAGE, share->seed);
    CHECK_OK(gpumem_ipc_export(share->ptr, &share->handle));
}

TEST(a_held_vmm_range_keeps_the_segments_that_its_exporter_keeps, .needs = SIMULATOR,
     .modes = INTERCEPT_ON)
{
    struct peer peer = peer_start(NULL);
    use_device(0);
    size_t before = free_device_bytes();
    struct share share = {.kind = VMM, .size = PAGE, .seed = 1, .flags = GPUMEM_MAP_HELD};
    export_two_segments(&share, 3 * PAGE);
    ON_PEER(peer, step_map, &share);

    /* The trim makes the peer act on every notice that it has been sent. */
    doing("the range grows");
    vmm_map(share.ptr + 2 * PAGE, PAGE, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
    ON_PEER(peer, step_trim, &share);
    ON_PEER(peer, step_check, &share);

    doing("it loses its other segments, whose memory returns while the peer is idle");
    CHECK_OK(cuMemUnmap(DEVICE_ADDRESS(share.ptr + PAGE), 2 * PAGE));
    WAIT_UNTIL(free_device_bytes() == before - PAGE);
    share.seed = 2;
    write_pattern(share.ptr, PAGE, share.seed);
    ON_PEER(peer, step_trim, &share);
    ON_PEER(peer, step_check, &share);

    doing("it loses the last one");
    CHECK_OK(cuMemUnmap(DEVICE_ADDRESS(share.ptr), PAGE));
    WAIT_UNTIL(free_device_bytes() == before);
    ON_PEER(peer, step_unmap, &share);
    peer_finish(peer);
}

TEST(pool_memory_can_be_mapped_but_not_held, .needs = SIMULATOR)
{
    struct peer exporter = peer_start(NULL);
    struct share share = {.kind = POOL, .size = PAGE, .seed = 1};
    void *mapped;
    ON_PEER(exporter, step_create, &share);
    CHECK_REFUSED(gpumem_ipc_map(&share.handle, 0, GPUMEM_MAP_HELD, &mapped, NULL),
                  GPUMEM_ERR_UNSUPPORTED, "pool memory cannot be held");
    CHECK_EQ(stats().mappings_in_use + stats().mappings_idle, 0);
    step_receive(&share);
    peer_finish(exporter);
}

TEST(a_holder_maps_what_is_left_of_a_range_that_has_lost_a_segment, .modes = INTERCEPT_ON)
{
    struct peer peer = peer_start(NULL);
    use_device(0);
    struct share share = {.kind = VMM, .size = PAGE, .seed = 1, .status = GPUMEM_ERR_STALE_HANDLE};
    export_two_segments(&share, 2 * PAGE);
    CHECK_OK(cuMemUnmap(DEVICE_ADDRESS(share.ptr + PAGE), PAGE));
    ON_PEER(peer, step_refused, &share);
    share.flags = GPUMEM_MAP_HELD;
    ON_PEER(peer, step_receive, &share);

    CHECK_OK(cuMemUnmap(DEVICE_ADDRESS(share.ptr), PAGE));
    ON_PEER(peer, step_refused, &share);
    peer_finish(peer);
}
