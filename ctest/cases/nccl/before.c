/* gpumem is linked ahead of NCCL. */
#include <nccl.h>

#include "support.h"

TEST(gpumem_serves_the_allocation, .modes = INTERCEPT_ON)
{
    CHECK_EQ(gpumem_serves_nccl(), 1);
    nccl_alloc(MIB);
    CHECK_EQ(stats().live_blocks, 1);
}

TEST(stock_nccl_gives_the_same_codes_and_its_memory_can_be_freed, .needs = GPU,
     .env = {"GPUMEM_LOG=off"})
{
    static const size_t sizes[] = {0, 1024 * GIB, SIZE_MAX};
    void *ptr;
    use_device(0);
    record_frees(0);
    for (size_t i = 0; i < COUNT(sizes); i++) {
        CHECK_EQ(ncclMemAlloc(&ptr, sizes[i]), pncclMemAlloc(&ptr, sizes[i]));
    }
    CHECK_EQ(ncclMemAlloc(NULL, MIB), pncclMemAlloc(NULL, MIB));
    CHECK_EQ(ncclMemFree(NULL), pncclMemFree(NULL));
    CHECK_EQ(ncclMemFree(&ptr), pncclMemFree(&ptr));

    CHECK_OK(pncclMemAlloc(&ptr, PAGE + 1));
    CHECK_BOUNDS(ptr, ptr, 2 * PAGE);
    CHECK_OK(ncclMemFree(ptr));
    CHECK_FREED(ptr, 2 * PAGE);
    CHECK_UNKNOWN(ptr);
}

/* Up to 2.29, NCCL finds the home directory in the password file. */
TEST(nccl_conf_is_read_from_where_the_loaded_nccl_reads_it, .modes = INTERCEPT_ON)
{
    int version;
    CHECK_OK(ncclGetVersion(&version));
    FILE *file = fopen(format_text("%s/.nccl.conf", getenv("HOME")), "w");
    CHECK(file != NULL && fputs("NCCL_CUMEM_ENABLE=0\n", file) >= 0 && fclose(file) == 0);
    nccl_alloc(MIB);
    CHECK_EQ(stats().live_blocks, version < NCCL_VERSION(2, 30, 0));
}
