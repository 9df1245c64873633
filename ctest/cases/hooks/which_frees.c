/* Which frees run the hooks. */
#include "support.h"

/* MPICH's hook asks for the bounds; others read the memory one last time. */
static void expect_live_memory(void *base, size_t size, void *user)
{
    (void)user;
    CHECK_BOUNDS((char *)base + size - 1, base, size);
    CHECK_PATTERN(base, KIB, 1);
}

static char *patterned(char *ptr)
{
    write_pattern(ptr, KIB, 1);
    return ptr;
}

TEST(hooks_run_once_before_device_memory_goes)
{
    uint64_t id;
    use_device(0);
    record_frees(0);
    CHECK_OK(gpumem_free_hook_add(expect_live_memory, NULL, 0, &id));
    for (enum kind kind = 0; kind <= MANAGED; kind++) {
        doing("%s memory", kind_name(kind));
        struct buffer buffer = buffer_new(kind, PAGE);
        patterned(buffer.ptr);
        buffer_free(buffer);
        if (intercept_mode() || (kind != VMM && kind != POOL && kind != ASYNC)) {
            CHECK_FREED(buffer.ptr, buffer.size);
        }
        CHECK_NOTHING_FREED();
    }

    doing("each free function");
    char *ptr = patterned(cuda_alloc(KIB));
    CHECK_OK(cuMemFree_v2(DEVICE_ADDRESS(ptr)));
    CHECK_FREED(ptr, KIB);
    ptr = patterned(cuda_alloc(KIB));
    CHECK_OK(MPL_gpu_free(ptr));
    CHECK_FREED(ptr, KIB);
    ptr = patterned(buffer_new(ASYNC, KIB).ptr);
    CHECK_OK(cudaFree(ptr));
    CHECK_FREED(ptr, KIB);
    cudaGraphExec_t graph;
    ptr = patterned(graph_alloc(KIB, &graph));
    CHECK_OK(cudaFree(ptr));
    CHECK_FREED(ptr, KIB);

    doing("a trim");
    CHECK_OK(gpumem_trim());
    CHECK_NOTHING_FREED();
}

/* MPL declares the unsuffixed function with a full-width pointer. */
#undef cuMemFree
CUresult cuMemFree(CUdeviceptr ptr);

TEST(hooks_skip_what_is_not_the_programs_live_device_memory)
{
    use_device(0);
    record_frees(0);
    char *plain = cuda_alloc(KIB);
    char *block = nccl_alloc(PAGE);
    char *table;
    CUmodule module = module_load(&table);
    struct buffer pinned = buffer_new(PINNED, KIB);
    struct buffer mapped = buffer_new(VMM, PAGE);

    CHECK_OK(cudaFree(NULL));
    CHECK_OK(cuMemFree_v2(0));
    CHECK_OK(cuMemFree(0));
    CHECK_OK(ncclMemFree(NULL));
    CHECK_OK(MPL_gpu_free(NULL));
    CHECK_NOTHING_FREED();

    char *const invalid[] = {plain + 4, (char *)&module, block, table, pinned.ptr, mapped.ptr};
    for (size_t i = 0; i < COUNT(invalid); i++) {
        doing("invalid pointer %zu", i);
        CHECK_EQ(cudaFree(invalid[i]), cudaErrorInvalidValue);
        CHECK_EQ(cudaGetLastError(), cudaErrorInvalidValue);
        CHECK_EQ(cuMemFree_v2(DEVICE_ADDRESS(invalid[i])), CUDA_ERROR_INVALID_VALUE);
        CHECK_NOTHING_FREED();
    }

    doing("host memory");
    buffer_free(pinned);
    buffer_free(buffer_new(REGISTERED, KIB));
    CHECK_NOTHING_FREED();

    doing("a second free");
    CHECK_OK(cuMemFree(DEVICE_ADDRESS(plain)));
    CHECK_FREED(plain, KIB);
    CHECK_EQ(cudaFree(plain), cudaErrorInvalidValue);
    CHECK_NOTHING_FREED();
}

TEST(a_free_that_a_capture_forbids_leaves_the_buffer_alive, .modes = INTERCEPT_ON)
{
    cudaGraph_t graph;
    struct share share = share_new(PLAIN, KIB, 1);
    cudaStream_t stream = new_stream();
    CHECK_OK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    CHECK_EQ(cudaFree(share.ptr), cudaErrorStreamCaptureUnsupported);
    CHECK_EQ(cudaStreamEndCapture(stream, &graph), cudaErrorStreamCaptureInvalidated);

    record_frees(0);
    CHECK_BOUNDS(share.ptr, share.ptr, KIB);
    CHECK_OK(gpumem_ipc_export(share.ptr, &share.handle));
    CHECK_OK(cudaFree(share.ptr));
    CHECK_FREED(share.ptr, KIB);
}

TEST(a_hook_can_ask_for_exported_buffers_only)
{
    use_device(0);
    record_frees(GPUMEM_HOOK_EXPORTED_ONLY);
    for (enum kind kind = NCCL; kind <= PLAIN; kind++) {
        struct share share = share_new(kind, PAGE, 1);
        step_free(&share);
        CHECK_FREED(share.ptr, PAGE);
        /* The same address again, never exported. */
        wait_until_clean();
        buffer_free(buffer_new(kind, PAGE));
        CHECK_NOTHING_FREED();
    }
}

TEST(a_reset_or_a_destroyed_context_frees_its_memory, .modes = INTERCEPT_ON)
{
    use_device(0);
    record_frees(0);
    char *block = nccl_alloc(PAGE);
    struct buffer pinned = buffer_new(PINNED, KIB);
    struct share primary = share_new(PLAIN, KIB, 1);

    CUcontext second = new_context(0);
    char *other = cuda_alloc(2 * KIB);
    CHECK_OK(cuCtxDestroy(second));
    CHECK_FREED(other, 2 * KIB);
    CHECK_UNKNOWN(other);
    CHECK_EQ(gpumem_ipc_is_current(&primary.handle, primary.ptr), 1);

    use_device(0);
    CHECK_OK(cudaDeviceReset());
    CHECK_FREED(primary.ptr, KIB);
    CHECK_UNKNOWN(primary.ptr);
    CHECK_UNKNOWN(pinned.ptr);
    CHECK_EQ(gpumem_ipc_is_current(&primary.handle, primary.ptr), 0);
    CHECK_TYPE(block, MPL_GPU_POINTER_DEV, 0);
}

TEST(only_the_last_release_of_a_primary_context_frees_its_memory, .modes = INTERCEPT_ON)
{
    CUcontext context;
    CUdeviceptr address;
    record_frees(0);
    CHECK_OK(cuInit(0));
    CHECK_OK(cuDevicePrimaryCtxRetain(&context, 0));
    CHECK_OK(cuDevicePrimaryCtxRetain(&context, 0));
    CHECK_OK(cuCtxSetCurrent(context));
    CHECK_OK(cuMemAlloc(&address, KIB));

    CHECK_OK(cuDevicePrimaryCtxRelease(0));
    CHECK_NOTHING_FREED();
    CHECK_TYPE((void *)address, MPL_GPU_POINTER_DEV, 0);
    CHECK_OK(cuDevicePrimaryCtxRelease(0));
    CHECK(!has_context(0));
    CHECK_FREED((void *)address, KIB);
    CHECK_UNKNOWN((void *)address);
}

TEST(a_missed_free_of_an_exported_buffer_is_noticed_late, .modes = INTERCEPT_OFF)
{
    use_device(0);
    record_frees(0);
    struct share share = share_new(PLAIN, PAGE, 1);
    CHECK_OK(DRIVER(cuMemFree_v2)(DEVICE_ADDRESS(share.ptr)));
    CHECK_NOTHING_FREED();
    CHECK_EQ(cuda_alloc(PAGE), share.ptr);
    CHECK_EQ(gpumem_ipc_is_current(&share.handle, share.ptr), 0);
    CHECK_BOUNDS(share.ptr + 1, share.ptr, PAGE);
    CHECK_FREED(share.ptr, PAGE);
    CHECK_BOUNDS(share.ptr, share.ptr, PAGE);
    CHECK_NOTHING_FREED();

    doing("a replaced VMM segment");
    share = share_new(VMM, 2 * PAGE, 1);
    CHECK_OK(cuMemUnmap(DEVICE_ADDRESS(share.ptr + PAGE), PAGE));
    vmm_map(share.ptr + PAGE, PAGE, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
    CHECK_BOUNDS(share.ptr, share.ptr, 2 * PAGE);
    CHECK_FREED(share.ptr, 2 * PAGE);
}
