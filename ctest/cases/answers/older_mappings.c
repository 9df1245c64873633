/* An MPI closes its mapping of a freed buffer when a new handle comes at its addresses, and that waits for
 * the receiver's kernels. Memory that stock copies through the host must never cause that wait. */
#include "answers.h"

static void receive_beside_a_kernel(void *state)
{
    static struct gate gate;
    static struct message last;
    struct message *it = state;
    if (!it->ptr) {
        return gate_open(&gate);
    }
    if (!last.ptr) {
        use_device(0);
        gate_close(&gate);
    } else if (last.base == it->base) {
        /* Open MPI closes the older handle of an address first. */
        close_it(&last);
    }
    try_open(it);
    CHECK_OK(it->code);
    last = *it;
}

CASE(a_released_pool_block_makes_no_receiver_wait_for_its_kernel, .env = {"GPUMEM_POOL=on"})
{
    struct peer peer = peer_start(NULL);
    cudaMemPool_t pool;
    use_device(0);
    CHECK_OK(cudaDeviceGetDefaultMemPool(&pool, 0));
    for (uint32_t round = 0; round < 3; round++) {
        char *block;
        CHECK_OK(cudaMallocAsync((void **)&block, 128 * MIB, NULL));
        struct message message = message_new(OPEN_MPI, block, KIB, round);
        ON_PEER(peer, receive_beside_a_kernel, &message);
        CHECK_OK(cudaFreeAsync(block, NULL));
        CHECK_OK(cudaDeviceSynchronize());
        CHECK_OK(cudaMemPoolTrimTo(pool, 0));
        /* This waits for a release that the background thread has begun, beside which the driver may serve. */
        CHECK_OK(gpumem_trim());
    }
    ON_PEER(peer, receive_beside_a_kernel, &(struct message){0});
    peer_finish(peer);
}

CASE(no_small_buffers_old_mapping_makes_the_receiver_of_a_pool_block_wait,
     .env = {"GPUMEM_POOL=on", "GPUMEM_MALLOC_CACHE=off"})
{
    struct peer peer = peer_start(NULL);
    use_device(0);
    struct message message = message_new(OPEN_MPI, cuda_alloc(KIB), KIB, 1);
    ON_PEER(peer, receive_beside_a_kernel, &message);
    CHECK_OK(cudaFree(message.ptr));
    for (uint32_t round = 0; round < 3; round++) {
        char *block;
        CHECK_OK(cudaMallocAsync((void **)&block, (round + 1) * KIB, NULL));
        message = message_new(OPEN_MPI, block, KIB, round);
        ON_PEER(peer, receive_beside_a_kernel, &message);
        CHECK_OK(cudaFreeAsync(block, NULL));
        CHECK_OK(cudaDeviceSynchronize());
        CHECK_OK(gpumem_trim());
    }
    ON_PEER(peer, receive_beside_a_kernel, &(struct message){0});
    peer_finish(peer);
}

static void step_open_the_gate(void *unused)
{
    (void)unused;
    receive_beside_a_kernel(&(struct message){0});
}

/* Frees a cudaMalloc buffer, and maps VMM memory at its start. */
static void replace_with_vmm(char *ptr)
{
    CUdeviceptr base;
    CHECK_OK(cudaFree(ptr));
    CHECK_OK(cuMemAddressReserve(&base, PAGE, 0, (CUdeviceptr)ptr, 0));
    CHECK_EQ(base, (CUdeviceptr)ptr);
    vmm_map(ptr, PAGE, SHAREABLE);
}

/* A GPU's driver need not follow the address hint. */
#define IN_A_FREED_BUFFERS_PLACE(id) \
    CASE(id, .needs = SIMULATOR, .env = {TWO_RANKS, "GPUMEM_MALLOC_CACHE=off"})

static void check_vmm_memory_in_a_freed_buffers_place(struct peer peer)
{
    struct message old = message_new(OPEN_MPI, cuda_alloc(128 * MIB), KIB, 1);
    ON_PEER(peer, receive_beside_a_kernel, &old);
    replace_with_vmm(old.ptr);
    WAIT_UNTIL(describe(OPEN_MPI, old.ptr).code == CUDA_SUCCESS);
    struct message next = message_new(OPEN_MPI, old.ptr, KIB, 2);
    ON_PEER(peer, receive_beside_a_kernel, &next);
    ON_PEER(peer, step_open_the_gate, &next);
    ON_PEER(peer, read_again, &next);
    peer_finish(peer);
}

IN_A_FREED_BUFFERS_PLACE(no_receiver_of_vmm_memory_waits_to_close_what_was_there)
{
    struct peer peer = start_second_rank();
    ON_PEER(peer, start_cuda, &peer);
    check_vmm_memory_in_a_freed_buffers_place(peer);
}

/* The receiver has not started CUDA when the first handle is made, so that handle is left to the driver. */
IN_A_FREED_BUFFERS_PLACE(no_receiver_of_vmm_memory_waits_to_close_what_the_driver_has_opened)
{
    check_vmm_memory_in_a_freed_buffers_place(start_second_rank());
}

IN_A_FREED_BUFFERS_PLACE(a_late_close_is_not_taken_for_that_of_the_next_mapping_at_its_address)
{
    struct peer peer = start_second_rank();
    ON_PEER(peer, start_cuda, &peer);
    struct message old = message_new(OPEN_MPI, cuda_alloc(2 * PAGE), KIB, 1);
    struct message next = message_new(OPEN_MPI, cuda_alloc(128 * MIB), KIB, 2);
    ON_PEER(peer, open_and_read, &old);
    CHECK_OK(cudaFree(old.ptr));
    ON_PEER(peer, wait_until_unmapped, &old);
    ON_PEER(peer, receive_beside_a_kernel, &next);
    CHECK(next.opened == old.opened);
    CHECK_OK(cudaFree(next.ptr));
    ON_PEER(peer, close_it, &old);
    ON_PEER(peer, step_open_the_gate, &old);
    peer_finish(peer);
}

/* The receiver cannot tell which of two opens a close at their address means. */
IN_A_FREED_BUFFERS_PLACE(a_small_buffer_at_an_open_address_is_not_in_the_way_of_the_next)
{
    struct peer peer = start_second_rank();
    ON_PEER(peer, start_cuda, &peer);
    struct message old = message_new(UCX, cuda_alloc(2 * PAGE), KIB, 1);
    struct message small = message_new(UCX, cuda_alloc(512 * KIB), KIB, 2);
    cuda_alloc(512 * KIB);
    ON_PEER(peer, open_and_read, &old);
    CHECK_OK(cudaFree(old.ptr));
    ON_PEER(peer, wait_until_unmapped, &old);
    ON_PEER(peer, open_and_read, &small);
    CHECK(small.opened == old.opened);
    ON_PEER(peer, close_it, &old);
    ON_PEER(peer, read_again, &small);
    ON_PEER(peer, open_and_read, &small);
    CHECK_OK(cudaFree(small.ptr));
    ON_PEER(peer, close_it, &small);
    ON_PEER(peer, wait_until_unmapped, &small);
    peer_finish(peer);
}

IN_A_FREED_BUFFERS_PLACE(no_receiver_of_a_block_waits_to_close_a_small_buffer_of_its_page)
{
    struct peer peer = start_second_rank();
    ON_PEER(peer, start_cuda, &peer);
    struct message old = message_new(UCX, cuda_alloc(KIB), KIB, 1);
    ON_PEER(peer, receive_beside_a_kernel, &old);
    CHECK_OK(cudaFree(old.ptr));
    struct message block = message_new(UCX, nccl_alloc(PAGE), KIB, 2);
    CHECK(block.ptr == old.ptr);
    ON_PEER(peer, receive_beside_a_kernel, &block);
    ON_PEER(peer, step_open_the_gate, &block);
    ON_PEER(peer, read_again, &block);
    peer_finish(peer);
}

/* The rules below rest on this behaviour of the driver, which the simulator must share. */
CASE(the_driver_refuses_a_buffer_that_shares_bytes_with_an_open_one, .env = {"GPUMEM_MALLOC_CACHE=off"})
{
    struct peer peer = peer_start(NULL);
    use_device(0);
    cuda_alloc(512 * KIB);
    struct message old = message_new(PROGRAM, cuda_alloc(512 * KIB), KIB, 1);
    ON_PEER(peer, open_and_read, &old);
    CHECK_OK(cudaFree(old.ptr));
    struct message next = message_new(PROGRAM, cuda_alloc(700 * KIB), KIB, 2);
    CHECK(next.ptr == old.ptr);
    ON_PEER(peer, try_open, &next);
    CHECK_EQ(next.code, CUDA_ERROR_ALREADY_MAPPED);
    ON_PEER(peer, close_it, &old);
    ON_PEER(peer, open_and_read, &next);
    peer_finish(peer);
}

/* Stock UCX stages a message from a block. With a handle it maps the buffer that it sends the block to. */
static void send_a_block_over_ucx(void *unused)
{
    (void)unused;
    use_device(0);
    CHECK_OK(describe(UCX, nccl_alloc(PAGE)).code);
}

#define BESIDE_A_SENDER_OF_BLOCKS(id, ...) CASE(id, .env = {TWO_RANKS, "GPUMEM_MALLOC_CACHE=off"}, ##__VA_ARGS__)

static void check_that_no_new_buffer_waits(struct peer peer, const size_t sizes[4])
{
    for (uint32_t round = 0; round < 4; round++) {
        struct message message = message_new(UCX, cuda_alloc(sizes[round]), KIB, round);
        ON_PEER(peer, receive_beside_a_kernel, &message);
        if (round == 0) {
            ON_PEER(peer, send_a_block_over_ucx, &peer);
        }
        CHECK_OK(cudaFree(message.ptr));
    }
    ON_PEER(peer, step_open_the_gate, &peer);
    peer_finish(peer);
}

BESIDE_A_SENDER_OF_BLOCKS(a_sender_of_blocks_does_not_wait_to_close_a_large_buffer)
{
    struct peer peer = start_second_rank();
    ON_PEER(peer, start_cuda, &peer);
    check_that_no_new_buffer_waits(peer, (size_t[]){128 * MIB, 128 * MIB, 256 * MIB, 3 * MIB});
}

/* The first buffer is the driver's to open, since no block has been sent yet. */
BESIDE_A_SENDER_OF_BLOCKS(a_sender_of_blocks_does_not_wait_to_close_a_small_buffer)
{
    struct peer peer = start_second_rank();
    ON_PEER(peer, start_cuda, &peer);
    cuda_alloc(KIB);
    check_that_no_new_buffer_waits(peer, (size_t[]){512 * KIB, 512 * KIB, 700 * KIB, 300 * KIB});
}

/* The cache keeps some blocks and not others, so buffers could overlap their predecessors where they do not on stock. */
CASE(no_receiver_waits_to_close_a_small_buffer_under_the_cache, .env = {TWO_RANKS})
{
    struct peer peer = start_second_rank();
    ON_PEER(peer, start_cuda, &peer);
    cuda_alloc(KIB);
    const size_t sizes[] = {100 * KIB, 300 * KIB, 700 * KIB};
    for (uint32_t round = 0; round < COUNT(sizes); round++) {
        struct message message = message_new(OPEN_MPI, cuda_alloc(sizes[round]), KIB, round);
        ON_PEER(peer, receive_beside_a_kernel, &message);
        CHECK_OK(cudaFree(message.ptr));
    }
    ON_PEER(peer, step_open_the_gate, &peer);
    peer_finish(peer);
}

/* Sends new buffers of `size` bytes, and gives the last one's message after its free. */
static struct message send_and_free(struct peer peer, size_t size)
{
    struct message message;
    for (uint32_t round = 0; round < 4; round++) {
        message = message_new(OPEN_MPI, cuda_alloc(size), KIB, round);
        ON_PEER(peer, open_and_read, &message);
        CHECK_OK(cudaFree(message.ptr));
    }
    return message;
}

CASE(the_release_of_a_cached_small_block_ends_a_peers_mapping, .env = {TWO_RANKS})
{
    struct peer peer = start_second_rank();
    ON_PEER(peer, start_cuda, &peer);
    struct message last = send_and_free(peer, 300 * KIB);
    CHECK_EQ(stats().malloc_cached_blocks, 1);
    CHECK_OK(gpumem_trim());
    ON_PEER(peer, wait_until_unmapped, &last);
    peer_finish(peer);
}

/* Gives the addresses of two buffers, between which the cache has released the first under a busy peer's mapping. */
static void release_beside_a_busy_peer(enum caller caller, char *buffers[2])
{
    struct peer peer = start_second_rank();
    ON_PEER(peer, start_cuda, &peer);
    for (uint32_t round = 0; round < 2; round++) {
        struct message message = message_new(caller, buffers[round] = cuda_alloc(300 * KIB), KIB, round);
        ON_PEER(peer, receive_beside_a_kernel, &message);
        CHECK_OK(cudaFree(message.ptr));
        CHECK_OK(gpumem_trim());
    }
    doing("a block that is taken back and not sent, and then a buffer of another size");
    CHECK_OK(cudaFree(cuda_alloc(300 * KIB)));
    CHECK_OK(gpumem_trim());
    char *other = cuda_alloc(200 * KIB);
    CHECK(other != buffers[1]);
    ON_PEER(peer, step_open_the_gate, &peer);
    peer_finish(peer);
}

CASE(a_released_block_that_a_busy_peer_still_maps_serves_the_next_request, .env = {TWO_RANKS})
{
    char *buffers[2];
    release_beside_a_busy_peer(OPEN_MPI, buffers);
    CHECK(buffers[0] == buffers[1]);
}

CASE(a_released_block_whose_id_ucx_knows_is_not_used_again, .env = {TWO_RANKS})
{
    char *buffers[2];
    release_beside_a_busy_peer(UCX, buffers);
    CHECK(buffers[0] != buffers[1]);
}

/* The second rank never starts CUDA under gpumem, so no release could end its mappings. */
CASE(a_block_that_a_rank_without_gpumem_may_map_is_not_cached, .env = {TWO_RANKS})
{
    name_the_job();
    use_device(0);
    for (uint32_t round = 0; round < 8; round++) {
        CHECK_OK(cudaFree(message_new(OPEN_MPI, cuda_alloc(round % 2 ? 4 * MIB : KIB), KIB, round).ptr));
        CHECK_EQ(stats().malloc_cached_blocks, 0);
    }
    doing("a small block that is not sent, which would move the others");
    CHECK_OK(cudaFree(cuda_alloc(KIB)));
    CHECK_EQ(stats().malloc_cached_blocks, 0);
}

/* Another receiver may have made gpumem replace the handle, which stock repeats and so never closes. */
BESIDE_A_SENDER_OF_BLOCKS(no_mpi_waits_to_close_a_small_buffer)
{
    struct peer peer = start_second_rank();
    ON_PEER(peer, start_cuda, &peer);
    struct message small = message_new(OPEN_MPI, cuda_alloc(512 * KIB), KIB, 1);
    ON_PEER(peer, receive_beside_a_kernel, &small);
    ON_PEER(peer, close_it, &small);
    ON_PEER(peer, step_open_the_gate, &small);
    ON_PEER(peer, wait_until_unmapped, &small);
    peer_finish(peer);
}

/* The MPI then closes the mapping that is in the way, as it does on stock. */
BESIDE_A_SENDER_OF_BLOCKS(an_mpi_gets_the_drivers_refusal_of_a_buffer_that_shares_bytes_with_an_open_one)
{
    struct peer peer = start_second_rank();
    ON_PEER(peer, start_cuda, &peer);
    cuda_alloc(512 * KIB);
    struct message old = message_new(UCX, cuda_alloc(512 * KIB), KIB, 1);
    ON_PEER(peer, open_and_read, &old);
    ON_PEER(peer, send_a_block_over_ucx, &peer);
    CHECK_OK(cudaFree(old.ptr));
    struct message next = message_new(UCX, cuda_alloc(700 * KIB), KIB, 2);
    ON_PEER(peer, try_open, &next);
    CHECK_EQ(next.code, CUDA_ERROR_ALREADY_MAPPED);
    ON_PEER(peer, close_it, &old);
    ON_PEER(peer, open_and_read, &next);
    peer_finish(peer);
}

static void open_the_gate_after_a_second(void *unused)
{
    sleep_ms(1000);
    step_open_the_gate(unused);
}

static void check_that_an_allocation_waits(struct peer peer, enum caller caller)
{
    size_t size = free_device_bytes() / 10 * 6 / PAGE * PAGE;
    struct message message = message_new(caller, cuda_alloc(size), KIB, 1);
    ON_PEER(peer, receive_beside_a_kernel, &message);
    CHECK_OK(cudaFree(message.ptr));
    PEER_BEGIN(peer, open_the_gate_after_a_second, &peer);
    CHECK_OK(cudaFree(cuda_alloc(size)));
    PEER_WAIT(peer, &peer);
    peer_finish(peer);
}

BESIDE_A_SENDER_OF_BLOCKS(an_allocation_waits_for_what_a_busy_sender_of_blocks_maps, .exclusive = true)
{
    struct peer peer = start_second_rank();
    ON_PEER(peer, send_a_block_over_ucx, &peer);
    check_that_an_allocation_waits(peer, UCX);
}

static void load_mpich(void *unused)
{
    (void)unused;
    CHECK_CONTAINS(setting_read_by(MPICH_4_0), "0");
    use_device(0);
}

/* Stock MPICH without its handle cache would have closed the mapping after the message. */
BESIDE_A_SENDER_OF_BLOCKS(an_allocation_waits_for_what_a_busy_mpich_maps, .exclusive = true)
{
    struct peer peer = start_second_rank();
    load_mpich(NULL);
    ON_PEER(peer, load_mpich, &peer);
    check_that_an_allocation_waits(peer, MPICH_4_0);
}

static void allocate_and_free(void *size)
{
    use_device(0);
    CHECK_OK(cudaFree(cuda_alloc(*(size_t *)size)));
}

BESIDE_A_SENDER_OF_BLOCKS(a_third_process_waits_for_what_a_busy_sender_of_blocks_maps, .exclusive = true)
{
    struct peer peer = start_second_rank();
    struct peer third = peer_start(NULL);
    ON_PEER(peer, send_a_block_over_ucx, &peer);
    ON_PEER(third, start_cuda, &third);
    /* The owner puts off the free of a buffer that ends within a page. */
    size_t size = free_device_bytes() / 10 * 6 / PAGE * PAGE + KIB;
    struct message message = message_new(UCX, cuda_alloc(size), KIB, 1);
    ON_PEER(peer, receive_beside_a_kernel, &message);
    CHECK_OK(cudaFree(message.ptr));
    PEER_BEGIN(peer, open_the_gate_after_a_second, &peer);
    ON_PEER(third, allocate_and_free, &size);
    PEER_WAIT(peer, &peer);
    peer_finish(peer);
    peer_finish(third);
}

static void work_for_a_second(void *unused)
{
    (void)unused;
    sleep_ms(1100);
}

/* Keeps two pieces of work queued, each of which outlasts the patience with a silent neighbour. */
static void stay_busy_until_unmapped(void *state)
{
    struct message *it = state;
    cudaStream_t stream = new_stream();
    cudaEvent_t done[2];
    CHECK_OK(cudaEventCreate(&done[0]));
    CHECK_OK(cudaEventCreate(&done[1]));
    gpumem_pointer_info_t info = {0};
    for (size_t turn = 0; info.device >= 0; turn++) {
        CHECK_OK(cudaEventSynchronize(done[turn % 2]));
        CHECK_OK(cudaLaunchHostFunc(stream, work_for_a_second, NULL));
        CHECK_OK(cudaEventRecord(done[turn % 2], stream));
        CHECK_OK(gpumem_pointer_query(it->opened, &info));
    }
}

BESIDE_A_SENDER_OF_BLOCKS(an_allocation_gets_what_a_receiver_that_is_never_idle_maps, .exclusive = true)
{
    struct peer peer = start_second_rank();
    ON_PEER(peer, send_a_block_over_ucx, &peer);
    size_t size = free_device_bytes() / 10 * 6 / PAGE * PAGE;
    struct message message = message_new(UCX, cuda_alloc(size), KIB, 1);
    ON_PEER(peer, open_and_read, &message);
    PEER_BEGIN(peer, stay_busy_until_unmapped, &message);
    sleep_ms(200);
    CHECK_OK(cudaFree(message.ptr));
    CHECK_OK(cudaFree(cuda_alloc(size)));
    PEER_WAIT(peer, &message);
    peer_finish(peer);
}

CASE(no_mpi_that_keeps_mappings_gets_a_block_where_the_driver_cannot_tell_that_the_gpu_is_idle,
     .needs = SIMULATOR, .env = {"GPUMEM_SIM_DRIVER=12040"})
{
    use_device(0);
    check_refused(UCX, nccl_alloc(PAGE));
    check_refused(OPEN_MPI, nccl_alloc(PAGE));
}

/* Frees the message's stream-ordered block, if it has one, and describes a new one to its caller. */
static void replace_pool_block(void *state)
{
    struct message *it = state;
    cudaMemPool_t pool;
    char *block;
    /* The pool serves differently once the MPI is loaded. */
    CHECK(symbol_of(it->caller, "open_handle"));
    use_device(0);
    CHECK_OK(cudaDeviceGetDefaultMemPool(&pool, 0));
    if (it->ptr) {
        CHECK_OK(cudaFreeAsync(it->ptr, NULL));
        CHECK_OK(cudaDeviceSynchronize());
        CHECK_OK(cudaMemPoolTrimTo(pool, 0));
        CHECK_OK(gpumem_trim());
    }
    size_t size = it->size;
    CHECK_OK(cudaMallocAsync((void **)&block, size, NULL));
    *it = describe(it->caller, block);
    it->size = size;
}

static bool new_pool_block_has_a_handle(struct message *message)
{
    replace_pool_block(message);
    return message->code == CUDA_SUCCESS;
}

static void check_pool_block_in_a_freed_buffers_place(enum caller caller)
{
    struct peer peer = start_second_rank();
    ON_PEER(peer, start_cuda, &peer);
    struct message old = message_new(caller, cuda_alloc(128 * MIB), KIB, 1);
    ON_PEER(peer, receive_beside_a_kernel, &old);
    CHECK_OK(cudaFree(old.ptr));
    struct message next = {.caller = caller, .size = 128 * MIB};
    CHECK(new_pool_block_has_a_handle(&next));
    ON_PEER(peer, receive_beside_a_kernel, &next);
    ON_PEER(peer, step_open_the_gate, &next);
    peer_finish(peer);
}

#define WITH_THE_POOL_ALONE(id) \
    CASE(id, .env = {TWO_RANKS, "GPUMEM_POOL=on", "GPUMEM_MALLOC_CACHE=off"})

WITH_THE_POOL_ALONE(no_freed_buffers_mapping_makes_open_mpi_wait_for_a_pool_block)
{
    check_pool_block_in_a_freed_buffers_place(OPEN_MPI);
}

WITH_THE_POOL_ALONE(no_freed_buffers_mapping_makes_ucx_wait_for_a_pool_block)
{
    check_pool_block_in_a_freed_buffers_place(UCX);
}

WITH_THE_POOL_ALONE(no_receiver_waits_to_close_a_pool_block_that_a_reset_has_ended)
{
    struct peer peer = start_second_rank();
    struct message block = {.caller = OPEN_MPI, .size = 128 * MIB};
    ON_PEER(peer, start_cuda, &peer);
    CHECK(new_pool_block_has_a_handle(&block));
    ON_PEER(peer, receive_beside_a_kernel, &block);
    CHECK_OK(cudaFreeAsync(block.ptr, NULL));
    CHECK_OK(cudaDeviceSynchronize());
    CHECK_OK(cudaDeviceReset());
    struct message next = message_new(OPEN_MPI, cuda_alloc(128 * MIB), KIB, 1);
    /* A GPU's driver may choose another address, and the receiver must close the block all the same. */
    next.base = block.base;
    ON_PEER(peer, receive_beside_a_kernel, &next);
    ON_PEER(peer, step_open_the_gate, &next);
    peer_finish(peer);
}

/* The driver would open the block in that rank, and keep it mapped after its free. */
WITH_THE_POOL_ALONE(the_driver_serves_the_pool_until_every_rank_runs_gpumem)
{
    struct peer peer = start_second_rank();
    struct message message = {.caller = UCX, .size = PAGE};
    CHECK(!new_pool_block_has_a_handle(&message));
    ON_PEER(peer, start_cuda, &peer);
    WAIT_UNTIL(new_pool_block_has_a_handle(&message));
    peer_finish(peer);
}

/* A receiver that gets no answer from the sender lets the driver open the handle. */
static void check_pool_block_after_a_late_answer(enum caller caller, size_t size)
{
    struct peer sender = start_second_rank();
    struct message message = {.caller = caller, .size = size};
    ON_PEER(sender, replace_pool_block, &message);
    CHECK_OK(message.code);
    peer_stop(sender);
    receive_beside_a_kernel(&message);
    peer_resume(sender);
    CHECK_EQ(stats().map_misses, 0);
    ON_PEER(sender, replace_pool_block, &message);
    CHECK_OK(message.code);
    receive_beside_a_kernel(&message);
    step_open_the_gate(NULL);
    peer_finish(sender);
}

WITH_THE_POOL_ALONE(a_senders_late_answer_makes_no_receiver_wait_for_the_next_pool_block)
{
    check_pool_block_after_a_late_answer(OPEN_MPI, 128 * MIB);
}

WITH_THE_POOL_ALONE(a_senders_late_answer_makes_no_ucx_receiver_wait_for_the_next_pool_block)
{
    check_pool_block_after_a_late_answer(UCX, 128 * MIB);
}

WITH_THE_POOL_ALONE(a_senders_late_answer_makes_no_receiver_wait_for_the_next_small_pool_block)
{
    check_pool_block_after_a_late_answer(OPEN_MPI, KIB);
}
