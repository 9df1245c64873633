/* What can be shared, and that a peer always sees the current bytes. */
#include "support.h"

static bool same_handle(gpumem_ipc_handle_t left, gpumem_ipc_handle_t right)
{
    return memcmp(&left, &right, sizeof left) == 0;
}

static void step_use_as_importer(void *state)
{
    struct share *share = state;
    struct share again = *share;
    uint64_t hook = record_frees(0);
    CHECK_TYPE(share->mapped + share->size - 1, MPL_GPU_POINTER_DEV, 0);
    CHECK_BOUNDS(share->mapped + share->size - 1, share->mapped, share->size);
    CHECK_EQ(gpumem_ipc_can_export(share->mapped), 0);
    CHECK_REFUSED(ncclMemFree(share->mapped), NCCL_CUDA_ERROR, "");

    /* Maps are counted. */
    step_map(&again);
    CHECK_EQ(again.mapped, share->mapped);
    step_unmap(share);
    step_check(share);
    step_unmap(share);
    CHECK_REFUSED(gpumem_ipc_unmap(share->mapped), GPUMEM_ERR_INVALID_ARGUMENT, "");
    CHECK_OK(gpumem_trim());
    CHECK_UNKNOWN(share->mapped);
    CHECK_NOTHING_FREED();
    CHECK_OK(gpumem_free_hook_remove(hook));
}

static void share_every_kind(void)
{
    struct peer peer = peer_start(NULL);
    use_device(0);
    for (enum kind kind = 0; kind < EXPORTABLE_KINDS; kind++) {
        doing("%s memory", kind_name(kind));
        gpumem_ipc_handle_t interior;
        struct share share = share_new(kind, 3 * PAGE, 1 + kind);
        CHECK_EQ(gpumem_ipc_can_export(share.ptr), 1);
        CHECK_OK(gpumem_ipc_export(share.ptr + share.size - 1, &interior));
        CHECK(same_handle(interior, share.handle));
        CHECK_EQ(gpumem_ipc_is_current(&share.handle, share.ptr), 1);
        CHECK_EQ(stats().exported_buffers, 1);

        ON_PEER(peer, step_map, &share);
        share.seed += 100;
        ON_PEER(peer, step_write, &share);
        CHECK_PATTERN(share.ptr, share.size, share.seed);
        ON_PEER(peer, step_use_as_importer, &share);

        /* A process's own handle gives its own buffer. */
        step_receive(&share);
        CHECK_EQ(share.mapped, share.ptr);

        step_free(&share);
        CHECK_EQ(gpumem_ipc_is_current(&share.handle, share.ptr), 0);
        share.status = GPUMEM_ERR_STALE_HANDLE;
        ON_PEER(peer, step_refused, &share);
        step_refused(&share);
        CHECK_EQ(stats().exported_buffers, 0);
    }
    peer_finish(peer);
}

TEST(every_exportable_kind_is_shared_both_ways)
{
    share_every_kind();
}

TEST(every_exportable_kind_is_shared_where_fabric_works, .needs = SIMULATOR,
     .env = {"GPUMEM_SIM_FABRIC=working"})
{
    share_every_kind();
}

static void import_raw_fabric_handle(void *state)
{
    CUmemGenericAllocationHandle handle;
    CUmemAccessDesc access = {{.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = 0},
                              CU_MEM_ACCESS_FLAGS_PROT_READ};
    use_device(0);
    char *range = vmm_reserve(PAGE);
    CHECK_OK(cuMemImportFromShareableHandle(&handle, state, CU_MEM_HANDLE_TYPE_FABRIC));
    CHECK_OK(cuMemMap(DEVICE_ADDRESS(range), PAGE, 0, handle, 0));
    CHECK_OK(cuMemSetAccess(DEVICE_ADDRESS(range), PAGE, &access, 1));
    CHECK_PATTERN(range, PAGE, 1);

    /* The memory is another process's, so unmapping it frees nothing. */
    record_frees(0);
    CHECK_OK(cuMemUnmap(DEVICE_ADDRESS(range), PAGE));
    CHECK_NOTHING_FREED();
}

TEST(fabric_handles_serve_other_nodes_and_fabric_only_memory, .needs = SIMULATOR,
     .env = {"GPUMEM_SIM_FABRIC=working"})
{
    struct peer peer = peer_start(NULL);
    CUmemFabricHandle raw;
    struct share share = share_new(NCCL, PAGE, 1);
    CHECK_OK(gpumem_ipc_export_fabric(share.ptr, raw.data));
    ON_PEER(peer, import_raw_fabric_handle, &raw);
    CHECK_REFUSED(gpumem_ipc_export_fabric(cuda_alloc(KIB), raw.data), GPUMEM_ERR_UNSUPPORTED,
                  "fabric");

    share = (struct share){.kind = VMM, .size = 2 * PAGE, .seed = 2, .ptr = vmm_reserve(2 * PAGE)};
    vmm_map(share.ptr, PAGE, CU_MEM_HANDLE_TYPE_FABRIC);
    vmm_map(share.ptr + PAGE, PAGE, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
    write_pattern(share.ptr, share.size, share.seed);
    CHECK_OK(gpumem_ipc_export(share.ptr, &share.handle));
    ON_PEER(peer, step_receive, &share);
    peer_finish(peer);
}

static void expect_unexportable(const void *ptr, int status, const char *why)
{
    gpumem_ipc_handle_t handle;
    MPL_gpu_ipc_mem_handle_t mpl_handle;
    doing("%s", why);
    CHECK_EQ(gpumem_ipc_can_export(ptr), 0);
    CHECK_REFUSED(gpumem_ipc_export(ptr, &handle), status, why);
    CHECK_REFUSED(MPL_gpu_ipc_handle_create(ptr, &mpl_handle), MPL_ERR_GPU_INTERNAL, why);
}

TEST(the_sender_is_told_why_memory_cannot_be_exported, .keeps_all = true)
{
    use_device(0);
    expect_unexportable(buffer_new(PAGEABLE, KIB).ptr, GPUMEM_ERR_INVALID_ARGUMENT, "");
    expect_unexportable(buffer_new(PINNED, KIB).ptr, GPUMEM_ERR_UNSUPPORTED, "host");
    expect_unexportable(buffer_new(MANAGED, KIB).ptr, GPUMEM_ERR_UNSUPPORTED, "managed");
    expect_unexportable(buffer_new(ASYNC, KIB).ptr, GPUMEM_ERR_UNSUPPORTED, "pool");

    char *range = vmm_reserve(2 * PAGE);
    vmm_map(range, PAGE, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
    vmm_map(range + PAGE, PAGE, CU_MEM_HANDLE_TYPE_NONE);
    expect_unexportable(range, GPUMEM_ERR_UNSUPPORTED, "handle");

    char *cached = nccl_alloc(PAGE);
    CHECK_OK(ncclMemFree(cached));
    CHECK_EQ(stats().cached_blocks, intercept_mode());
    expect_unexportable(cached, GPUMEM_ERR_INVALID_ARGUMENT, "");
    CHECK_EQ(stats().exported_buffers, 0);
}

static void send_to_all(struct peer peers[2], struct share *share)
{
    ON_PEER(peers[0], step_receive, share);
    ON_PEER(peers[1], step_receive, share);
}

static void reallocate_at_the_same_address(struct peer peers[2], enum kind kind)
{
    struct share old = share_new(kind, PAGE, 1);
    int same_address = 0;
    for (uint32_t seed = 2; seed < 5; seed++) {
        send_to_all(peers, &old);
        step_free(&old);
        wait_until_clean();
        struct share new = share_new(kind, PAGE, seed);
        CHECK(!same_handle(new.handle, old.handle));
        same_address += new.ptr == old.ptr;
        old.status = GPUMEM_ERR_STALE_HANDLE;
        ON_PEER(peers[seed % 2], step_refused, &old);
        old = new;
    }
    CHECK_NE(same_address, 0);
    step_free(&old);
}

TEST(peers_get_new_data_after_the_memory_is_replaced)
{
    struct peer peers[] = {peer_start(NULL), peer_start(NULL)};
    use_device(0);
    for (enum kind kind = 0; kind < EXPORTABLE_KINDS; kind++) {
        doing("%s memory at the same address", kind_name(kind));
        reallocate_at_the_same_address(peers, kind);
    }

    doing("one larger buffer in the place of two");
    struct share first = share_new(PLAIN, 2 * PAGE, 11);
    struct share second = share_new(PLAIN, 2 * PAGE, 12);
    send_to_all(peers, &first);
    send_to_all(peers, &second);
    step_free(&first);
    step_free(&second);
    struct share larger = share_new(PLAIN, 4 * PAGE, 13);
    send_to_all(peers, &larger);

    doing("two small buffers in one page");
    first = share_new(PLAIN, KIB, 14);
    second = share_new(PLAIN, KIB, 15);
    CHECK_EQ((uintptr_t)first.ptr / PAGE, (uintptr_t)second.ptr / PAGE);
    ON_PEER(peers[0], step_map, &first);
    ON_PEER(peers[0], step_map, &second);
    ON_PEER(peers[0], step_unmap, &first);
    step_free(&first);
    first = share_new(PLAIN, KIB, 16);
    ON_PEER(peers[0], step_receive, &first);
    ON_PEER(peers[0], step_check, &second);

    peer_finish(peers[0]);
    peer_finish(peers[1]);
}

/* Sends the range as it now is, after checking that the old handle no longer names it. */
static void resend(struct peer peer, struct share *share, size_t size)
{
    struct share old = *share;
    CHECK_EQ(gpumem_ipc_is_current(&old.handle, old.ptr), 0);
    CHECK_BOUNDS(share->ptr, share->ptr, size);
    CHECK_FREED(old.ptr, old.size);
    share->size = size;
    share->seed++;
    write_pattern(share->ptr, size, share->seed);
    CHECK_OK(gpumem_ipc_export(share->ptr, &share->handle));
    ON_PEER(peer, step_receive, share);
    old.status = GPUMEM_ERR_STALE_HANDLE;
    old.seed = share->seed;
    ON_PEER(peer, size > old.size ? step_receive : step_refused, &old);
}

TEST(a_peer_follows_a_vmm_range_as_it_changes)
{
    const CUmemAllocationHandleType type = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
    struct peer peer = peer_start(NULL);
    use_device(0);
    record_frees(GPUMEM_HOOK_EXPORTED_ONLY);
    struct share share = {.kind = VMM, .size = 3 * PAGE, .seed = 1, .ptr = vmm_reserve(8 * PAGE)};
    vmm_map(share.ptr, PAGE, type);
    vmm_map(share.ptr + PAGE, 2 * PAGE, type);
    write_pattern(share.ptr, share.size, share.seed);
    CHECK_OK(gpumem_ipc_export(share.ptr + PAGE, &share.handle));
    ON_PEER(peer, step_receive, &share);

    doing("it grows");
    vmm_map(share.ptr + 3 * PAGE, PAGE, type);
    resend(peer, &share, 4 * PAGE);

    doing("a segment is replaced");
    CHECK_OK(cuMemUnmap(DEVICE_ADDRESS(share.ptr + PAGE), 2 * PAGE));
    vmm_map(share.ptr + PAGE, 2 * PAGE, type);
    resend(peer, &share, 4 * PAGE);

    doing("it shrinks");
    CHECK_OK(cuMemUnmap(DEVICE_ADDRESS(share.ptr + 3 * PAGE), PAGE));
    resend(peer, &share, 3 * PAGE);
    peer_finish(peer);
}

TEST(a_range_may_have_more_segments_than_a_message_has_descriptors, .needs = SIMULATOR,
     .modes = INTERCEPT_ON)
{
    struct peer peer = peer_start(NULL);
    use_device(0);
    struct share long_run = {.kind = VMM, .size = KIB, .ptr = buffer_new(VMM, 300 * PAGE).ptr};
    write_pattern(long_run.ptr + 299 * PAGE, KIB, 9);
    CHECK_OK(gpumem_ipc_export(long_run.ptr, &long_run.handle));
    ON_PEER(peer, step_map, &long_run);
    long_run.mapped += 299 * PAGE;
    long_run.seed = 9;
    ON_PEER(peer, step_check, &long_run);
    peer_finish(peer);
}

static void step_map_damaged_handles(void *state)
{
    const struct share *share = state;
    for (size_t byte = 0; byte < sizeof share->handle; byte++) {
        void *base;
        gpumem_ipc_handle_t damaged = share->handle;
        damaged.bytes[byte] ^= 0x10;
        doing("byte %zu", byte);
        CHECK_NE(gpumem_ipc_map(&damaged, 0, 0, &base, NULL), GPUMEM_SUCCESS);
        CHECK_LOGGED("error", "");
    }
}

static void step_open_with_cuda(void *state)
{
    void *ptr;
    record_frees(0);
    CHECK_OK(
        cudaIpcOpenMemHandle(&ptr, *(cudaIpcMemHandle_t *)state, cudaIpcMemLazyEnablePeerAccess));
    CHECK_EQ(cudaFree(ptr), cudaErrorInvalidValue);
    CHECK_OK(cudaIpcCloseMemHandle(ptr));
    CHECK_NOTHING_FREED();
}

TEST(malformed_handles_are_refused)
{
    struct peer peer = peer_start(NULL);
    struct share share = share_new(PLAIN, PAGE, 1);
    ON_PEER(peer, step_map_damaged_handles, &share);
    /* Again, with the real handle's mapping in the cache. */
    ON_PEER(peer, step_receive, &share);
    ON_PEER(peer, step_map_damaged_handles, &share);

    share.status = GPUMEM_ERR_INVALID_ARGUMENT;
    memset(&share.handle, 0, sizeof share.handle);
    ON_PEER(peer, step_refused, &share);

    doing("CUDA's own handle");
    CHECK_OK(cudaIpcGetMemHandle((cudaIpcMemHandle_t *)&share.handle, cuda_alloc(PAGE)));
    ON_PEER(peer, step_refused, &share);
    ON_PEER(peer, step_open_with_cuda, &share.handle);
    peer_finish(peer);
}
