/* The calls that language bindings use. */
#include "triton.h"

TEST(a_block_is_made_on_the_device_asked_for, .devices = 2)
{
    use_device(0);
    start_mpl();
    char *ptr = gpumem_torch_alloc(100, 1, NULL);
    CHECK_TYPE(ptr, MPL_GPU_POINTER_DEV, 1);
    CHECK_EQ(stats().live_blocks, 1);

    char text[] = "there and back";
    char copy[sizeof text] = "";
    CHECK_OK(gpumem_copy(ptr, text, sizeof text, 1));
    CHECK_OK(gpumem_copy(copy, ptr, sizeof text, 1));
    CHECK_CONTAINS(copy, text);
    CHECK_REFUSED(gpumem_copy(NULL, ptr, 1, 1), INVALID, "NULL");
    CHECK_REFUSED(gpumem_torch_alloc(100, 99, NULL), NULL, "no device 99");

    gpumem_torch_free(ptr, 100, 1, NULL);
    CHECK_EQ(stats().live_blocks, 0);
    int device = -1;
    CHECK_OK(gpumem_current_device(&device));
    CHECK_EQ(device, 0);
}

TEST(a_block_outlasts_the_kernel_that_writes_it, .needs = SIMULATOR, .env = {"GPUMEM_CACHE=off"})
{
    use_device(0);
    char *ptr = gpumem_torch_alloc(PAGE, 0, NULL);
    CHECK_OK(SIM(write_later)(new_stream(), DEVICE_ADDRESS(ptr), PAGE, 1, 50));
    gpumem_torch_free(ptr, PAGE, 0, NULL);
    CHECK_OK(cudaDeviceSynchronize());
}
