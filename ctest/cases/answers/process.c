/* Answering leaves the process as able to fork, and to live within its limits, as under stock. */
#include "answers.h"

#include <dlfcn.h>
#include <sys/resource.h>

static _Atomic bool is_done;
static void (*busy_call)(void);

static void fork_children_that_load_a_library(void)
{
    const char *library = fixture("libnccl-mock.so");
    for (long round = 0; round < rounds(100, 2000); round++) {
        pid_t child = fork();
        CHECK(child >= 0);
        if (child == 0) {
            alarm((unsigned)patience(10));
            _exit(dlopen(library, RTLD_NOW) == NULL);
        }
        CHECK_OK(wait_for_exit(child));
    }
    is_done = true;
}

static void call_or_fork(int index)
{
    use_device(0);
    if (index == 0) {
        fork_children_that_load_a_library();
    }
    while (!is_done) {
        busy_call();
    }
}

static void fork_during(void (*call)(void))
{
    use_device(0);
    call();
    busy_call = call;
    run_threads(3, call_or_fork);
}

/* Each of these asks whether an MPI has been loaded by now. */
static void allocate_nothing_in_stream_order(void)
{
    CUdeviceptr address;
    CHECK_OK(cuMemAllocAsync(&address, 0, NULL));
}

CASE(a_child_forked_during_allocations_can_load_a_library, .needs = SIMULATOR)
{
    fork_during(allocate_nothing_in_stream_order);
}

static char *block;

/* Each of these finds out which library has called. */
static void ask_about_legacy_ipc(void)
{
    unsigned is_capable;
    CHECK_OK(cuPointerGetAttribute(&is_capable, CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE,
                                   DEVICE_ADDRESS(block)));
}

CASE(a_child_forked_during_queries_can_load_a_library, .needs = SIMULATOR)
{
    block = nccl_alloc(PAGE);
    fork_during(ask_about_legacy_ipc);
}

CASE(a_limit_on_file_size_leaves_sharing_to_the_driver, .needs = SIMULATOR)
{
    struct peer peer = peer_start(NULL);
    struct rlimit usual;
    gpumem_ipc_handle_t handle;
    use_device(0);
    CHECK_OK(getrlimit(RLIMIT_FSIZE, &usual));
    CHECK_OK(setrlimit(RLIMIT_FSIZE, &(struct rlimit){100 * MIB, usual.rlim_max}));

    struct message message = message_new(MPICH_4_0, cuda_alloc(PAGE), PAGE, 1);
    ON_PEER(peer, open_and_read, &message);
    ON_PEER(peer, close_it, &message);
    CHECK_LOGGED("warning", "ulimit -f");
    char *ptr = nccl_alloc(PAGE);
    check_refused(UCX, ptr);
    check_refused(OPEN_MPI, ptr);
    CHECK_EQ(gpumem_ipc_export(ptr, &handle), GPUMEM_ERR_LIMIT);
    CHECK_LOGGED("error", "ulimit -f");

    CHECK_OK(setrlimit(RLIMIT_FSIZE, &usual));
    message = message_new(MPICH_4_0, ptr, PAGE, 2);
    ON_PEER(peer, open_and_read, &message);
    peer_finish(peer);
}
