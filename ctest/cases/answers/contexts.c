/* An MPI opens a handle in the current context, which need not be the primary one. */
#include "answers.h"

#define BETWEEN_RANKS(id) CASE(id, .env = {TWO_RANKS, "GPUMEM_MALLOC_CACHE=off"})

static CUgreenCtx green;

static void enter_a_context_of_its_own(void *unused)
{
    (void)unused;
    use_device(0);
    new_context(0);
}

static void enter_a_green_context(void *unused)
{
    (void)unused;
    use_device(0);
    CHECK_OK(cuCtxSetCurrent(new_green_context(&green)));
}

static void check_that_a_free_ends_the_mapping(step_fn *enter)
{
    struct peer peer = start_second_rank();
    ON_PEER(peer, enter, &peer);
    struct message message = message_new(UCX, cuda_alloc(128 * MIB), KIB, 1);
    ON_PEER(peer, open_and_read, &message);
    CHECK_OK(cudaFree(message.ptr));
    ON_PEER(peer, wait_until_unmapped, &message);
    ON_PEER(peer, close_it, &message);
    peer_finish(peer);
}

BETWEEN_RANKS(a_free_ends_a_mapping_in_a_context_of_the_programs)
{
    check_that_a_free_ends_the_mapping(enter_a_context_of_its_own);
}

BETWEEN_RANKS(a_free_ends_a_mapping_in_a_green_context)
{
    check_that_a_free_ends_the_mapping(enter_a_green_context);
}

static void open_in_a_green_context_that_ends(void *state)
{
    CUcontext primary;
    use_device(0);
    CHECK_OK(cuCtxGetCurrent(&primary));
    enter_a_green_context(NULL);
    open_and_read(state);
    CHECK_OK(cuCtxSetCurrent(primary));
    CHECK_OK(cuGreenCtxDestroy(green));
}

/* The driver opens a small buffer, and gpumem makes the close. */
BETWEEN_RANKS(a_mapping_can_be_closed_after_its_green_context_has_ended)
{
    struct peer peer = start_second_rank();
    ON_PEER(peer, start_cuda, &peer);
    struct message message = message_new(UCX, cuda_alloc(KIB), KIB, 1);
    ON_PEER(peer, open_in_a_green_context_that_ends, &message);
    ON_PEER(peer, read_again, &message);
    ON_PEER(peer, close_it, &message);
    ON_PEER(peer, wait_until_unmapped, &message);
    peer_finish(peer);
}

/* Copies as the MPI does, after it has taken memory that could come at the same addresses. */
static void copy_from_the_old_address(void *state)
{
    struct message *it = state;
    CUdeviceptr local;
    CHECK_OK(cuMemAlloc(&local, 128 * MIB));
    CHECK_OK(cuMemcpyDtoDAsync(local, (CUdeviceptr)it->opened + (it->ptr - it->base), it->size, NULL));
    CHECK_PATTERN((char *)local, it->size, it->seed);
    CHECK_OK(cuMemFree(local));
}

static void reset_the_device(void *unused)
{
    (void)unused;
    CHECK_OK(cudaDeviceReset());
    use_device(0);
}

static void replace_the_context(void *unused)
{
    CUcontext current;
    CHECK_OK(cuCtxGetCurrent(&current));
    CHECK_OK(cuCtxDestroy(current));
    enter_a_context_of_its_own(unused);
}

/* On stock the MPI stages a stream-ordered block, and so has no mapping to lose. */
static void check_that_copies_outlive_the_context(step_fn *enter, step_fn *end)
{
    struct peer peer = start_second_rank();
    ON_PEER(peer, enter, &peer);
    size_t size = 128 * MIB;
    struct message message = message_new(UCX, (char *)cuda_alloc(size) + 4 * KIB, KIB, 1);
    ON_PEER(peer, open_and_read, &message);
    for (int round = 0; round < 2; round++) {
        ON_PEER(peer, end, &peer);
        write_pattern(message.ptr, message.size, ++message.seed);
        ON_PEER(peer, copy_from_the_old_address, &message);
    }
    size_t free_before = free_device_bytes();
    CHECK_OK(cudaFree(message.base));
    ON_PEER(peer, close_it, &message);
    if (on_simulator()) {
        WAIT_UNTIL(free_device_bytes() >= free_before + size);
    }
    peer_finish(peer);
}

BETWEEN_RANKS(an_mpis_copies_outlive_a_reset)
{
    check_that_copies_outlive_the_context(start_cuda, reset_the_device);
}

BETWEEN_RANKS(an_mpis_copies_outlive_a_destroyed_context)
{
    check_that_copies_outlive_the_context(enter_a_context_of_its_own, replace_the_context);
}

/* The driver lets only one context of a device have a handle open, so gpumem's cached mapping must give way. */
BETWEEN_RANKS(a_handle_that_was_closed_in_one_context_opens_in_another)
{
    struct peer peer = start_second_rank();
    ON_PEER(peer, start_cuda, &peer);
    struct message message = message_new(OPEN_MPI, cuda_alloc(128 * MIB), KIB, 1);
    ON_PEER(peer, open_and_read, &message);
    ON_PEER(peer, close_it, &message);
    ON_PEER(peer, enter_a_context_of_its_own, &peer);
    ON_PEER(peer, open_and_read, &message);
    peer_finish(peer);
}
