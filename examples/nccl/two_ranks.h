/* Starts two NCCL ranks without MPI, on two GPUs or on one. */
#ifndef TWO_RANKS_H
#define TWO_RANKS_H

#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include <nccl.h>

static int rank;

#define OK(call) require((call) == 0, #call)

static void require(int condition, const char *text)
{
    if (!condition) {
        fprintf(stderr, "rank %d: failed: %s\n", rank, text);
        exit(1);
    }
}

/* NCCL refuses two ranks on one GPU unless they seem to be on different hosts. */
static void pose_as_separate_hosts(void)
{
    setenv("NCCL_HOSTID", rank == 0 ? "first" : "second", 1);
    setenv("NCCL_SOCKET_IFNAME", "lo", 1);
    setenv("NCCL_IB_DISABLE", "1", 1);
    setenv("NCCL_RAS_ENABLE", "0", 1);
}

static ncclComm_t join(const int id_pipe[2])
{
    int devices;
    OK(cudaGetDeviceCount(&devices));
    if (devices == 1) {
        pose_as_separate_hosts();
    }
    OK(cudaSetDevice(rank % devices));

    ncclUniqueId id;
    if (rank == 0) {
        OK(ncclGetUniqueId(&id));
        require(write(id_pipe[1], &id, sizeof id) == sizeof id, "sending the id");
    } else {
        close(id_pipe[1]);
        require(read(id_pipe[0], &id, sizeof id) == sizeof id, "receiving the id");
    }
    ncclComm_t comm;
    OK(ncclCommInitRank(&comm, 2, id, rank));
    return comm;
}

/* Runs `body` in both ranks, and returns the status for main. */
static int run_two_ranks(void (*body)(ncclComm_t comm))
{
    int id_pipe[2];
    OK(pipe(id_pipe));
    pid_t child = fork();
    require(child >= 0, "fork");
    rank = child == 0;

    ncclComm_t comm = join(id_pipe);
    body(comm);
    OK(ncclCommDestroy(comm));

    int status = 0;
    require(rank == 1 || waitpid(child, &status, 0) == child, "waitpid");
    return status != 0;
}

#endif
