/* Sharing under the limits that containers and job launchers set on their ranks. */
#include "support.h"

#include <errno.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sched.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>

static void send_every_kind(struct peer peer)
{
    use_device(0);
    for (enum kind kind = 0; kind < EXPORTABLE_KINDS; kind++) {
        struct share share = share_new(kind, PAGE, 1 + kind);
        ON_PEER(peer, step_receive, &share);
    }
}

static void step_give_up_ptrace(void *unused)
{
    struct sock_filter rules[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_pidfd_getfd, 2, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_ptrace, 1, 0),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
    };
    struct sock_fprog filter = {COUNT(rules), rules};
    (void)unused;
    if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) != 0 ||
        prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter) != 0) {
        skip("needs seccomp filters: %s", strerror(errno));
    }
}

TEST(sharing_needs_no_ptrace_right, .modes = INTERCEPT_ON)
{
    struct peer peer = peer_start(NULL);
    ON_PEER(peer, step_give_up_ptrace, &peer);
    send_every_kind(peer);
    peer_finish(peer);
}

static void step_enter_own_network(void *unused)
{
    (void)unused;
    if (unshare(CLONE_NEWNET) != 0) {
        skip("needs the right to make a network namespace: %s", strerror(errno));
    }
}

static void step_refused_with_advice(void *state)
{
    step_refused(state);
    CHECK_CONTAINS(gpumem_last_error(), "GPUMEM_SOCKET_DIR");
}

TEST(network_namespaces_share_through_a_directory, .modes = INTERCEPT_ON)
{
    const char *const *shared = LIST(format_text("GPUMEM_SOCKET_DIR=%s", scratch_dir()));
    struct peer exporter = peer_start(shared);
    struct peer importer = peer_start(shared);
    ON_PEER(importer, step_enter_own_network, &importer);
    struct share share = {.kind = NCCL, .size = PAGE, .seed = 1};
    ON_PEER(exporter, step_create, &share);
    ON_PEER(importer, step_receive, &share);

    doing("an exporter without the setting");
    share = share_new(NCCL, PAGE, 2);
    share.status = GPUMEM_ERR_PEER;
    ON_PEER(importer, step_refused_with_advice, &share);

    peer_finish(exporter);
    peer_finish(importer);
    CHECK_EQ(files_in(scratch_dir()), 0);
}

static void step_count_descriptors(void *state)
{
    *(int *)state = open_descriptors();
}

TEST(descriptor_use_stays_flat, .modes = INTERCEPT_ON, .timeout = 600,
     .env = {"GPUMEM_SIM_MEMORY=32G"})
{
    if (!on_simulator() && !rounds(false, true)) {
        skip("takes too long on a GPU without --long");
    }
    CHECK_OK(setrlimit(RLIMIT_NOFILE, &(struct rlimit){256, 256}));
    struct peer peer = peer_start(NULL);
    int first[2] = {0};
    int last[2];
    use_device(0);
    /* All of them stay alive. */
    for (uint32_t i = 1; i <= 10000; i++) {
        struct share share = share_new(i % 4 == 0 ? PLAIN : NCCL, 64, i);
        ON_PEER(peer, step_receive, &share);
        if (i == 8) {
            step_count_descriptors(&first[0]);
            ON_PEER(peer, step_count_descriptors, &first[1]);
        }
    }
    step_count_descriptors(&last[0]);
    ON_PEER(peer, step_count_descriptors, &last[1]);
    CHECK_LE(last[0], first[0] + 2);
    CHECK_LE(last[1], first[1] + 2);
    peer_finish(peer);
}

static void step_map_or_be_told_why(void *state)
{
    struct share *share = state;
    void *base;
    if (gpumem_ipc_map(&share->handle, 0, 0, &base, NULL) == GPUMEM_SUCCESS) {
        share->mapped = base;
        step_check(share);
    } else {
        CHECK_LOGGED("error", "visible");
    }
}

TEST(ranks_with_other_device_lists_map_or_are_told_why, .needs = SIMULATOR, .devices = 2,
     .env = {"CUDA_VISIBLE_DEVICES=1"})
{
    struct peer disjoint = peer_start(LIST("CUDA_VISIBLE_DEVICES=0"));
    struct peer all = peer_start(LIST("CUDA_VISIBLE_DEVICES=0,1"));
    use_device(0);
    for (enum kind kind = 0; kind < EXPORTABLE_KINDS; kind++) {
        struct share share = share_new(kind, PAGE, 1 + kind);
        ON_PEER(disjoint, step_map_or_be_told_why, &share);
        for (share.device = 0; share.device < 2; share.device++) {
            ON_PEER(all, step_receive, &share);
        }
    }
    peer_finish(disjoint);
    peer_finish(all);
}

static void step_refused_for_no_peer_access(void *state)
{
    struct share *share = state;
    void *base;
    CHECK_NE(gpumem_ipc_map(&share->handle, 1, 0, &base, NULL), GPUMEM_SUCCESS);
    CHECK_LOGGED("error", "peer");
    step_receive(share);
}

TEST(a_device_without_peer_access_is_refused, .needs = SIMULATOR, .devices = 2,
     .modes = INTERCEPT_ON, .env = {"GPUMEM_SIM_PEERS=none"})
{
    struct peer peer = peer_start(NULL);
    use_device(0);
    for (enum kind kind = 0; kind < EXPORTABLE_KINDS; kind++) {
        struct share share = share_new(kind, PAGE, 1 + kind);
        ON_PEER(peer, step_refused_for_no_peer_access, &share);
    }
    peer_finish(peer);
}
