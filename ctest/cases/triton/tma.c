/* TMA descriptors, against those that the driver makes when asked directly. */
#include "triton.h"

enum { SIZE = GPUMEM_TMA_DESCRIPTOR_SIZE };

static char *tensor;
/* Used from its second byte: a descriptor needs no alignment. */
static char buffer[1 + SIZE + 1];

static void start(void)
{
    use_device(0);
    int has_tma;
    CHECK_OK(cuDeviceGetAttribute(&has_tma, CU_DEVICE_ATTRIBUTE_TENSOR_MAP_ACCESS_SUPPORTED, 0));
    if (!has_tma) {
        skip("needs a GPU with TMA");
    }
    tensor = cuda_alloc(MIB);
}

static void check_descriptor(unsigned rank, int element, unsigned columns, CUtensorMapSwizzle swizzle)
{
    CUtensorMapDataType types[] = {[1] = CU_TENSOR_MAP_DATA_TYPE_UINT8,
                                   [2] = CU_TENSOR_MAP_DATA_TYPE_UINT16,
                                   [4] = CU_TENSOR_MAP_DATA_TYPE_UINT32};
    CUtensorMapL2promotion promotion =
        rank == 1 ? CU_TENSOR_MAP_L2_PROMOTION_NONE : CU_TENSOR_MAP_L2_PROMOTION_L2_128B;
    CUtensorMap expected = {0};
    CHECK_OK(cuTensorMapEncodeTiled(&expected, types[element], rank, tensor, (cuuint64_t[]){512, 100},
                                    (cuuint64_t[]){512 * element}, (cuuint32_t[]){columns, 8},
                                    (cuuint32_t[]){1, 1}, CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle,
                                    promotion, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE));
    CHECK_OK(memcmp(buffer + 1, &expected, SIZE));
    CHECK(buffer[0] == 0 && buffer[1 + SIZE] == 0);
}

TEST(descriptors_follow_tritons_conventions, .modes = INTERCEPT_ON)
{
    start();
    const struct {
        unsigned asked_bytes;
        unsigned copied_bytes;
        CUtensorMapSwizzle swizzle;
    } rows[] = {
        {32, 32, CU_TENSOR_MAP_SWIZZLE_32B},
        {64, 64, CU_TENSOR_MAP_SWIZZLE_64B},
        {128, 128, CU_TENSOR_MAP_SWIZZLE_128B},
        {512, 128, CU_TENSOR_MAP_SWIZZLE_128B},
    };
    for (int element = 1; element <= 4; element *= 2) {
        doing("elements of %d bytes", element);
        CHECK_OK(gpumem_kernel_tma_1d(tensor, 512, 256, element, buffer + 1, SIZE));
        check_descriptor(1, element, 256, CU_TENSOR_MAP_SWIZZLE_NONE);
        for (size_t i = 0; i < COUNT(rows); i++) {
            unsigned columns = rows[i].asked_bytes / element;
            CHECK_OK(gpumem_kernel_tma_2d(tensor, 100, 512, 8, columns, element, buffer + 1, SIZE + 1));
            check_descriptor(2, element, rows[i].copied_bytes / element, rows[i].swizzle);
        }
    }
    CHECK_OK(gpumem_kernel_tma_1d(tensor, 1001, 32, 1, buffer, SIZE));
    CHECK_OK(gpumem_kernel_tma_2d(tensor, 1ull << 32, 1ull << 32, 256, 32, 4, buffer, SIZE));
}

#define REFUSED_1D(cause, ...) CHECK_REFUSED(gpumem_kernel_tma_1d(__VA_ARGS__), INVALID, cause)
#define REFUSED_2D(cause, ...) CHECK_REFUSED(gpumem_kernel_tma_2d(__VA_ARGS__), INVALID, cause)

TEST(a_bad_descriptor_request_writes_nothing, .needs = SIMULATOR, .modes = INTERCEPT_ON)
{
    start();
    REFUSED_1D("1, 2, or 4", tensor, 512, 64, 8, buffer, SIZE);
    REFUSED_1D("at least 32", tensor, 512, 16, 1, buffer, SIZE);
    REFUSED_1D("multiple of 16", tensor, 512, 40, 1, buffer, SIZE);
    REFUSED_1D("1 to 256", tensor, 512, 272, 1, buffer, SIZE);
    REFUSED_1D("1 to 2^32", tensor, 0, 64, 1, buffer, SIZE);
    REFUSED_1D("1 to 2^32", tensor, UINT64_MAX, 64, 4, buffer, SIZE);
    REFUSED_1D("address", tensor + 8, 512, 64, 1, buffer, SIZE);
    REFUSED_1D("address", NULL, 512, 64, 1, buffer, SIZE);
    REFUSED_1D("needs 128 bytes", tensor, 512, 64, 1, buffer, SIZE - 1);
    REFUSED_1D("descriptor is NULL", tensor, 512, 64, 1, NULL, SIZE);

    REFUSED_2D("1, 2, or 4", tensor, 64, 64, 8, 64, 3, buffer, SIZE);
    REFUSED_2D("32, 64, or at least 128", tensor, 64, 64, 8, 16, 1, buffer, SIZE);
    REFUSED_2D("32, 64, or at least 128", tensor, 64, 64, 8, 48, 1, buffer, SIZE);
    REFUSED_2D("1 to 256", tensor, 64, 64, UINT32_MAX, 64, 1, buffer, SIZE);
    REFUSED_2D("number of rows", tensor, (1ull << 32) + 1, 64, 8, 64, 1, buffer, SIZE);
    REFUSED_2D("number of columns", tensor, 64, 1ull << 62, 8, 64, 4, buffer, SIZE);
    REFUSED_2D("a row must be a multiple of 16", tensor, 64, 72, 8, 64, 1, buffer, SIZE);

    CHECK_OK(SIM(fail)("cuTensorMapEncodeTiled", 1, CUDA_ERROR_NOT_SUPPORTED));
    CHECK_REFUSED(gpumem_kernel_tma_1d(tensor, 512, 64, 1, buffer, SIZE), GPUMEM_ERR_DRIVER,
                  "cuTensorMapEncodeTiled");
    CHECK_OK(memcmp(buffer, (char[sizeof buffer]){0}, sizeof buffer));
}
