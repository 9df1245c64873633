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

static void create_and_release(size_t size)
{
    CUmemAllocationProp properties = vmm_properties(CU_MEM_HANDLE_TYPE_NONE);
    CUmemGenericAllocationHandle handle;
    CHECK_OK(cuMemCreate(&handle, size, &properties, 0));
    CHECK_OK(cuMemRelease(handle));
}

/* The size is out of reach for as long as the cache is full. */
static size_t fill_the_cache_and_plan(void)
{
    CHECK_OK(gpumem_trim());
    fill_the_cache();
    return (free_device_bytes() - CACHED / 2) / PAGE * PAGE;
}

TEST(every_kind_of_allocation_takes_cached_memory, .modes = INTERCEPT_ON, .exclusive = true,
     .keeps_all = true, .env = {"GPUMEM_SIM_MEMORY=1G", "GPUMEM_CACHE_MAX=512M"})
{
    static const enum kind kinds[] = {PLAIN, NCCL, ASYNC, POOL};
    void *ptr;
    size_t pitch;
    use_device(0);
    CHECK_OK(ncclMemFree(nccl_alloc(PAGE)));
    wait_until_clean();
    CHECK_OK(gpumem_trim());

    doing("sizing a workspace from cudaMemGetInfo");
    size_t before = free_device_bytes();
    fill_the_cache();
    CHECK_LE(before - SLACK / 4, free_device_bytes());
    CHECK_LE(free_device_bytes(), before + SLACK / 4);
    CHECK_OK(cudaFree(cuda_alloc(free_device_bytes() - SLACK / 2)));

    doing("cuMemCreate");
    create_and_release(fill_the_cache_and_plan());

    doing("pitched memory");
    CHECK_OK(cudaMallocPitch(&ptr, &pitch, PAGE, fill_the_cache_and_plan() / PAGE));
    CHECK_OK(cudaFree(ptr));

    for (size_t i = 0; i < COUNT(kinds); i++) {
        doing("%s memory", kind_name(kinds[i]));
        buffer_free(buffer_new(kinds[i], fill_the_cache_and_plan()));
    }

    doing("more than there is");
    CHECK_EQ(cudaMalloc(&ptr, fill_the_cache_and_plan() + CACHED), cudaErrorMemoryAllocation);
}

TEST(free_memory_counts_only_the_current_devices_cache, .needs = SIMULATOR, .devices = 2,
     .keeps_all = true)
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
     .env = {"GPUMEM_SIM_MEMORY=32M"}, .keeps_all = true)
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
