/* The dma-buf that UCX exports only to close it is kept, for as long as the memory stays. */
#include "answers.h"

#include <sys/stat.h>
#include <unistd.h>

enum { SIZE = 2 * PAGE };

struct export {
    char *ptr;
    size_t size;
    ino_t file;
};

static void export_and_close(void *state)
{
    struct export *it = state;
    struct stat status;
    int fd, is_supported;
    CHECK_OK(cuDeviceGetAttribute(&is_supported, CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED, 0));
    if (!is_supported) {
        skip("needs dma-bufs");
    }
    CHECK_OK(cuMemGetHandleForAddressRange(&fd, DEVICE_ADDRESS(it->ptr), it->size,
                                           CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD, 0));
    CHECK_OK(fstat(fd, &status));
    CHECK_OK(close(fd));
    it->file = status.st_ino;
}

static ino_t detect(char *ptr, size_t size)
{
    struct export export = {ptr, size, 0};
    void (*call)(step_fn *, void *) = symbol_of(UCX, "ucp_memory_detect_slowpath");
    call(export_and_close, &export);
    return export.file;
}

CASE(a_recycled_blocks_dma_buf_is_kept_for_ucxs_detection_alone, .keeps_all = true)
{
    struct export registration = {cuda_alloc(SIZE), SIZE, 0};
    ino_t first = detect(registration.ptr, SIZE);
    CHECK_OK(cudaFree(registration.ptr));
    CHECK(cuda_alloc(SIZE) == registration.ptr);
    CHECK_EQ(detect(registration.ptr, SIZE), first);
    CHECK_NE(detect(registration.ptr, PAGE), first);
    call_back(UCX, export_and_close, &registration);
    CHECK_NE(registration.file, first);
}

static void check_closed_by(char *ptr, void (*end)(char *))
{
    int before = open_descriptors();
    CHECK_EQ(detect(ptr + PAGE, PAGE), detect(ptr + PAGE, PAGE));
    CHECK_EQ(open_descriptors(), before + 1);
    end(ptr);
    WAIT_UNTIL(open_descriptors() == before);
}

static struct buffer current;

static void free_current(char *unused)
{
    (void)unused;
    buffer_free(current);
}

static void free_block(char *ptr)
{
    CHECK_OK(cudaFreeAsync(ptr, NULL));
    CHECK_OK(cudaDeviceSynchronize());
}

static void trim(char *unused)
{
    (void)unused;
    CHECK_OK(gpumem_trim());
}

CASE(a_kept_dma_buf_is_closed_when_its_memory_goes,
     .env = {"GPUMEM_POOL=on", "GPUMEM_CACHE_IDLE=0", "GPUMEM_CACHE=off"})
{
    use_device(0);
    for (int kind = NCCL; kind <= PLAIN; kind++) {
        doing("%s", kind_name((enum kind)kind));
        current = buffer_new((enum kind)kind, SIZE);
        check_closed_by(current.ptr, free_current);
    }
    void *block;
    CHECK_OK(cudaMallocAsync(&block, SIZE, NULL));
    check_closed_by(block, trim);
    check_closed_by(block, free_block);
}

CASE(few_dma_bufs_are_kept)
{
    char *blocks[100];
    for (size_t i = 0; i < COUNT(blocks); i++) {
        blocks[i] = cuda_alloc(PAGE);
    }
    int before = open_descriptors();
    for (size_t i = 0; i < COUNT(blocks); i++) {
        detect(blocks[i], PAGE);
    }
    CHECK_EQ(open_descriptors(), before + 64);
}
