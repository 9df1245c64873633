/* SYNC_MEMOPS reaches the buffer that it was set for, and no other memory. */
#include "answers.h"

enum { SIZE = 2 * PAGE };

static CUresult set(char *ptr, unsigned value)
{
    return cuPointerSetAttribute(&value, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, DEVICE_ADDRESS(ptr));
}

static bool is_set(char *ptr)
{
    unsigned value = 0;
    CHECK_OK(cuPointerGetAttribute(&value, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, DEVICE_ADDRESS(ptr)));
    return value;
}

static _Atomic bool may_end;

static void wait_until_it_may_end(void *unused)
{
    (void)unused;
    while (!may_end) {
        sleep_ms(1);
    }
}

static void take_a_moment(void *unused)
{
    (void)unused;
    sleep_ms(20);
}

/* A call that waited for the default stream would hang here, until the case times out. */
static void check_calls_do_not_wait(char *ptr)
{
    may_end = false;
    CHECK_OK(cudaLaunchHostFunc(NULL, wait_until_it_may_end, NULL));
    CHECK_OK(cudaMemset(ptr, 1, KIB));
    CHECK_OK(cudaMemcpy(ptr + KIB, ptr, KIB, cudaMemcpyDeviceToDevice));
    may_end = true;
    CHECK_OK(cudaDeviceSynchronize());
}

static void check_calls_wait(char *ptr, char *other)
{
    for (int call = 0; call < 4; call++) {
        doing("call %d", call);
        CHECK_OK(cudaLaunchHostFunc(NULL, take_a_moment, NULL));
        CHECK_OK(call == 0   ? cudaMemset(ptr, 1, KIB)
                 : call == 1 ? cudaMemcpy(ptr, other, KIB, cudaMemcpyDeviceToDevice)
                 : call == 2 ? cudaMemcpy(other, ptr, KIB, cudaMemcpyDefault)
                             : cudaMemcpy2D(ptr, 512, other, 512, 64, 2, cudaMemcpyDeviceToDevice));
        CHECK_OK(cudaStreamQuery(NULL));
    }
}

CASE(sync_memops_of_vmm_memory_is_set_beside_other_work_and_ends_with_it, .keeps_all = true)
{
    struct gate gate;
    unsigned flags;
    use_device(0);
    char *other = cuda_alloc(SIZE);
    for (enum kind kind = NCCL; kind <= VMM; kind += VMM - NCCL) {
        struct buffer buffer = buffer_new(kind, PAGE);
        gate_close(&gate);
        CHECK_OK(set(buffer.ptr, 1));
        gate_open(&gate);
        CHECK(is_set(buffer.ptr + MIB) && !is_set(other));
        check_calls_wait(buffer.ptr + MIB, other);
        check_calls_do_not_wait(other);
        CHECK_OK(set(buffer.ptr, 0));
        check_calls_do_not_wait(buffer.ptr);
        CHECK_OK(set(buffer.ptr, 1));
        buffer_free(buffer);
        CHECK(!is_set(buffer_new(kind, PAGE).ptr));
    }
    CHECK(cuCtxGetFlags(&flags) == 0 && !(flags & CU_CTX_SYNC_MEMOPS));
    doing("a run of several segments");
    CHECK_EQ(set(buffer_new(VMM, SIZE).ptr, 1), CUDA_ERROR_NOT_SUPPORTED);
}

CASE(sync_memops_of_a_pools_block_leaves_its_neighbour_alone, .keeps_all = true, .env = {"GPUMEM_POOL=on"})
{
    char *block, *neighbour, *next;
    use_device(0);
    CHECK_OK(cudaMallocAsync((void **)&block, 64 * KIB, NULL));
    CHECK_OK(cudaMallocAsync((void **)&neighbour, 64 * KIB, NULL));
    CHECK_OK(set(block + 8, 1));
    CHECK(is_set(block) && !is_set(neighbour));
    check_calls_wait(block, neighbour);
    check_calls_do_not_wait(neighbour);
    CHECK_OK(cudaFreeAsync(block, NULL));
    CHECK_OK(cudaMallocAsync((void **)&next, 64 * KIB, NULL));
    CHECK(!is_set(next));
    CHECK(next == block);
}

CASE(a_recycled_block_has_no_sync_memops_from_its_last_owner, .keeps_all = true)
{
    use_device(0);
    char *block = cuda_alloc(SIZE);
    CHECK(set(block, 1) == 0 && is_set(block));
    CHECK_OK(cudaFree(block));
    CHECK(cuda_alloc(SIZE) == block && !is_set(block));
    check_calls_do_not_wait(block);
}

static CUresult set_by_open_mpi(char *ptr)
{
    unsigned on = 1;
    return CALL_BY(OPEN_MPI, cuPointerSetAttribute, &on, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, ptr);
}

static void begin_message(struct message *it)
{
    CHECK_OK(CALL_BY(OPEN_MPI, cuIpcGetMemHandle, &it->handle, it->ptr, 0));
    it->code = set_by_open_mpi(it->ptr);
}

CASE(open_mpis_message_sets_nothing_and_is_staged_behind_a_pending_copy, .env = {"GPUMEM_POOL=on"})
{
    struct message messages[2] = {0};
    use_device(0);
    messages[0].ptr = buffer_new(VMM, SIZE).ptr;
    CHECK_OK(cudaMallocAsync((void **)&messages[1].ptr, SIZE, NULL));
    for (size_t i = 0; i < COUNT(messages); i++) {
        CHECK_OK(cudaDeviceSynchronize());
        CHECK_OK(describe(OPEN_MPI, messages[i].ptr).code);
        begin_message(&messages[i]);
        CHECK_OK(messages[i].code);
        check_calls_do_not_wait(messages[i].ptr);

        may_end = false;
        CHECK_OK(cudaLaunchHostFunc(NULL, wait_until_it_may_end, NULL));
        CHECK_OK(cudaMemset(messages[i].ptr, 1, KIB));
        begin_message(&messages[i]);
        CHECK_EQ(messages[i].code, CUDA_ERROR_NOT_SUPPORTED);
        may_end = true;
    }
    CHECK_OK(cudaDeviceSynchronize());
    CHECK_EQ(set_by_open_mpi(messages[0].ptr), CUDA_ERROR_NOT_SUPPORTED);
}
