/* Cached memory counts as free, and any allocation can have it. */
#include "support.h"

/* More than the driver's own bookkeeping moves free memory by. */
#define SLACK (64 * MIB)
#define CACHED (256 * MIB)

static void fill_the_cache(void)
{
    char *first = nccl_alloc(CACHED / 2);
    char *second = nccl_alloc(CACHED / 2);
    CHECK_OK(ncclMemFree(first));
    CHECK_OK(ncclMemFree(second));
    CHECK_EQ(stats().cached_bytes, CACHED);
}

/* Leaves CACHED + SLACK bytes of the device free. */
static void crowd_the_device(void)
{
    use_device(0);
    CHECK_OK(ncclMemFree(nccl_alloc(PAGE)));
    wait_until_clean();
    CHECK_OK(gpumem_trim());
    cuda_alloc(free_device_bytes() - CACHED - SLACK);
}

static void create_and_release(size_t size)
{
    CUmemAllocationProp properties = vmm_properties(CU_MEM_HANDLE_TYPE_NONE);
    CUmemGenericAllocationHandle handle;
    CHECK_OK(cuMemCreate(&handle, size, &properties, 0));
    CHECK_OK(cuMemRelease(handle));
}

TEST(every_kind_of_allocation_takes_cached_memory, .modes = INTERCEPT_ON, .exclusive = true,
     .env = {"GPUMEM_SIM_MEMORY=1G", "GPUMEM_CACHE_MAX=512M"})
{
    static const enum kind kinds[] = {PLAIN, PITCHED, NCCL, ASYNC, POOL};
    const size_t wanted = CACHED * 3 / 4;
    crowd_the_device();

    doing("sizing a workspace from cudaMemGetInfo");
    size_t before = free_device_bytes();
    fill_the_cache();
    CHECK_LE(before - SLACK / 4, free_device_bytes());
    CHECK_LE(free_device_bytes(), before + SLACK / 4);
    CHECK_OK(cudaFree(cuda_alloc(free_device_bytes() - SLACK / 2)));

    doing("cuMemCreate");
    fill_the_cache();
    create_and_release(wanted);

    for (size_t i = 0; i < COUNT(kinds); i++) {
        doing("%s memory", kind_name(kinds[i]));
        fill_the_cache();
        buffer_free(buffer_new(kinds[i], wanted));
        CHECK_OK(gpumem_trim());
    }

    doing("more than there is");
    void *ptr;
    fill_the_cache();
    CHECK_EQ(cudaMalloc(&ptr, 2 * CACHED), cudaErrorMemoryAllocation);
}

static struct gate gate;

static void allocate_or_open_the_gate(int index)
{
    CHECK_OK(cudaSetDevice(0));
    if (index == 0) {
        write_pattern(nccl_alloc(CACHED), PAGE, 1);
    } else {
        sleep_ms(100);
        gate_open(&gate);
        /* It reports a write to memory that had gone. */
        CHECK_OK(cudaDeviceSynchronize());
    }
}

TEST(out_of_memory_waits_for_blocks_that_are_still_written, .needs = SIMULATOR,
     .modes = INTERCEPT_ON, .env = {"GPUMEM_SIM_MEMORY=1G"})
{
    crowd_the_device();
    char *block = nccl_alloc(CACHED / 2);
    gate_close(&gate);
    CHECK_OK(cudaMemsetAsync(block, 1, PAGE, gate.stream));
    CHECK_OK(ncclMemFree(block));
    run_threads(2, allocate_or_open_the_gate);
}

TEST(free_memory_counts_only_the_current_devices_cache, .needs = SIMULATOR, .devices = 2)
{
    use_device(1);
    size_t before = free_device_bytes();
    use_device(0);
    CHECK_OK(ncclMemFree(nccl_alloc(CACHED)));
    CHECK_EQ(free_device_bytes(), before);
    use_device(1);
    CHECK_EQ(free_device_bytes(), before);
}

TEST(the_default_cap_is_a_quarter_of_a_small_device, .needs = SIMULATOR, .modes = INTERCEPT_ON,
     .env = {"GPUMEM_SIM_MEMORY=32M"})
{
    char *blocks[8];
    for (size_t i = 0; i < COUNT(blocks); i++) {
        blocks[i] = nccl_alloc(PAGE);
    }
    for (size_t i = 0; i < COUNT(blocks); i++) {
        CHECK_OK(ncclMemFree(blocks[i]));
    }
    WAIT_UNTIL(stats().pending_bytes == 0 && stats().cached_bytes == 8 * MIB);
}
