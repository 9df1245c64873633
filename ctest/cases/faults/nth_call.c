/* For every entry point and every N, the Nth driver call fails. */
#include "support.h"

static struct peer peer;
static struct share share;
static void *ptr;
static char host[8 * KIB];

/* `attempt` is the call under test. `finish` checks what it did and undoes it. */
struct operation {
    const char *name;
    void (*prepare)(void);
    int (*attempt)(void);
    void (*finish)(void);
    int error; /* the interface's one code, or 0 for gpumem's own statuses */
    enum kind kind;
};

static void nothing(void)
{
}

static void allocate(void)
{
    share.ptr = buffer_new(share.kind, share.size).ptr;
    write_pattern(share.ptr, KIB, 1);
}

static void release(void)
{
    step_free(&share);
}

static void leave_block_in_cache(void)
{
    allocate();
    release();
    wait_until_clean();
}

static int nccl_mem_alloc(void)
{
    return (int)ncclMemAlloc(&ptr, share.size);
}

static void check_and_free_block(void)
{
    CHECK_ZERO(ptr, KIB);
    CHECK_BOUNDS(ptr, ptr, share.size);
    CHECK_OK(ncclMemFree(ptr));
}

static int nccl_mem_free(void)
{
    return (int)ncclMemFree(share.ptr);
}

static void check_next_block(void)
{
    CHECK_OK(nccl_mem_alloc());
    check_and_free_block();
}

static int mpl_init(void)
{
    int count = 0;
    int id = -1;
    int status = MPL_gpu_init(&count, &id);
    if (status == MPL_SUCCESS) {
        CHECK_EQ(count, 2);
        status = MPL_gpu_get_global_dev_ids(&id, 1);
    }
    return status;
}

static int mpl_malloc(void)
{
    return MPL_gpu_malloc(&ptr, KIB, 0);
}

static int mpl_free(void)
{
    return MPL_gpu_free(ptr);
}

static int cuda_free(void)
{
    return cudaFree(ptr) == cudaSuccess ? 0 : -1;
}

static int mpl_malloc_host(void)
{
    return MPL_gpu_malloc_host(&ptr, KIB);
}

static int mpl_free_host(void)
{
    return MPL_gpu_free_host(ptr);
}

static int mpl_register(void)
{
    return MPL_gpu_register_host(host, sizeof host);
}

static int mpl_unregister(void)
{
    return MPL_gpu_unregister_host(host);
}

static int query(void)
{
    MPL_pointer_attr_t attr;
    int status = MPL_gpu_query_pointer_attr(share.ptr + 1, &attr);
    CHECK(status != MPL_SUCCESS || attr.type == MPL_GPU_POINTER_DEV);
    return status;
}

static int bounds(void)
{
    uintptr_t size;
    int status = MPL_gpu_get_buffer_bounds(share.ptr + 1, &ptr, &size);
    CHECK(status != MPL_SUCCESS || (ptr == share.ptr && size == share.size));
    return status;
}

static int explain(void)
{
    char text[1024];
    return gpumem_explain(share.ptr, text, sizeof text);
}

static int export(void)
{
    return gpumem_ipc_export(share.ptr, &share.handle);
}

static int export_fabric(void)
{
    unsigned char handle[64];
    return gpumem_ipc_export_fabric(share.ptr, handle);
}

static void send_and_release(void)
{
    struct share first_bytes = share;
    first_bytes.size = KIB;
    ON_PEER(peer, step_receive, &first_bytes);
    release();
}

static void allocate_and_export(void)
{
    allocate();
    CHECK_OK(export());
}

static void step_try_to_receive(void *state)
{
    struct share *wanted = state;
    void *base;
    wanted->status = gpumem_ipc_map(&wanted->handle, 0, 0, &base, NULL);
    if (wanted->status == GPUMEM_SUCCESS) {
        CHECK_PATTERN(base, KIB, 1);
        CHECK_OK(gpumem_ipc_unmap(base));
    } else {
        CHECK_LOGGED("error", "");
    }
}

/* The driver calls are those of this process's service thread; the peer reports the error. */
static int serve(void)
{
    ON_PEER(peer, step_try_to_receive, &share);
    return share.status == GPUMEM_SUCCESS ? 0 : -1;
}

static void step_create_small(void *state)
{
    struct share *made = state;
    use_device(0);
    made->ptr = buffer_new(made->kind, made->size).ptr;
    write_pattern(made->ptr, KIB, 1);
    CHECK_OK(gpumem_ipc_export(made->ptr, &made->handle));
}

static void peer_exports(void)
{
    ON_PEER(peer, step_create_small, &share);
}

static int map(void)
{
    return gpumem_ipc_map(&share.handle, 0, 0, &ptr, NULL);
}

static int unmap(void)
{
    return gpumem_ipc_unmap(ptr);
}

static void peer_frees(void)
{
    ON_PEER(peer, step_free, &share);
}

static void check_and_unmap(void)
{
    CHECK_PATTERN(ptr, KIB, 1);
    CHECK_OK(unmap());
    peer_frees();
}

static void import(void)
{
    peer_exports();
    CHECK_OK(map());
}

static void leave_mapping_in_cache(void)
{
    import();
    CHECK_OK(unmap());
}

#define CHECKED(function)           \
    static void do_##function(void) \
    {                               \
        CHECK_OK(function());       \
    }
CHECKED(mpl_malloc)
CHECKED(mpl_free)
CHECKED(mpl_malloc_host)
CHECKED(mpl_free_host)
CHECKED(mpl_register)
CHECKED(mpl_unregister)

/* SILENT: the error is not this process's gpumem's to log. */
enum { MPL = MPL_ERR_GPU_INTERNAL, SILENT = -1 };

#define SHARING(kind)                                                                    \
    {"export", allocate, export, send_and_release, 0, kind},                             \
        {"serve", allocate_and_export, serve, release, SILENT, kind},                    \
        {"map", peer_exports, map, check_and_unmap, 0, kind},                            \
        {"unmap", import, unmap, peer_frees, 0, kind},                                   \
        {"trim of a mapping", leave_mapping_in_cache, gpumem_trim, peer_frees, 0, kind}, \
        {"query", allocate, query, release, MPL, kind},                                  \
        {"bounds", allocate_and_export, bounds, release, MPL, kind},                     \
    {                                                                                    \
        "explain", allocate, explain, release, 0, kind                                   \
    }

static const struct operation operations[] = {
    {"ncclMemAlloc", nothing, nccl_mem_alloc, check_and_free_block, NCCL_CUDA_ERROR, NCCL},
    {"MPL_gpu_init", nothing, mpl_init, nothing, MPL, NCCL},
    {"warm ncclMemAlloc", leave_block_in_cache, nccl_mem_alloc, check_and_free_block,
     NCCL_CUDA_ERROR, NCCL},
    {"ncclMemFree", allocate, nccl_mem_free, check_next_block, NCCL_CUDA_ERROR, NCCL},
    {"trim of a block", leave_block_in_cache, gpumem_trim, check_next_block, 0, NCCL},
    {"MPL_gpu_malloc", nothing, mpl_malloc, do_mpl_free, MPL, PLAIN},
    {"MPL_gpu_free", do_mpl_malloc, mpl_free, nothing, MPL, PLAIN},
    {"cudaFree", do_mpl_malloc, cuda_free, nothing, SILENT, PLAIN},
    {"MPL_gpu_malloc_host", nothing, mpl_malloc_host, do_mpl_free_host, MPL, PINNED},
    {"MPL_gpu_free_host", do_mpl_malloc_host, mpl_free_host, nothing, MPL, PINNED},
    {"MPL_gpu_register_host", nothing, mpl_register, do_mpl_unregister, MPL, REGISTERED},
    {"MPL_gpu_unregister_host", do_mpl_register, mpl_unregister, nothing, MPL, REGISTERED},
    SHARING(NCCL),
    SHARING(PLAIN),
    SHARING(VMM),
    SHARING(POOL),
};

struct fault {
    size_t operation;
    uint64_t nth;
    int code;
    bool happened;
};

static void expect_the_right_error(const struct operation *operation, int code, int status)
{
    char log[2048];
    int native = code == CUDA_ERROR_OUT_OF_MEMORY ? GPUMEM_ERR_OUT_OF_MEMORY : GPUMEM_ERR_DRIVER;
    CHECK_EQ(status, operation->error != 0 ? operation->error : native);
    if (operation->error != SILENT) {
        CHECK_EQ(log_read(log, sizeof log), 1);
        CHECK_CONTAINS(log, code == CUDA_ERROR_OUT_OF_MEMORY ? "memory" : "failed with CUDA_ERROR");
    }
}

/* The call either fails properly and then works, or gets around the fault. */
static void run_with_fault(const struct operation *operation, struct fault *fault)
{
    doing("%s (%s memory), driver call %lu fails with %d", operation->name,
          kind_name(operation->kind), (unsigned long)fault->nth, fault->code);
    share = (struct share){.kind = operation->kind, .size = 2 * PAGE, .seed = 1};
    operation->prepare();
    CHECK_OK(SIM(fail)(NULL, fault->nth, fault->code));
    int status = operation->attempt();
    wait_until_clean();
    fault->happened = !SIM(fail_pending)();
    CHECK_OK(SIM(fail)(NULL, 0, 0));
    if (status != 0) {
        CHECK(fault->happened);
        expect_the_right_error(operation, fault->code, status);
        CHECK_OK(operation->attempt());
    }
    log_discard();
    operation->finish();
}

static void sweep(const struct operation *operation)
{
    static const int codes[] = {CUDA_ERROR_UNKNOWN, CUDA_ERROR_OUT_OF_MEMORY};
    /* Once with no fault, to start the threads and sockets that stay. */
    run_with_fault(operation, &(struct fault){0});
    struct usage before = usage_now();
    for (size_t i = 0; i < COUNT(codes); i++) {
        struct fault fault = {.code = codes[i], .happened = true};
        for (fault.nth = 1; fault.happened; fault.nth++) {
            run_with_fault(operation, &fault);
            CHECK_NO_LEAKS(before);
        }
    }
}

static void sweep_in_own_process(void *state)
{
    peer = peer_start(NULL);
    use_device(0);
    /* The service thread opens a descriptor of its own, which must not count as a leak. */
    share = share_new(PLAIN, KIB, 1);
    send_and_release();
    sweep(&operations[*(size_t *)state]);
    peer_finish(peer);
}

/* A process for each operation: a fault may rightly turn a feature off for good. */
TEST(every_driver_call_of_every_entry_point_fails_in_turn, .needs = SIMULATOR, .devices = 2,
     .env = {"GPUMEM_LOG=error"})
{
    for (size_t i = 0; i < COUNT(operations); i++) {
        IN_NEW_PROCESS(NULL, sweep_in_own_process, &i);
    }
}

TEST(every_driver_call_of_a_fabric_export_fails_in_turn, .needs = SIMULATOR, .modes = INTERCEPT_ON,
     .env = {"GPUMEM_LOG=error", "GPUMEM_SIM_FABRIC=working"})
{
    use_device(0);
    sweep(&(struct operation){"fabric export", allocate, export_fabric, release, 0, NCCL});
}

static void fail_the_first_call(void *state)
{
    struct fault *fault = state;
    gpumem_sim_counts_t held;
    run_with_fault(&operations[fault->operation], fault);
    CHECK_OK(gpumem_trim());
    CHECK_OK(SIM(counts)(&held));
    CHECK_EQ(held.handles + held.reservations + held.mappings + held.allocations + held.bytes, 0);
}

/* Start-up runs once, so each of its driver calls needs a new process. */
TEST(every_driver_call_of_start_up_fails_in_turn, .needs = SIMULATOR, .devices = 2,
     .env = {"GPUMEM_LOG=error"})
{
    for (size_t operation = 0; operation < 2; operation++) {
        struct fault fault = {.operation = operation, .code = CUDA_ERROR_UNKNOWN, .happened = true};
        for (fault.nth = 1; fault.happened; fault.nth++) {
            IN_NEW_PROCESS(NULL, fail_the_first_call, &fault);
        }
        CHECK_LE(3, fault.nth);
    }
}

TEST(an_open_that_meets_an_older_mapping_is_tried_again, .needs = SIMULATOR)
{
    peer = peer_start(NULL);
    share = (struct share){.kind = PLAIN, .size = PAGE, .seed = 1};
    ON_PEER(peer, step_create, &share);
    CHECK_OK(SIM(fail)("cuIpcOpenMemHandle_v2", 1, CUDA_ERROR_ALREADY_MAPPED));
    step_receive(&share);
    CHECK(!SIM(fail_pending)());
    peer_finish(peer);
}
