/* A program gets the driver's answers, and a handle for VMM memory where the driver refuses one. */
#include "answers.h"

enum { SIZE = 3 * PAGE };

/* The codes of calls that must fail, or whose outcome the documentation leaves open. */
struct codes {
    struct message message;
    CUresult of[8];
};

static void open_twice_and_close(void *state)
{
    struct codes *codes = state;
    struct message *it = &codes->message, again = *it;
    CUdeviceptr base;
    open_and_read(it);
    open_and_read(&again);
    CHECK_EQ(again.opened, it->opened);
    codes->of[0] = cuIpcOpenMemHandle(&base, it->handle, 2);
    codes->of[1] = cuIpcOpenMemHandle(NULL, it->handle, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS);
    close_it(&again);
    read_again(it);
    write_pattern(it->opened, SIZE, 77);
    close_it(it);
    codes->of[2] = cuIpcCloseMemHandle(DEVICE_ADDRESS(it->opened));
    CHECK_OK(cuCtxSetCurrent(NULL));
    codes->of[3] = cuIpcOpenMemHandle(&base, it->handle, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS);
}

static struct codes share_and_check(struct peer peer, char *base)
{
    struct codes codes = {.message = message_new(PROGRAM, base + 64, 2 * PAGE, 5)};
    struct message *inner = &codes.message, first = describe(PROGRAM, base);
    CHECK(inner->base == base && same_handle(inner, &first));

    ON_PEER(peer, open_twice_and_close, &codes);
    CHECK_PATTERN(base, SIZE, 77);
    try_open(&first);
    log_discard();
    codes.of[4] = first.code;
    codes.of[5] = cuIpcGetMemHandle(NULL, DEVICE_ADDRESS(base));
    codes.of[6] = cuIpcCloseMemHandle(DEVICE_ADDRESS(base));
    CHECK_OK(cuCtxSetCurrent(NULL));
    codes.of[7] = cuIpcGetMemHandle(&first.handle, DEVICE_ADDRESS(base));
    use_device(0);
    return codes;
}

CASE(vmm_memory_behaves_as_cudaMalloc_memory)
{
    struct peer peer = peer_start(NULL);
    use_device(0);
    char *untyped = vmm_reserve(SIZE), *larger = vmm_reserve(3 * SIZE);
    for (size_t offset = 0; offset < SIZE; offset += PAGE) {
        vmm_map(untyped + offset, PAGE, CU_MEM_HANDLE_TYPE_NONE);
    }
    vmm_map(larger, SIZE, SHAREABLE);
    char *buffers[] = {nccl_alloc(SIZE), buffer_new(VMM, SIZE).ptr, untyped, larger};
    struct codes expected = share_and_check(peer, cuda_alloc(SIZE));
    for (size_t i = 0; i < COUNT(buffers); i++) {
        doing("buffer %zu", i);
        struct codes found = share_and_check(peer, buffers[i]);
        for (size_t call = 0; call < COUNT(found.of); call++) {
            doing("buffer %zu, call %zu", i, call);
            CHECK_EQ(found.of[call], expected.of[call]);
        }
    }
    peer_finish(peer);
}

static void check_changed(struct peer peer, struct message *last, char *ptr, size_t length)
{
    struct message now = message_new(PROGRAM, ptr, length, last->seed + 1);
    CHECK(!same_handle(&now, last));
    ON_PEER(peer, open_and_read, &now);
    ON_PEER(peer, close_it, &now);
    *last = now;
}

static void is_refused_as_stale(void *state)
{
    try_open(state);
    CHECK_REFUSED(((struct message *)state)->code, CUDA_ERROR_INVALID_VALUE, "stale");
}

CASE(the_handle_changes_with_the_memory, .keeps_all = true)
{
    struct peer peer = peer_start(NULL);
    struct message last = {0};
    use_device(0);
    char *range = vmm_reserve(4 * PAGE);
    vmm_map(range, PAGE, SHAREABLE);
    check_changed(peer, &last, range, PAGE);
    vmm_map(range + PAGE, PAGE, SHAREABLE);
    check_changed(peer, &last, range, 2 * PAGE);
    CHECK_OK(cuMemUnmap(DEVICE_ADDRESS(range + PAGE), PAGE));
    last.size = PAGE;
    ON_PEER(peer, open_and_read, &last);
    ON_PEER(peer, close_it, &last);
    vmm_map(range + PAGE, PAGE, SHAREABLE);
    check_changed(peer, &last, range, 2 * PAGE);

    doing("the same memory, mapped again");
    CUmemGenericAllocationHandle memory;
    CUmemAccessDesc access = {vmm_properties(0).location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    CHECK_OK(cuMemRetainAllocationHandle(&memory, range + PAGE));
    CHECK_OK(cuMemUnmap(DEVICE_ADDRESS(range + PAGE), PAGE));
    CHECK_OK(cuMemMap(DEVICE_ADDRESS(range + PAGE), PAGE, 0, memory, 0));
    CHECK_OK(cuMemSetAccess(DEVICE_ADDRESS(range + PAGE), PAGE, &access, 1));
    check_changed(peer, &last, range, 2 * PAGE);

    doing("the segment that the handle names has gone");
    CHECK_OK(cuMemUnmap(DEVICE_ADDRESS(range), PAGE));
    ON_PEER(peer, is_refused_as_stale, &last);

    doing("a recycled block");
    char *block = nccl_alloc(PAGE);
    check_changed(peer, &last, block, PAGE);
    CHECK_OK(ncclMemFree(block));
    CHECK_EQ(cuIpcGetMemHandle(&(CUipcMemHandle){0}, DEVICE_ADDRESS(block)), CUDA_ERROR_INVALID_VALUE);
    wait_until_clean();
    CHECK_EQ(nccl_alloc(PAGE), block);
    ON_PEER(peer, is_refused_as_stale, &last);
    check_changed(peer, &last, block, PAGE);
    peer_finish(peer);
}

CASE(no_handle_is_given_where_an_offset_could_lead_to_other_bytes)
{
    use_device(0);
    char *range = vmm_reserve(4 * PAGE);
    vmm_map(range + PAGE, PAGE, SHAREABLE);
    check_refused(PROGRAM, range + PAGE);
    vmm_map(range, PAGE, SHAREABLE);
    check_refused(PROGRAM, range + PAGE);
    CHECK_OK(describe(PROGRAM, range).code);
    doing("memory beyond a gap");
    vmm_map(range + 3 * PAGE, PAGE, SHAREABLE);
    check_refused(PROGRAM, range);
}

CASE(a_program_finds_its_segments_and_its_reservation_as_on_stock)
{
    CUpointer_attribute names[] = {CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, CU_POINTER_ATTRIBUTE_RANGE_SIZE};
    uint64_t start, size;
    use_device(0);
    char *range = vmm_reserve(8 * PAGE);
    vmm_map(range, PAGE, SHAREABLE);
    vmm_map(range + PAGE, PAGE, SHAREABLE);
    struct message first = describe(PROGRAM, range);
    CHECK(first.code == CUDA_SUCCESS && first.length == PAGE && !first.is_capable);
    CHECK_OK(cuPointerGetAttributes(2, names, (void *[]){&start, &size}, DEVICE_ADDRESS(range + PAGE)));
    CHECK(start == DEVICE_ADDRESS(range) && size == 8 * PAGE);
}

static void check_has_no_handle_type(CUmemGenericAllocationHandle memory)
{
    CUmemAllocationProp properties;
    int fd;
    CHECK_OK(cuMemGetAllocationPropertiesFromHandle(&properties, memory));
    CHECK_EQ(properties.requestedHandleTypes, CU_MEM_HANDLE_TYPE_NONE);
    CHECK_EQ(cuMemExportToShareableHandle(&fd, memory, SHAREABLE, 0), CUDA_ERROR_INVALID_VALUE);
}

CASE(a_handle_type_that_gpumem_added_serves_nobody_else)
{
    CUmemGenericAllocationHandle memory, again;
    CUmemAllocationProp untyped = vmm_properties(CU_MEM_HANDLE_TYPE_NONE);
    uint64_t types = 0;
    int fd;
    use_device(0);
    char *ptr = vmm_reserve(PAGE);
    CHECK_OK(cuMemCreate(&memory, PAGE, &untyped, 0));
    check_has_no_handle_type(memory);
    CHECK_OK(cuMemMap(DEVICE_ADDRESS(ptr), PAGE, 0, memory, 0));
    CHECK_OK(cuMemRelease(memory));
    CHECK_OK(cuMemRetainAllocationHandle(&memory, ptr));
    CHECK_OK(cuMemRetainAllocationHandle(&again, ptr));
    CHECK_OK(cuMemRelease(again));
    check_has_no_handle_type(memory);
    CHECK_OK(cuPointerGetAttribute(&types, CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES, DEVICE_ADDRESS(ptr)));
    CHECK(types == 0 && gpumem_ipc_can_export(ptr));

    doing("the next memory there has the type that was asked for");
    CHECK_OK(cuMemRelease(memory));
    CHECK_OK(cuMemUnmap(DEVICE_ADDRESS(ptr), PAGE));
    vmm_map(ptr, PAGE, SHAREABLE);
    CHECK_OK(cuMemRetainAllocationHandle(&memory, ptr));
    CHECK_OK(cuMemExportToShareableHandle(&fd, memory, SHAREABLE, 0));
}

static void close_and_check_unmapped(void *state)
{
    close_it(state);
    CHECK(!driver_has_mapped(((struct message *)state)->opened));
}

CASE(what_the_program_has_closed_is_free_when_its_owner_unmaps_it, .exclusive = true)
{
    enum { LARGE = 128 * PAGE };
    struct peer peer = peer_start(NULL);
    use_device(0);
    char *ptr = vmm_reserve(LARGE);
    for (uint32_t seed = 1; seed <= 5; seed++) {
        vmm_map(ptr, LARGE, SHAREABLE);
        struct message message = message_new(PROGRAM, ptr, PAGE, seed);
        ON_PEER(peer, open_and_read, &message);
        ON_PEER(peer, close_and_check_unmapped, &message);
        size_t before = free_device_bytes();
        CHECK_OK(cuMemUnmap(DEVICE_ADDRESS(ptr), LARGE));
        CHECK(free_device_bytes() >= before + LARGE);
    }
    peer_finish(peer);
}

CASE(switched_off_the_driver_answers, .env = {"GPUMEM_SHARE=off"})
{
    use_device(0);
    check_refused(PROGRAM, buffer_new(VMM, SIZE).ptr);
    char *untyped = vmm_reserve(PAGE);
    vmm_map(untyped, PAGE, CU_MEM_HANDLE_TYPE_NONE);
    CHECK(!gpumem_ipc_can_export(untyped));
}

TEST(without_the_interception_one_warning_says_so, .modes = INTERCEPT_OFF)
{
    use_device(0);
    check_refused(PROGRAM, buffer_new(VMM, SIZE).ptr);
    CHECK(strcmp(setting_read_by(MPICH_4_0), "unset") == 0);
    CHECK_OK(ncclMemFree(nccl_alloc(PAGE)));
    CHECK_LOGGED("warning", "GPUMEM_SHARE has no effect");
}

CASE(a_refused_handle_type_is_left_out, .needs = SIMULATOR)
{
    use_device(0);
    char *untyped = vmm_reserve(PAGE);
    CHECK_OK(SIM(fail)("cuMemCreate", 1, CUDA_ERROR_NOT_SUPPORTED));
    vmm_map(untyped, PAGE, CU_MEM_HANDLE_TYPE_NONE);
    struct message found = describe(PROGRAM, untyped);
    CHECK(found.code == CUDA_ERROR_INVALID_VALUE && !found.is_capable);
}

static void displace(void *state)
{
    (void)state;
    CHECK_OK(SIM(displace)("cuMemFree_v2"));
    CHECK(!gpumem_is_intercepting());
    CHECK_LOGGED("warning", "GPUMEM_SHARE has no effect");
}

CASE(what_was_handed_out_works_after_a_displacement, .needs = SIMULATOR)
{
    struct peer peer = peer_start(NULL);
    use_device(0);
    char *run = buffer_new(VMM, SIZE).ptr;
    struct message open = message_new(PROGRAM, run, SIZE, 1);
    struct message later = message_new(OPEN_MPI, nccl_alloc(PAGE), PAGE, 2);
    ON_PEER(peer, open_and_read, &open);
    ON_PEER(peer, displace, &open);
    displace(NULL);
    check_refused(PROGRAM, run);
    ON_PEER(peer, read_again, &open);
    ON_PEER(peer, close_it, &open);
    ON_PEER(peer, open_and_read, &later);
    ON_PEER(peer, close_it, &later);
    peer_finish(peer);
}

static void reset_device(void *state)
{
    (void)state;
    CHECK_OK(cudaDeviceReset());
    CHECK_EQ(stats().mappings_in_use, 0);
}

CASE(a_programs_open_lasts_until_its_close_or_its_contexts_end)
{
    struct peer peer = peer_start(NULL);
    use_device(0);
    struct buffer buffer = buffer_new(VMM, SIZE);
    struct message message = message_new(PROGRAM, buffer.ptr, SIZE, 1);
    ON_PEER(peer, open_and_read, &message);
    buffer_free(buffer);
    sleep_ms(30);
    ON_PEER(peer, read_again, &message);
    ON_PEER(peer, reset_device, &message);
    ON_PEER(peer, wait_until_unmapped, &message);
    peer_finish(peer);
}
