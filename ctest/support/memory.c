/* Memory of every kind, and its contents. */
#include "support.h"

#include <pthread.h>
#include <sys/mman.h>

const char *kind_name(enum kind kind)
{
    static const char *const names[KINDS] = {
        [NCCL] = "nccl",         [PLAIN] = "plain",     [VMM] = "vmm",
        [POOL] = "pool",         [PITCHED] = "pitched", [ASYNC] = "async",
        [MANAGED] = "managed",   [PINNED] = "pinned",   [REGISTERED] = "registered",
        [PAGEABLE] = "pageable",
    };
    return names[kind];
}

char *nccl_alloc(size_t size)
{
    void *ptr = NULL;
    CHECK_OK(ncclMemAlloc(&ptr, size));
    CHECK(ptr != NULL);
    return ptr;
}

char *cuda_alloc(size_t size)
{
    void *ptr = NULL;
    CHECK_OK(cudaMalloc(&ptr, size));
    return ptr;
}

CUmemAllocationProp vmm_properties(CUmemAllocationHandleType handle_types)
{
    return (CUmemAllocationProp){
        .type = CU_MEM_ALLOCATION_TYPE_PINNED,
        .requestedHandleTypes = handle_types,
        .location = {.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = current_device()},
    };
}

char *vmm_reserve(size_t size)
{
    CUdeviceptr address;
    CHECK_OK(cuMemAddressReserve(&address, size, PAGE, 0, 0));
    return (char *)address;
}

void vmm_map(char *at, size_t size, CUmemAllocationHandleType handle_types)
{
    CUmemAllocationProp properties = vmm_properties(handle_types);
    CUmemAccessDesc access = {properties.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    CUmemGenericAllocationHandle handle;
    CHECK_OK(cuMemCreate(&handle, size, &properties, 0));
    CHECK_OK(cuMemMap(DEVICE_ADDRESS(at), size, 0, handle, 0));
    CHECK_OK(cuMemSetAccess(DEVICE_ADDRESS(at), size, &access, 1));
    CHECK_OK(cuMemRelease(handle));
}

static cudaMemPool_t exportable_pool(void)
{
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static cudaMemPool_t pools[64];
    int device = current_device();
    struct cudaMemPoolProps properties = {
        .allocType = cudaMemAllocationTypePinned,
        .handleTypes = cudaMemHandleTypePosixFileDescriptor,
        .location = {.type = cudaMemLocationTypeDevice, .id = device},
    };
    pthread_mutex_lock(&lock);
    if (pools[device] == NULL) {
        CHECK_OK(cudaMemPoolCreate(&pools[device], &properties));
    }
    pthread_mutex_unlock(&lock);
    return pools[device];
}

struct buffer buffer_new(enum kind kind, size_t size)
{
    void *ptr = NULL;
    size_t pitch;
    switch (kind) {
    case NCCL:
        ptr = nccl_alloc(size);
        break;
    case PLAIN:
        ptr = cuda_alloc(size);
        break;
    case VMM:
        size = (size + PAGE - 1) / PAGE * PAGE;
        ptr = vmm_reserve(size);
        for (size_t offset = 0; offset < size; offset += PAGE) {
            vmm_map((char *)ptr + offset, PAGE, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
        }
        break;
    case POOL:
        CHECK_OK(cudaMallocFromPoolAsync(&ptr, size, exportable_pool(), NULL));
        CHECK_OK(cudaStreamSynchronize(NULL));
        break;
    case PITCHED:
        CHECK_OK(cudaMallocPitch(&ptr, &pitch, (size + 1) / 2, 2));
        size = 2 * pitch;
        break;
    case ASYNC:
        CHECK_OK(cudaMallocAsync(&ptr, size, NULL));
        CHECK_OK(cudaStreamSynchronize(NULL));
        break;
    case MANAGED:
        CHECK_OK(cudaMallocManaged(&ptr, size, cudaMemAttachGlobal));
        break;
    case PINNED:
        CHECK_OK(cudaMallocHost(&ptr, size));
        break;
    default:
        ptr = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        CHECK(ptr != MAP_FAILED);
        if (kind == REGISTERED) {
            CHECK_OK(cudaHostRegister(ptr, size, cudaHostRegisterDefault));
        }
    }
    return (struct buffer){.kind = kind, .ptr = ptr, .size = size};
}

void buffer_free(struct buffer buffer)
{
    switch (buffer.kind) {
    case NCCL:
        CHECK_OK(ncclMemFree(buffer.ptr));
        break;
    case VMM:
        CHECK_OK(cuMemUnmap(DEVICE_ADDRESS(buffer.ptr), buffer.size));
        CHECK_OK(cuMemAddressFree(DEVICE_ADDRESS(buffer.ptr), buffer.size));
        break;
    case POOL:
    case ASYNC:
        CHECK_OK(cudaFreeAsync(buffer.ptr, NULL));
        CHECK_OK(cudaStreamSynchronize(NULL));
        break;
    case PINNED:
        CHECK_OK(cudaFreeHost(buffer.ptr));
        break;
    case REGISTERED:
        CHECK_OK(cudaHostUnregister(buffer.ptr));
        CHECK_OK(munmap(buffer.ptr, buffer.size));
        break;
    case PAGEABLE:
        CHECK_OK(munmap(buffer.ptr, buffer.size));
        break;
    default:
        CHECK_OK(cudaFree(buffer.ptr));
    }
}

static cudaGraphExec_t capture_allocation(cudaStream_t stream, size_t size, void **kept, unsigned flags)
{
    void *ptr;
    cudaGraph_t graph;
    cudaGraphExec_t executable;
    CHECK_OK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal));
    CHECK_OK(cudaMallocAsync(kept ? kept : &ptr, size, stream));
    CHECK_OK(kept ? cudaSuccess : cudaFreeAsync(ptr, stream));
    CHECK_OK(cudaStreamEndCapture(stream, &graph));
    CHECK_OK(cudaGraphInstantiate(&executable, graph, flags));
    CHECK_OK(cudaGraphDestroy(graph));
    return executable;
}

cudaGraphExec_t graph_that_allocates(cudaStream_t stream, size_t size, void **kept)
{
    return capture_allocation(stream, size, kept, 0);
}

cudaGraphExec_t graph_that_reallocates(cudaStream_t stream, size_t size)
{
    void *result;
    return capture_allocation(stream, size, &result, cudaGraphInstantiateFlagAutoFreeOnLaunch);
}

void run_graph(cudaGraphExec_t executable, cudaStream_t stream)
{
    CHECK_OK(cudaGraphLaunch(executable, stream));
    CHECK_OK(cudaStreamSynchronize(stream));
}

char *graph_alloc(size_t size, cudaGraphExec_t *launched)
{
    void *ptr;
    cudaStream_t stream = new_stream();
    *launched = graph_that_allocates(stream, size, &ptr);
    run_graph(*launched, stream);
    CHECK_OK(cudaStreamDestroy(stream));
    return ptr;
}

CUmodule module_load(char **table)
{
    static const char ptx[] = ".version 7.0\n"
                              ".target sm_75\n"
                              ".address_size 64\n"
                              ".visible .global .align 4 .b8 table[4096];\n"
                              ".visible .entry idle() { ret; }\n";
    CUmodule module;
    CUdeviceptr address;
    CHECK_OK(cuModuleLoadData(&module, ptx));
    CHECK_OK(cuModuleGetGlobal(&address, NULL, module, "table"));
    *table = (char *)address;
    return module;
}

static uint32_t pattern_word(size_t index, uint32_t seed)
{
    return seed == 0 ? 0 : seed * 0x9e3779b1u + (uint32_t)index;
}

void write_pattern(void *ptr, size_t size, uint32_t seed)
{
    uint32_t *words = malloc(size);
    CHECK(words != NULL && size % sizeof *words == 0);
    for (size_t i = 0; i < size / sizeof *words; i++) {
        words[i] = pattern_word(i, seed);
    }
    CHECK_OK(cudaMemcpy(ptr, words, size, cudaMemcpyHostToDevice));
    /* A copy from pageable memory may return before the bytes arrive. */
    CHECK_OK(cudaStreamSynchronize(NULL));
    free(words);
}

void check_pattern_at(const char *file, int line, const void *ptr, size_t size, uint32_t seed)
{
    uint32_t *words = malloc(size);
    CHECK(words != NULL && size % sizeof *words == 0);
    int status = cudaMemcpy(words, ptr, size, cudaMemcpyDeviceToHost);
    if (status != cudaSuccess) {
        fail_at(file, line, "reading %zu bytes at %p gave error %d", size, ptr, status);
    }
    for (size_t i = 0; i < size / sizeof *words; i++) {
        if (words[i] != pattern_word(i, seed)) {
            fail_at(file, line, "%p + %zu holds %#x, not %#x of pattern %u", ptr, i * sizeof *words,
                    words[i], pattern_word(i, seed), seed);
        }
    }
    free(words);
}
