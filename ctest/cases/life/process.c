/* The start and end of a process, forks and signals. */
#include "support.h"

#include <dirent.h>
#include <signal.h>

TEST(cuda_free_of_null_creates_the_context)
{
    CUcontext context;
    CHECK(!has_context(0));
    CHECK_OK(cudaFree(NULL));
    CHECK(has_context(0));
    CHECK_OK(cuCtxGetCurrent(&context));
    CHECK(context != NULL);
}

/* The driver is loaded here, so gpumem has already begun to intercept it. */
TEST(a_child_forked_before_cuda_starts_can_use_it, .modes = INTERCEPT_ON, .keeps_all = true)
{
    pid_t child = fork();
    CHECK(child >= 0);
    record_frees(0);
    struct share share = share_new(NCCL, PAGE, 1);
    step_free(&share);
    CHECK_FREED(share.ptr, PAGE);
    wait_until_clean();
    CHECK_ZERO(nccl_alloc(PAGE), PAGE);
    CHECK_EQ(stats().hits, 1);
    if (child == 0) {
        exit(EXIT_SUCCESS);
    }
    CHECK_OK(wait_for_exit(child));
}

static struct share left_over[EXPORTABLE_KINDS];

/* As a C++ static's destructor does. The calls may fail, but must return. */
static void free_at_exit(void)
{
    MPL_pointer_attr_t attr;
    if (left_over[NCCL].ptr != NULL) {
        MPL_gpu_query_pointer_attr(left_over[PLAIN].ptr, &attr);
        ncclMemFree(left_over[NCCL].ptr);
        cudaFree(left_over[PLAIN].ptr);
        cuMemFree(DEVICE_ADDRESS(left_over[POOL].ptr));
        gpumem_trim();
    }
}

__attribute__((destructor)) static void free_as_the_very_last_thing(void)
{
    free_at_exit();
}

TEST(frees_after_the_runtime_has_shut_down_exit_cleanly)
{
    /* Registered before CUDA starts, so it runs after CUDA's own exit handlers. */
    CHECK_OK(atexit(free_at_exit));
    use_device(0);
    record_frees(0);
    for (enum kind kind = 0; kind < EXPORTABLE_KINDS; kind++) {
        left_over[kind] = share_new(kind, PAGE, 1);
    }
    /* The background thread is still at work when the process exits. */
    for (int i = 0; i < 20; i++) {
        CHECK_OK(ncclMemFree(nccl_alloc(8 * PAGE)));
    }
}

static bool blocks_signals(const char *thread)
{
    char line[256];
    bool ours = false;
    unsigned long blocked = 0;
    FILE *status = fopen(format_text("/proc/self/task/%s/status", thread), "r");
    CHECK(status != NULL);
    while (fgets(line, sizeof line, status) != NULL) {
        ours |= strncmp(line, "Name:\tgpumem", strlen("Name:\tgpumem")) == 0;
        sscanf(line, "SigBlk: %lx", &blocked);
    }
    fclose(status);
    unsigned long wanted = 1ul << (SIGINT - 1) | 1ul << (SIGTERM - 1) | 1ul << (SIGUSR1 - 1);
    CHECK(!ours || (blocked & wanted) == wanted);
    return ours;
}

TEST(threads_start_on_first_need_and_take_no_signals, .needs = SIMULATOR, .modes = INTERCEPT_ON,
     .keeps_all = true)
{
    start_mpl();
    CHECK_UNKNOWN(left_over);
    CHECK_EQ(running_threads(), 1);

    struct share share = share_new(NCCL, PAGE, 1);
    step_free(&share);
    wait_until_clean();
    int checked = 0;
    DIR *threads = opendir("/proc/self/task");
    for (struct dirent *entry; (entry = readdir(threads)) != NULL;) {
        checked += entry->d_name[0] != '.' && blocks_signals(entry->d_name);
    }
    closedir(threads);
    CHECK_NE(checked, 0);
}

static _Atomic bool forks_done;

static _Noreturn void try_gpumem_in_the_child(struct share *share)
{
    MPL_pointer_attr_t attr;
    gpumem_stats_t numbers;
    void *ptr;
    alarm((unsigned)patience(20));
    CHECK_OK(MPL_gpu_query_pointer_attr(&attr, &attr));
    CHECK_EQ(attr.type, MPL_GPU_POINTER_UNREGISTERED_HOST);
    CHECK_EQ(ncclMemAlloc(&ptr, PAGE), NCCL_CUDA_ERROR);
    CHECK_CONTAINS(gpumem_last_error(), "fork");
    /* The parent's registry must not answer for memory that the child does not have. */
    CHECK(MPL_gpu_query_pointer_attr(share->ptr, &attr) != 0 || attr.type != MPL_GPU_POINTER_DEV);
    CHECK_EQ(gpumem_buffer_bounds(share->ptr, &ptr, &(size_t){0}), GPUMEM_ERR_NO_DEVICE);
    /* None of these may hang, or touch what the parent shares. */
    ncclMemFree(share->ptr);
    gpumem_get_stats(&numbers, sizeof numbers);
    gpumem_trim();
    MPL_gpu_finalize();
    exit(EXIT_SUCCESS);
}

static struct share parents_share;

static void fork_or_keep_busy(int index)
{
    use_device(0);
    if (index == 0) {
        for (long round = 0; round < heavy_rounds(24, 500); round++) {
            pid_t child = fork();
            CHECK(child >= 0);
            if (child == 0) {
                try_gpumem_in_the_child(&parents_share);
            }
            CHECK_OK(wait_for_exit(child));
        }
        forks_done = true;
    }
    while (!forks_done) {
        struct share share = share_new(index == 1 ? NCCL : PLAIN, KIB, 1);
        step_free(&share);
    }
}

TEST(forking_while_threads_run_harms_neither_side, .env = {"GPUMEM_LOG=off"})
{
    struct peer peer = peer_start(NULL);
    parents_share = share_new(NCCL, PAGE, 1);
    ON_PEER(peer, step_receive, &parents_share);
    run_threads(3, fork_or_keep_busy);
    ON_PEER(peer, step_receive, &parents_share);
    struct share new = share_new(NCCL, PAGE, 2);
    ON_PEER(peer, step_receive, &new);
    peer_finish(peer);
}
