/* The programs link neither gpumem nor NCCL, so one binary runs on stock MPICH and on gpumem. */
#include "buffers.h"

#include <cuda.h>
#include <gpumem/gpumem.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef int nccl_alloc_fn(void **ptr, size_t size);
typedef int nccl_free_fn(void *ptr);

const char *const kind_names[KINDS] = {
    "cudaMalloc", "ncclMemAlloc",    "stock-ncclMemAlloc", "vmm",    "untyped-vmm",
    "pool",       "cudaMallocAsync", "managed",            "pinned", "host",
};
int rank;
void (*after_failure)(void);
static int device;

static void start_cuda(void)
{
    int devices;
    MUST(cudaGetDeviceCount(&devices));
    device = rank % devices;
    MUST(cudaSetDevice(device));
}

void start(int *argc, char ***argv, int thread_level)
{
    int provided;
    setvbuf(stdout, NULL, _IOLBF, 0);
    const char *early_rank = getenv("OMPI_COMM_WORLD_RANK");
    if (early_rank != NULL && getenv("CUDA_BEFORE_MPI") != NULL) {
        rank = atoi(early_rank);
        start_cuda();
    }
    MUST(MPI_Init_thread(argc, argv, thread_level, &provided));
    MUST(MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN));
    MUST(MPI_Comm_rank(MPI_COMM_WORLD, &rank));
    start_cuda();
}

void fail(const char *format, ...)
{
    char text[256];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    printf("FAIL rank %d: %s\n", rank, text);
    if (after_failure != NULL) {
        after_failure();
    }
    _Exit(1);
}

bool on_simulator(void)
{
    return dlsym(RTLD_DEFAULT, "gpumem_sim_counts") != NULL;
}

bool on_gpumem(void)
{
    return dlsym(RTLD_DEFAULT, "gpumem_version") != NULL;
}

uint64_t cache_hits(enum kind kind)
{
    gpumem_stats_t stats;
    if (!on_gpumem()) {
        fail("gpumem is not loaded");
    }
    if (!LOOK_UP(gpumem_is_intercepting)()) {
        fail("the interception is off: %s", LOOK_UP(gpumem_last_error)());
    }
    MUST(LOOK_UP(gpumem_get_stats)(&stats, sizeof stats));
    return kind == NCCL ? stats.hits : stats.malloc_hits;
}

static struct nccl_allocator {
    nccl_alloc_fn *alloc;
    nccl_free_fn *free;
} nccl_allocators[KINDS];

static const struct nccl_allocator *nccl_allocator(enum kind kind)
{
    struct nccl_allocator *allocator = &nccl_allocators[kind];
    if (allocator->alloc == NULL && kind == NCCL) {
        allocator->alloc = (nccl_alloc_fn *)dlsym(RTLD_DEFAULT, "ncclMemAlloc");
        allocator->free = (nccl_free_fn *)dlsym(RTLD_DEFAULT, "ncclMemFree");
    } else if (allocator->alloc == NULL && !on_simulator()) {
        void *nccl = dlopen("libnccl.so.2", RTLD_NOW);
        allocator->alloc = nccl ? (nccl_alloc_fn *)dlsym(nccl, "pncclMemAlloc") : NULL;
        allocator->free = nccl ? (nccl_free_fn *)dlsym(nccl, "pncclMemFree") : NULL;
    }
    return allocator;
}

bool kind_is_available(enum kind kind)
{
    return (kind != NCCL && kind != STOCK_NCCL) || nccl_allocator(kind)->alloc != NULL;
}

static size_t whole_segments(size_t size)
{
    return (size + SEGMENT - 1) / SEGMENT * SEGMENT;
}

void map_memory(char *at, size_t size, enum kind kind)
{
    CUmemAllocationProp properties = {
        .type = CU_MEM_ALLOCATION_TYPE_PINNED,
        .requestedHandleTypes = kind == UNTYPED ? 0 : CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
        .location = {.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = device},
    };
    CUmemAccessDesc access = {properties.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    CUmemGenericAllocationHandle handle;
    MUST(cuMemCreate(&handle, size, &properties, 0));
    MUST(cuMemMap((CUdeviceptr)at, size, 0, handle, 0));
    MUST(cuMemRelease(handle));
    MUST(cuMemSetAccess((CUdeviceptr)at, size, &access, 1));
}

void map_segment(char *at, enum kind kind)
{
    map_memory(at, SEGMENT, kind);
}

static void *map_by_hand(size_t size, enum kind kind)
{
    CUdeviceptr base;
    MUST(cuMemAddressReserve(&base, size, 0, 0, 0));
    for (size_t offset = 0; offset < size; offset += SEGMENT) {
        map_segment((char *)base + offset, kind);
    }
    return (void *)base;
}

static void *allocate_from_exportable_pool(size_t size)
{
    static CUmemoryPool pool;
    if (pool == NULL) {
        CUmemPoolProps properties = {
            .allocType = CU_MEM_ALLOCATION_TYPE_PINNED,
            .handleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
            .location = {.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = device},
        };
        MUST(cuMemPoolCreate(&pool, &properties));
    }
    CUdeviceptr ptr;
    MUST(cuMemAllocFromPoolAsync(&ptr, size, pool, NULL));
    return (void *)ptr;
}

struct buffer buffer_new(enum kind kind, size_t size)
{
    void *ptr = NULL;
    switch (kind) {
    case PLAIN:
        MUST(cudaMalloc(&ptr, size));
        break;
    case NCCL:
    case STOCK_NCCL:
        MUST(nccl_allocator(kind)->alloc(&ptr, size));
        break;
    case VMM:
    case UNTYPED:
        ptr = map_by_hand(whole_segments(size), kind);
        break;
    case POOL:
        ptr = allocate_from_exportable_pool(size);
        MUST(cudaStreamSynchronize(NULL));
        break;
    case ASYNC:
        MUST(cudaMallocAsync(&ptr, size, NULL));
        MUST(cudaStreamSynchronize(NULL));
        break;
    case MANAGED:
        MUST(cudaMallocManaged(&ptr, size, cudaMemAttachGlobal));
        break;
    case PINNED:
        MUST(cudaMallocHost(&ptr, size));
        break;
    default:
        MUST(posix_memalign(&ptr, 64, size));
    }
    return (struct buffer){kind, ptr, size};
}

void buffer_free(struct buffer buffer)
{
    switch (buffer.kind) {
    case PLAIN:
    case MANAGED:
        MUST(cudaFree(buffer.ptr));
        break;
    case NCCL:
    case STOCK_NCCL:
        MUST(nccl_allocator(buffer.kind)->free(buffer.ptr));
        break;
    case VMM:
    case UNTYPED:
        MUST(cuMemUnmap((CUdeviceptr)buffer.ptr, whole_segments(buffer.size)));
        MUST(cuMemAddressFree((CUdeviceptr)buffer.ptr, whole_segments(buffer.size)));
        break;
    case POOL:
    case ASYNC:
        MUST(cudaFreeAsync(buffer.ptr, NULL));
        /* This lets the pool give its pages back, so that the next buffer has new ones. */
        MUST(cudaStreamSynchronize(NULL));
        break;
    case PINNED:
        MUST(cudaFreeHost(buffer.ptr));
        break;
    default:
        free(buffer.ptr);
    }
}

static uint64_t pattern_word(uint32_t seed, size_t index)
{
    return (uint64_t)seed << 32 | index;
}

void write_pattern(void *ptr, size_t size, uint32_t seed)
{
    uint64_t *words = malloc(size);
    for (size_t i = 0; i < size / sizeof *words; i++) {
        words[i] = pattern_word(seed, i);
    }
    MUST(cudaMemcpy(ptr, words, size, cudaMemcpyDefault));
    /* A copy from pageable memory may return before the bytes have landed. */
    MUST(cudaStreamSynchronize(NULL));
    free(words);
}

void check_pattern(const void *ptr, size_t size, uint32_t seed)
{
    uint64_t *words = malloc(size);
    MUST(cudaMemcpy(words, ptr, size, cudaMemcpyDefault));
    for (size_t i = 0; i < size / sizeof *words; i++) {
        if (words[i] != pattern_word(seed, i)) {
            fail("wrong data: word %zu of %zu bytes is %#lx, not %#lx", i, size, words[i],
                 pattern_word(seed, i));
        }
    }
    free(words);
}

void send_to(int peer, int tag, const void *ptr, size_t size)
{
    if (MPI_Send(ptr, (int)size, MPI_BYTE, peer, tag, MPI_COMM_WORLD) != MPI_SUCCESS) {
        fail("send fails");
    }
}

void receive_from(int peer, int tag, void *ptr, size_t size)
{
    if (MPI_Recv(ptr, (int)size, MPI_BYTE, peer, tag, MPI_COMM_WORLD, MPI_STATUS_IGNORE) != 0) {
        fail("receive fails");
    }
}

static int compare(const void *left, const void *right)
{
    double difference = *(const double *)left - *(const double *)right;
    return (difference > 0) - (difference < 0);
}

double median(double *values, size_t count)
{
    qsort(values, count, sizeof *values, compare);
    return values[count / 2];
}
