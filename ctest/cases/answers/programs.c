/* A program's VMM memory is shared as its cudaMalloc memory is. */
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
    size_t size;
    open_and_read(it);
    open_and_read(&again);
    CHECK_EQ(again.opened, it->opened);
    CHECK_OK(cuMemGetAddressRange(&base, &size, DEVICE_ADDRESS(it->opened + SIZE - 1)));
    CHECK(base == DEVICE_ADDRESS(it->opened) && size == SIZE);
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

static void set_sync_memops(char *ptr, unsigned value)
{
    unsigned found = 0;
    WAIT_UNTIL(cuPointerSetAttribute(&value, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, DEVICE_ADDRESS(ptr)) == 0);
    CHECK_OK(cuPointerGetAttribute(&found, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, DEVICE_ADDRESS(ptr + PAGE)));
    CHECK_EQ(found, value);
}

static struct codes share_and_check(struct peer peer, char *base)
{
    struct codes codes = {.message = message_new(PROGRAM, base + PAGE + 64, PAGE + 8, 5)};
    struct message *inner = &codes.message, first = describe(PROGRAM, base);
    CHECK(inner->base == base && inner->length == SIZE && inner->is_capable);
    CHECK(same_handle(inner, &first) && inner->id == first.id);

    CUpointer_attribute names[] = {CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
                                   CU_POINTER_ATTRIBUTE_RANGE_SIZE, CU_POINTER_ATTRIBUTE_BUFFER_ID};
    uint64_t values[3];
    void *places[] = {&values[0], &values[1], &values[2]};
    CHECK_OK(cuPointerGetAttributes(3, names, places, DEVICE_ADDRESS(base + SIZE - 1)));
    CHECK(values[0] == DEVICE_ADDRESS(base) && values[1] == SIZE && values[2] == first.id);
    set_sync_memops(base, 1);
    set_sync_memops(base, 0);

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
    char *untyped = vmm_reserve(SIZE), *inside = vmm_reserve(3 * SIZE) + SIZE;
    for (size_t offset = 0; offset < SIZE; offset += PAGE) {
        vmm_map(untyped + offset, PAGE, CU_MEM_HANDLE_TYPE_NONE);
    }
    vmm_map(inside, SIZE, SHAREABLE);
    char *buffers[] = {nccl_alloc(SIZE), buffer_new(VMM, SIZE).ptr, untyped, inside};
    struct codes expected = share_and_check(peer, cuda_alloc(SIZE));
    unsigned flags;
    CHECK(cuCtxGetFlags(&flags) == 0 && !(flags & CU_CTX_SYNC_MEMOPS));
    for (size_t i = 0; i < COUNT(buffers); i++) {
        doing("buffer %zu", i);
        struct codes found = share_and_check(peer, buffers[i]);
        for (size_t call = 0; call < COUNT(found.of); call++) {
            doing("buffer %zu, call %zu", i, call);
            CHECK_EQ(found.of[call], expected.of[call]);
        }
    }
    CHECK(cuCtxGetFlags(&flags) == 0 && (flags & CU_CTX_SYNC_MEMOPS));
    peer_finish(peer);
}

static void check_changed(struct peer peer, struct message *last, char *ptr, size_t length)
{
    struct message now = message_new(PROGRAM, ptr, length, last->seed + 1);
    CHECK(!same_handle(&now, last) && now.id != last->id);
    CHECK(now.base == ptr && now.length == length);
    ON_PEER(peer, open_and_read, &now);
    ON_PEER(peer, close_it, &now);
    *last = now;
}

static void is_refused_as_stale(void *state)
{
    try_open(state);
    CHECK_REFUSED(((struct message *)state)->code, CUDA_ERROR_INVALID_VALUE, "stale");
}

CASE(handle_range_and_id_change_together, .keeps_all = true)
{
    struct peer peer = peer_start(NULL);
    struct message last = {0};
    use_device(0);
    char *range = vmm_reserve(4 * PAGE);
    vmm_map(range + PAGE, PAGE, SHAREABLE);
    check_changed(peer, &last, range + PAGE, PAGE);
    vmm_map(range, PAGE, SHAREABLE);
    check_changed(peer, &last, range, 2 * PAGE);
    CHECK_OK(cuMemUnmap(DEVICE_ADDRESS(range + PAGE), PAGE));
    ON_PEER(peer, is_refused_as_stale, &last);
    vmm_map(range + PAGE, PAGE, SHAREABLE);
    check_changed(peer, &last, range, 2 * PAGE);
    CHECK_OK(cuMemUnmap(DEVICE_ADDRESS(range), PAGE));
    check_changed(peer, &last, range + PAGE, PAGE);

    doing("the same memory, mapped again");
    CUmemGenericAllocationHandle memory;
    CUmemAccessDesc access = {vmm_properties(0).location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    CHECK_OK(cuMemRetainAllocationHandle(&memory, range + PAGE));
    CHECK_OK(cuMemUnmap(DEVICE_ADDRESS(range + PAGE), PAGE));
    CHECK_OK(cuMemMap(DEVICE_ADDRESS(range + PAGE), PAGE, 0, memory, 0));
    CHECK_OK(cuMemSetAccess(DEVICE_ADDRESS(range + PAGE), PAGE, &access, 1));
    check_changed(peer, &last, range + PAGE, PAGE);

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

static void check_drivers_answers(enum caller caller, char *run)
{
    struct message found = describe(caller, run + PAGE);
    CHECK(found.base == run + PAGE && found.length == PAGE && !found.is_capable);
    CHECK_EQ(found.code, CUDA_ERROR_INVALID_VALUE);
}

CASE(nccl_gets_the_drivers_answers)
{
    use_device(0);
    char *run = buffer_new(VMM, SIZE).ptr;
    CHECK_OK(describe(PROGRAM, run).code);
    check_drivers_answers(NCCL_LIBRARY, run);
    check_drivers_answers(HOLDS_NCCL, run);
    CHECK(!describe(NCCL_LIBRARY, nccl_alloc(PAGE)).is_capable);
}

CASE(switched_off_the_driver_answers, .env = {"GPUMEM_SHARE=off"})
{
    use_device(0);
    check_drivers_answers(PROGRAM, buffer_new(VMM, SIZE).ptr);
    char *untyped = vmm_reserve(PAGE);
    vmm_map(untyped, PAGE, CU_MEM_HANDLE_TYPE_NONE);
    CHECK(!gpumem_ipc_can_export(untyped));
}

TEST(without_the_interception_one_warning_says_so, .modes = INTERCEPT_OFF)
{
    use_device(0);
    check_drivers_answers(PROGRAM, buffer_new(VMM, SIZE).ptr);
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
    check_drivers_answers(PROGRAM, run);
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

CASE(sync_memops_does_not_wait_for_a_busy_context)
{
    struct gate gate;
    unsigned on = 1;
    use_device(0);
    char *block = nccl_alloc(2 * PAGE);
    gate_close(&gate);
    CHECK_NE(cuPointerSetAttribute(&on, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, DEVICE_ADDRESS(block)), 0);
    gate_open(&gate);
    set_sync_memops(block, 1);
}
