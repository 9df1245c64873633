/* Which blocks the cache keeps, and which it hands out. */
#include "support.h"

TEST(a_block_is_reused_at_exactly_its_rounded_size_and_reads_as_zero, .modes = INTERCEPT_ON,
     .keeps_all = true)
{
    use_device(0);
    char *block = nccl_alloc(2 * PAGE - 100);
    CHECK_EQ(stats().live_blocks, 1);
    CHECK_EQ(stats().live_bytes, 2 * PAGE);
    CHECK_EQ(stats().rounding_waste_bytes, 100);
    write_pattern(block, 2 * PAGE, 1);
    CHECK_OK(ncclMemFree(block));
    CHECK_EQ(stats().live_blocks, 0);
    CHECK_EQ(stats().rounding_waste_bytes, 0);
    CHECK_EQ(stats().cached_blocks, 1);
    CHECK_EQ(stats().cached_bytes, 2 * PAGE);
    CHECK_UNKNOWN(block);
    wait_until_clean();

    CHECK_NE(nccl_alloc(PAGE), block);
    CHECK_NE(nccl_alloc(3 * PAGE), block);
    CHECK_EQ(stats().hits, 0);
    CHECK_EQ(stats().misses, 3);

    CHECK_EQ(nccl_alloc(PAGE + 1), block);
    CHECK_EQ(stats().hits, 1);
    CHECK_EQ(stats().cached_bytes, 0);
    CHECK_EQ(stats().rounding_waste_bytes, PAGE - 1);
    CHECK_BOUNDS(block + 5, block, 2 * PAGE);
    CHECK_ZERO(block, 2 * PAGE);
}

static void dirty_and_free(int index)
{
    uint64_t random = random_start((uint64_t)index);
    use_device(0);
    for (long round = 0; round < heavy_rounds(40, 2000); round++) {
        size_t size = (1 + random_below(&random, 3)) * PAGE;
        char *block = nccl_alloc(size);
        char *part = block + random_below(&random, 2) * (size - 4 * KIB);
        CHECK_ZERO(part, 4 * KIB);
        write_pattern(part, 4 * KIB, (uint32_t)index + 1);
        CHECK_PATTERN(part, 4 * KIB, (uint32_t)index + 1);
        CHECK_OK(ncclMemFree(block));
    }
}

TEST(threads_that_never_pause_get_zeroed_blocks_of_their_own)
{
    run_threads(4, dirty_and_free);
    CHECK_EQ(stats().live_blocks, 0);
    CHECK_EQ(stats().hits + stats().misses, 4 * heavy_rounds(40, 2000));
}

TEST(zeroing_can_be_turned_off, .modes = INTERCEPT_ON, .env = {"GPUMEM_ZERO=off"},
     .keeps_all = true)
{
    char *block = nccl_alloc(PAGE);
    write_pattern(block, PAGE, 1);
    CHECK_OK(ncclMemFree(block));
    wait_until_clean();
    CHECK_EQ(nccl_alloc(PAGE), block);
    CHECK_PATTERN(block, PAGE, 1);
}

/* The real driver can crash when it is asked about an address that another thread is unmapping. */
static void wait_until_unmapped(const void *ptr)
{
    if (on_simulator()) {
        WAIT_UNTIL(!driver_has_mapped(ptr));
    }
}

static void expect_release_at_the_free(void)
{
    char *block = nccl_alloc(PAGE);
    CHECK(driver_has_mapped(block));
    CHECK_OK(ncclMemFree(block));
    CHECK(!driver_has_mapped(block));
    CHECK_EQ(stats().cached_blocks, 0);
}

TEST(the_cache_can_be_turned_off, .needs = SIMULATOR, .modes = INTERCEPT_ON,
     .env = {"GPUMEM_CACHE=off"}, .keeps_all = true)
{
    expect_release_at_the_free();
}

TEST(nothing_is_cached_without_interception, .modes = INTERCEPT_OFF, .keeps_all = true)
{
    expect_release_at_the_free();
}

/* The cache has new memory in the freed block's place. */
static char *free_and_expect_another(char *block)
{
    CHECK_OK(ncclMemFree(block));
    wait_until_clean();
    CHECK(!driver_holds(block));
    uint64_t hits = stats().hits;
    char *next = nccl_alloc(PAGE);
    CHECK_EQ(stats().hits, hits + 1);
    CHECK_EQ(stats().cached_blocks, 0);
    CHECK_ZERO(next, PAGE);
    return next;
}

TEST(a_block_that_the_program_has_reached_into_is_replaced, .modes = INTERCEPT_ON,
     .keeps_all = true)
{
    CUmemGenericAllocationHandle handle;
    CUmemAccessDesc read_only = {{.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = 0},
                                 CU_MEM_ACCESS_FLAGS_PROT_READ};
    use_device(0);

    doing("a retained handle, which reaches the memory after the free");
    char *block = nccl_alloc(PAGE);
    char *alias = vmm_reserve(PAGE);
    write_pattern(block, PAGE, 1);
    CHECK_OK(cuMemRetainAllocationHandle(&handle, block));
    CHECK_OK(cuMemMap(DEVICE_ADDRESS(alias), PAGE, 0, handle, 0));
    CHECK_OK(cuMemSetAccess(DEVICE_ADDRESS(alias), PAGE, &read_only, 1));
    block = free_and_expect_another(block);
    write_pattern(block, PAGE, 2);
    CHECK_PATTERN(alias, PAGE, 1);

    doing("changed access, which the next owner must not inherit");
    CHECK_OK(cuMemSetAccess(DEVICE_ADDRESS(block), PAGE, &read_only, 1));
    block = free_and_expect_another(block);
    write_pattern(block, PAGE, 3);
    CHECK_EQ(stats().misses, 1);
}

TEST(the_cache_keeps_to_its_cap_and_can_be_trimmed, .modes = INTERCEPT_ON,
     .env = {"GPUMEM_CACHE_MAX=6M"}, .keeps_all = true)
{
    char *blocks[5];
    char *oversized = nccl_alloc(4 * PAGE);
    for (size_t i = 0; i < COUNT(blocks); i++) {
        blocks[i] = nccl_alloc(PAGE);
    }
    for (size_t i = 0; i < COUNT(blocks); i++) {
        CHECK_OK(ncclMemFree(blocks[i]));
        wait_until_clean();
        CHECK_LE(stats().cached_bytes, 3 * PAGE);
    }
    CHECK_EQ(stats().cached_bytes, 3 * PAGE);
    CHECK_OK(ncclMemFree(oversized));
    wait_until_clean();
    wait_until_unmapped(oversized);
    CHECK_EQ(stats().cached_bytes, 3 * PAGE);

    CHECK_OK(gpumem_trim());
    CHECK_EQ(stats().cached_bytes, 0);
    for (size_t i = 0; i < COUNT(blocks); i++) {
        CHECK(!driver_has_mapped(blocks[i]));
    }
}

TEST(an_idle_cache_gives_its_memory_back, .modes = INTERCEPT_ON, .env = {"GPUMEM_CACHE_IDLE=200ms"},
     .keeps_all = true)
{
    for (int round = 0; round < 2; round++) {
        char *block = nccl_alloc(PAGE);
        double freed_at = now();
        CHECK_OK(ncclMemFree(block));
        WAIT_UNTIL(stats().cached_bytes == 0);
        CHECK(now() - freed_at >= 0.15);
        wait_until_unmapped(block);
    }
}

static bool makes_no_driver_call_for_a_while(void)
{
    uint64_t calls = SIM(calls)(NULL);
    sleep_ms(300);
    return SIM(calls)(NULL) == calls;
}

TEST(an_idle_process_makes_no_driver_calls, .needs = SIMULATOR, .keeps_all = true,
     .env = {"GPUMEM_CACHE_IDLE=1h"})
{
    CHECK_OK(ncclMemFree(nccl_alloc(PAGE)));
    wait_until_clean();
    WAIT_UNTIL(makes_no_driver_call_for_a_while());
}

TEST(the_cache_works_after_a_device_reset, .modes = INTERCEPT_ON, .keeps_all = true)
{
    use_device(0);
    char *kept = nccl_alloc(PAGE);
    char *cached = nccl_alloc(PAGE);
    char *pending = nccl_alloc(PAGE);
    write_pattern(kept, PAGE, 1);
    write_pattern(cached, PAGE, 2);
    write_pattern(pending, PAGE, 3);
    CHECK_OK(ncclMemFree(cached));
    wait_until_clean();
    CHECK_OK(ncclMemFree(pending));
    CHECK_OK(cudaDeviceReset());

    /* VMM memory outlives its context. */
    use_device(0);
    CHECK_PATTERN(kept, PAGE, 1);
    for (int i = 0; i < 3; i++) {
        CHECK_ZERO(nccl_alloc(PAGE), PAGE);
    }
    CHECK_OK(ncclMemFree(kept));
    wait_until_clean();
    CHECK_EQ(nccl_alloc(PAGE), kept);
    CHECK_ZERO(kept, PAGE);
}

static uint64_t id_of(const void *ptr)
{
    uint64_t id;
    CHECK_OK(gpumem_buffer_id(ptr, &id));
    return id;
}

TEST(each_owner_of_a_block_has_an_id_of_its_own, .keeps_all = true)
{
    uint64_t id;
    char *plain = cuda_alloc(PAGE);
    char *block = nccl_alloc(PAGE);
    uint64_t first = id_of(block);
    CHECK_EQ(id_of(block + PAGE - 1), first);
    CHECK_NE(id_of(plain), first);
    CHECK_OK(ncclMemFree(block));
    CHECK_REFUSED(gpumem_buffer_id(block, &id), GPUMEM_ERR_INVALID_ARGUMENT, "not in any live");
    wait_until_clean();
    CHECK_NE(id_of(nccl_alloc(PAGE)), first);
    CHECK_EQ(stats().hits, intercept_mode());
}

/* Open MPI and UCX do this to every pointer that they are given. */
TEST(a_handle_that_was_only_retained_and_released_bars_no_block, .modes = INTERCEPT_ON,
     .keeps_all = true)
{
    CUmemGenericAllocationHandle handle;
    int descriptor;
    use_device(0);
    char *block = nccl_alloc(PAGE);
    CHECK_OK(cuMemRetainAllocationHandle(&handle, block + KIB));
    CHECK_OK(cuMemRelease(handle));
    CHECK_OK(ncclMemFree(block));
    wait_until_clean();
    CHECK_EQ(nccl_alloc(PAGE), block);
    CHECK_EQ(stats().hits, 1);

    doing("a handle that was exported before its release");
    CHECK_OK(cuMemRetainAllocationHandle(&handle, block));
    CHECK_OK(cuMemExportToShareableHandle(&descriptor, handle,
                                          CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0));
    CHECK_OK(cuMemRelease(handle));
    block = free_and_expect_another(block);

    doing("a handle that is still retained");
    CHECK_OK(cuMemRetainAllocationHandle(&handle, block));
    free_and_expect_another(block);
}
