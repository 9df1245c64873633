/* The real driver can crash when a query meets an unmap, so gpumem must keep the two apart. */
#include "support.h"

enum { READERS = 3 };

static char *_Atomic freed_block;
static char *range;
static _Atomic bool unmaps_done;

static void unmap_again_and_again(void)
{
    for (long round = 0; round < heavy_rounds(160, 20000); round++) {
        char *block = nccl_alloc(PAGE);
        CHECK_OK(ncclMemFree(block));
        freed_block = block;
        vmm_map(range + PAGE, PAGE, CU_MEM_HANDLE_TYPE_NONE);
        CHECK_OK(gpumem_trim());
        CHECK_OK(cuMemUnmap(DEVICE_ADDRESS(range + PAGE), PAGE));
    }
    unmaps_done = true;
}

static void unmap_or_query(int index)
{
    use_device(0);
    if (index == READERS) {
        unmap_again_and_again();
    }
    for (unsigned round = 0; !unmaps_done; round++) {
        MPL_pointer_attr_t attr;
        void *base;
        uintptr_t size;
        /* The address may have a new block by now. */
        CHECK_OK(MPL_gpu_query_pointer_attr(freed_block, &attr));
        CHECK(attr.type == MPL_GPU_POINTER_UNREGISTERED_HOST || attr.type == MPL_GPU_POINTER_DEV);
        CHECK_OK(MPL_gpu_get_buffer_bounds(range, &base, &size));
        CHECK_EQ(base, range);
        CHECK(size == PAGE || size == 2 * PAGE);
        if (round % 16 == 0) {
            usleep(1);
        }
    }
}

TEST(queries_race_with_releases_and_unmaps, .modes = INTERCEPT_ON)
{
    use_device(0);
    start_mpl();
    range = vmm_reserve(2 * PAGE);
    vmm_map(range, PAGE, CU_MEM_HANDLE_TYPE_NONE);
    run_threads(READERS + 1, unmap_or_query);
    CHECK_BOUNDS(range, range, PAGE);
}
