/* What ncclMemAlloc and ncclMemFree return, and what a block is. */
#include "support.h"

TEST(return_codes_are_those_of_stock_nccl, .keeps_all = true)
{
    void *ptr = &ptr;
    use_device(0);
    CHECK_OK(ncclMemFree(nccl_alloc(1)));
    struct usage before = usage_now();

    CHECK_OK(ncclMemAlloc(&ptr, 0));
    CHECK_EQ(ptr, NULL);
    CHECK_REFUSED(ncclMemAlloc(NULL, MIB), NCCL_CUDA_ERROR, "null");
    CHECK_REFUSED(ncclMemAlloc(&ptr, 1024 * GIB), NCCL_CUDA_ERROR, "memory");
    CHECK_REFUSED(ncclMemAlloc(&ptr, SIZE_MAX), NCCL_CUDA_ERROR, "");
    CHECK_REFUSED(ncclMemAlloc(&ptr, SIZE_MAX - PAGE), NCCL_CUDA_ERROR, "");

    char *block = nccl_alloc(2 * PAGE);
    char *plain = cuda_alloc(MIB);
    write_pattern(block, 2 * PAGE, 1);
    write_pattern(plain, MIB, 2);
    CHECK_OK(ncclMemFree(NULL));
    CHECK_REFUSED(ncclMemFree(&ptr), NCCL_CUDA_ERROR, format_text("%p", (void *)&ptr));
    CHECK_REFUSED(ncclMemFree(plain), NCCL_CUDA_ERROR, format_text("%p", plain));
    CHECK_REFUSED(ncclMemFree(block + 1), NCCL_CUDA_ERROR, format_text("%p", block + 1));
    CHECK_REFUSED(ncclMemFree(block + PAGE), NCCL_CUDA_ERROR, format_text("%p", block + PAGE));
    CHECK_EQ(cudaFree(block), cudaErrorInvalidValue);
    CHECK_PATTERN(block, 2 * PAGE, 1);
    CHECK_PATTERN(plain, MIB, 2);

    CHECK_OK(cudaFree(plain));
    CHECK_OK(ncclMemFree(block));
    CHECK_REFUSED(ncclMemFree(block), NCCL_CUDA_ERROR, format_text("%p", block));
    wait_until_clean();
    CHECK_REFUSED(ncclMemFree(block), NCCL_CUDA_ERROR, format_text("%p", block));
    CHECK_NO_LEAKS(before);
}

static CUmemAllocationProp properties_of(void *block)
{
    CUmemGenericAllocationHandle handle;
    CUmemAllocationProp properties;
    CHECK_OK(cuMemRetainAllocationHandle(&handle, block));
    CHECK_OK(cuMemGetAllocationPropertiesFromHandle(&properties, handle));
    CHECK_OK(cuMemRelease(handle));
    return properties;
}

static int attribute(CUdevice_attribute name)
{
    int value = 0;
    cuDeviceGetAttribute(&value, name, current_device());
    return value;
}

static bool fabric_works(void)
{
    CUmemAllocationProp properties =
        vmm_properties(CU_MEM_HANDLE_TYPE_FABRIC | CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
    CUmemGenericAllocationHandle handle;
    return cuMemCreate(&handle, PAGE, &properties, 0) == CUDA_SUCCESS &&
           cuMemRelease(handle) == CUDA_SUCCESS;
}

TEST(a_block_is_a_whole_allocation_that_nccl_can_register)
{
    static const size_t sizes[][2] = {
        {1, PAGE}, {3 * PAGE, 3 * PAGE}, {PAGE + 1, 2 * PAGE}, {PAGE - 1, PAGE}, {PAGE, PAGE},
    };
    /* As a program's very first CUDA call. */
    char *first = nccl_alloc(1);
    CHECK_ZERO(first, PAGE);
    CHECK_OK(ncclMemFree(first));

    bool fabric = fabric_works();
    CHECK_EQ(stats().fabric_fallbacks,
             !fabric && attribute(CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_FABRIC_SUPPORTED));
    for (size_t i = 0; i < COUNT(sizes); i++) {
        doing("%zu bytes", sizes[i][0]);
        size_t rounded = sizes[i][1];
        char *block = nccl_alloc(sizes[i][0]);
        CUdeviceptr base;
        size_t size;
        CHECK_OK(cuMemGetAddressRange(&base, &size, DEVICE_ADDRESS(block + rounded - 1)));
        CHECK_EQ(base, block);
        CHECK_EQ(size, rounded);
        CHECK_EQ(base % PAGE, 0);

        CUmemAllocationProp properties = properties_of(block);
        CHECK_OK(cuMemGetAllocationGranularity(&size, &properties,
                                               CU_MEM_ALLOC_GRANULARITY_RECOMMENDED));
        CHECK_EQ(size, PAGE);
        CHECK_EQ(properties.requestedHandleTypes, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR |
                                                      (fabric ? CU_MEM_HANDLE_TYPE_FABRIC : 0));
        CHECK_EQ(properties.allocFlags.gpuDirectRDMACapable,
                 attribute(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED));

        CHECK_ZERO(block, rounded);
        write_pattern(block, rounded, 1);
        CHECK_OK(ncclMemFree(block));
        wait_until_clean();
    }
}

TEST(a_block_laid_out_as_stock_nccl_does_it_is_freed, .keeps_all = true)
{
    use_device(0);
    record_frees(0);
    struct usage before = usage_now();
    /* Stock NCCL keeps the handle's reference until the free. */
    char *block = vmm_reserve(2 * PAGE);
    CUmemGenericAllocationHandle handle;
    vmm_map(block, 2 * PAGE, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
    CHECK_OK(cuMemRetainAllocationHandle(&handle, block));

    CHECK_OK(ncclMemFree(block));
    CHECK_FREED(block, 2 * PAGE);
    CHECK_UNKNOWN(block);
    CHECK_EQ(stats().cached_blocks, 0);
    CHECK_NO_LEAKS(before);
}

struct fabric_mode {
    const char *name;
    int refusals;
    CUmemAllocationHandleType fabric;
};

static void allocate_on_both_devices(void *state)
{
    const struct fabric_mode *mode = state;
    for (int device = 0; device < 2; device++) {
        use_device(device);
        /* Whatever gpumem allocates to test itself comes first. */
        gpumem_is_intercepting();
        uint64_t before = SIM(calls)("cuMemCreate");
        for (int i = 0; i < 3; i++) {
            CHECK_EQ(properties_of(nccl_alloc(1)).requestedHandleTypes,
                     CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR | mode->fabric);
        }
        CHECK_EQ(SIM(calls)("cuMemCreate") - before, 3 + mode->refusals);
        CHECK_EQ(stats().fabric_fallbacks, (device + 1) * mode->refusals);
    }
}

TEST(fabric_is_tried_first_and_a_refusal_is_remembered, .needs = SIMULATOR, .devices = 2)
{
    struct fabric_mode modes[] = {
        {"working", 0, CU_MEM_HANDLE_TYPE_FABRIC},
        {"not-permitted", 1, 0},
        {"not-supported", 1, 0},
        {"unsupported", 0, 0},
    };
    for (size_t i = 0; i < COUNT(modes); i++) {
        doing("fabric %s", modes[i].name);
        IN_NEW_PROCESS(LIST(format_text("GPUMEM_SIM_FABRIC=%s", modes[i].name)),
                       allocate_on_both_devices, &modes[i]);
    }
}

TEST(running_out_of_memory_does_not_give_up_fabric, .needs = SIMULATOR,
     .env = {"GPUMEM_SIM_FABRIC=working"})
{
    void *ptr;
    CHECK_REFUSED(ncclMemAlloc(&ptr, 1024 * GIB), NCCL_CUDA_ERROR, "memory");
    CHECK(properties_of(nccl_alloc(1)).requestedHandleTypes & CU_MEM_HANDLE_TYPE_FABRIC);
    CHECK_EQ(stats().fabric_fallbacks, 0);
}
