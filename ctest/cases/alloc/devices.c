/* Blocks in a process with several devices. */
#include "support.h"

static bool can_write(int device, const void *block)
{
    CUmemLocation location = {.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = device};
    unsigned long long flags;
    CHECK_OK(cuMemGetAccess(&flags, &location, DEVICE_ADDRESS(block)));
    return flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
}

TEST(a_peer_device_writes_to_a_block, .devices = 2)
{
    int capable;
    CHECK_OK(cudaDeviceCanAccessPeer(&capable, 1, 0));
    if (!capable) {
        skip("needs peer access between GPUs 0 and 1");
    }
    use_device(0);
    char *block = nccl_alloc(PAGE);
    CHECK(!has_context(1));
    CHECK(can_write(1, block));
    write_pattern(block, PAGE, 1);
    use_device(1);
    CHECK_OK(cudaMemset(block, 0, PAGE));
    CHECK_OK(cudaDeviceSynchronize());
    use_device(0);
    CHECK_ZERO(block, PAGE);
}

TEST(only_capable_peers_get_access, .needs = SIMULATOR, .devices = 4,
     .env = {"GPUMEM_SIM_PEERS=0,1;2,3"})
{
    use_device(2);
    char *block = nccl_alloc(PAGE);
    for (int device = 0; device < 4; device++) {
        CHECK_EQ(can_write(device, block), device >= 2);
    }
}

TEST(a_setting_limits_access_to_the_owner, .devices = 2, .env = {"GPUMEM_PEER_ACCESS=off"})
{
    use_device(1);
    char *block = nccl_alloc(PAGE);
    CHECK(can_write(1, block));
    CHECK(!can_write(0, block));
}

TEST(a_block_is_freed_while_another_device_is_current, .devices = 2, .keeps_all = true)
{
    record_frees(0);
    use_device(1);
    char *block = nccl_alloc(PAGE);
    write_pattern(block, PAGE, 1);
    use_device(0);
    CHECK_OK(ncclMemFree(block));
    CHECK_FREED(block, PAGE);
    CHECK_EQ(current_device(), 0);
    wait_until_clean();

    /* The cached block stays with its device. */
    CHECK_TYPE(nccl_alloc(PAGE), MPL_GPU_POINTER_DEV, 0);
    CHECK_EQ(stats().hits, 0);
    use_device(1);
    block = nccl_alloc(PAGE);
    CHECK_TYPE(block, MPL_GPU_POINTER_DEV, 1);
    CHECK_EQ(stats().hits, intercept_mode());
    CHECK_ZERO(block, PAGE);
}
