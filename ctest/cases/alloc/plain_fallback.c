/* Where NCCL would not use VMM, ncclMemAlloc is cudaMalloc. */
#include "support.h"

static void allocate_and_free(void *state)
{
    bool expect_vmm = *(bool *)state;
    CUmemGenericAllocationHandle handle;
    record_frees(0);
    char *block = nccl_alloc(1000);
    CHECK_EQ(cuMemRetainAllocationHandle(&handle, block) == CUDA_SUCCESS, expect_vmm);
    CHECK_BOUNDS(block + 999, block, expect_vmm ? PAGE : 1000);
    write_pattern(block, 1000, 1);
    CHECK_PATTERN(block, 1000, 1);
    CHECK_OK(ncclMemFree(block));
    CHECK_FREED(block, expect_vmm ? PAGE : 1000);
    CHECK_EQ(stats().live_blocks, 0);
    CHECK_REFUSED(ncclMemFree(block), NCCL_CUDA_ERROR, "");
}

static void expect_vmm(bool vmm, const char *const *env)
{
    doing("%s", env[0]);
    IN_NEW_PROCESS(env, allocate_and_free, &vmm);
}

TEST(cumem_disabled_gives_plain_memory, .env = {"NCCL_CUMEM_ENABLE=0"})
{
    bool vmm = false;
    allocate_and_free(&vmm);
    /* Stock NCCL then frees whatever cudaFree does. */
    CHECK_OK(ncclMemFree(cuda_alloc(MIB)));
}

TEST(a_device_without_vmm_gives_plain_memory, .needs = SIMULATOR)
{
    expect_vmm(false, LIST("GPUMEM_SIM_VMM=0"));
}

static const char *write_conf(const char *name, const char *text)
{
    const char *path = format_text("%s/%s", scratch_dir(), name);
    FILE *file = fopen(path, "w");
    CHECK(file != NULL && fputs(text, file) >= 0);
    CHECK_OK(fclose(file));
    return path;
}

TEST(cumem_enable_is_read_as_nccl_reads_it, .needs = SIMULATOR, .modes = INTERCEPT_ON)
{
    expect_vmm(true, LIST("NCCL_CUMEM_ENABLE=1"));
    expect_vmm(true, LIST("NCCL_CUMEM_ENABLE=-2"));
    expect_vmm(true, LIST("NCCL_CUMEM_ENABLE="));
    expect_vmm(false, LIST("NCCL_CUMEM_ENABLE=-1"));
    expect_vmm(false, LIST("NCCL_CUMEM_ENABLE=0x0"));
    expect_vmm(false, LIST("NCCL_CUMEM_ENABLE=off", "GPUMEM_LOG=error"));

    const char *off = write_conf("off.conf", "# tuning\nNCCL_DEBUG=WARN\nNCCL_CUMEM_ENABLE=0\n");
    const char *on = write_conf("on.conf", "#NCCL_CUMEM_ENABLE=0\n");
    expect_vmm(false, LIST(format_text("NCCL_CONF_FILE=%s", off)));
    expect_vmm(true, LIST(format_text("NCCL_CONF_FILE=%s", on)));
    expect_vmm(true, LIST("NCCL_CUMEM_ENABLE=1", format_text("NCCL_CONF_FILE=%s", off)));

    write_conf(".nccl.conf", "NCCL_CUMEM_ENABLE=0");
    expect_vmm(false, LIST(format_text("HOME=%s", scratch_dir())));
}
