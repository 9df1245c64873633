/* An MPI gets no handle beyond stock's until every rank on the node could open it. */
#include "answers.h"

#include <sched.h>
#include <stdio.h>
#include <unistd.h>

static char *pool_block(void)
{
    void *block;
    CHECK_OK(cudaMallocAsync(&block, PAGE, NULL));
    CHECK_OK(cudaDeviceSynchronize());
    return block;
}

static void check_as_on_stock(void)
{
    char *block = nccl_alloc(PAGE);
    check_refused(UCX, block);
    check_refused(OPEN_MPI, block);
    check_refused(LIBFABRIC, block);
    check_refused(PROGRAM, block);
    CHECK_EQ(describe(OPEN_MPI, pool_block()).code, CUDA_ERROR_INVALID_VALUE);
    CHECK_OK(describe(OPEN_MPI, cuda_alloc(PAGE)).code);
}

static void check_with_second_rank(const char *setting)
{
    name_the_job();
    struct peer peer = peer_start(LIST(SECOND_RANK, setting));
    ON_PEER(peer, start_cuda, &peer);
    use_device(0);
    check_as_on_stock();
    peer_finish(peer);
}

CASE(handles_wait_until_every_rank_has_started, .env = {TWO_RANKS})
{
    name_the_job();
    struct peer peer = peer_start(LIST(SECOND_RANK));
    use_device(0);
    check_as_on_stock();
    ON_PEER(peer, start_cuda, &peer);
    doing("a stopped rank delays nobody");
    peer_stop(peer);
    struct message block = message_new(UCX, nccl_alloc(PAGE), PAGE, 1);
    peer_resume(peer);
    ON_PEER(peer, open_and_read, &block);
    struct message pooled = message_new(OPEN_MPI, pool_block(), PAGE, 2);
    ON_PEER(peer, open_and_read, &pooled);
    peer_finish(peer);
}

CASE(a_rank_that_does_not_share_gets_what_it_gets_on_stock, .env = {TWO_RANKS})
{
    check_with_second_rank("GPUMEM_SHARE=off");
}

CASE(a_rank_of_another_job_does_not_count, .env = {TWO_RANKS})
{
    check_with_second_rank("SLURM_STEP_ID=7");
}

CASE(a_rank_with_a_hidden_gpu_gets_what_it_gets_on_stock, .needs = SIMULATOR, .devices = 2, .env = {TWO_RANKS})
{
    check_with_second_rank("CUDA_VISIBLE_DEVICES=1");
}

CASE(devices_without_peer_access_get_what_they_get_on_stock, .needs = SIMULATOR, .devices = 2,
     .env = {TWO_RANKS, "GPUMEM_SIM_PEERS=none"})
{
    check_with_second_rank("GPUMEM_SHARE=on");
}

CASE(without_a_launcher_only_the_program_and_mpich_get_handles, .env = {"OMPI_COMM_WORLD_LOCAL_SIZE="})
{
    use_device(0);
    char *block = nccl_alloc(PAGE);
    check_refused(UCX, block);
    check_refused(OPEN_MPI, block);
    CHECK_OK(describe(PROGRAM, block).code);
    CHECK_OK(describe(MPICH_4_0, block).code);
}

static void leave_network_namespace(void *has_left)
{
    *(bool *)has_left = unshare(CLONE_NEWNET) == 0;
}

CASE(a_rank_that_leaves_its_network_namespace_still_opens, .env = {TWO_RANKS})
{
    bool has_left;
    name_the_job();
    struct peer peer = peer_start(LIST(SECOND_RANK));
    ON_PEER(peer, start_cuda, &peer);
    ON_PEER(peer, leave_network_namespace, &has_left);
    if (!has_left) {
        skip("needs the right to make a network namespace");
    }
    use_device(0);
    struct message message = message_new(OPEN_MPI, nccl_alloc(PAGE), PAGE, 1);
    ON_PEER(peer, open_and_read, &message);
    peer_finish(peer);
}

static void check_opened_by_driver(void *state)
{
    open_and_read(state);
    CHECK_EQ(stats().mappings_in_use, 0);
}

CASE(mappings_stay_the_drivers_while_a_rank_could_not_open_a_replaced_handle, .env = {TWO_RANKS})
{
    name_the_job();
    struct peer receiver = peer_start(LIST("OMPI_COMM_WORLD_LOCAL_SIZE=1"));
    use_device(0);
    struct message message = message_new(OPEN_MPI, cuda_alloc(2 * PAGE), PAGE, 1);
    ON_PEER(receiver, check_opened_by_driver, &message);
    peer_finish(receiver);
}
