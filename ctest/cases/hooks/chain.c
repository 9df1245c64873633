/* The order, life and re-entrancy of the free-hook chain. */
#include "support.h"

static char order[16];

static void note(char name)
{
    CHECK(strlen(order) + 1 < sizeof order);
    order[strlen(order)] = name;
}

static void native_hook(void *base, size_t size, void *user)
{
    (void)base;
    (void)size;
    note(*(const char *)user);
}

static void mpl_hook(void *ptr)
{
    (void)ptr;
    note('m');
}

static uint64_t add_named_hook(const char *name)
{
    uint64_t id;
    CHECK_OK(gpumem_free_hook_add(native_hook, (void *)name, 0, &id));
    return id;
}

static void free_and_expect(const char *expected)
{
    char *ptr = cuda_alloc(KIB);
    memset(order, 0, sizeof order);
    CHECK_OK(cudaFree(ptr));
    CHECK_UNKNOWN(ptr);
    if (strcmp(order, expected) != 0) {
        FAIL("the hooks ran as \"%s\", not \"%s\"", order, expected);
    }
}

TEST(hooks_run_newest_first_until_removed)
{
    doing("before MPL_gpu_init");
    free_and_expect("");
    uint64_t first = add_named_hook("a");
    start_mpl();
    CHECK_OK(MPL_gpu_free_hook_register(mpl_hook));
    uint64_t second = add_named_hook("b");
    free_and_expect("bma");

    CHECK_OK(gpumem_free_hook_remove(second));
    CHECK_REFUSED(gpumem_free_hook_remove(second), GPUMEM_ERR_INVALID_ARGUMENT, "hook");
    free_and_expect("ma");

    doing("after MPL_gpu_finalize");
    CHECK_OK(MPL_gpu_finalize());
    free_and_expect("a");
    CHECK_OK(gpumem_free_hook_remove(first));
    free_and_expect("");

    doing("in a second session");
    start_mpl();
    CHECK_OK(MPL_gpu_free_hook_register(mpl_hook));
    free_and_expect("m");
}

static uint64_t busy_id;
static char *inner_plain;
static char *inner_block;

static void busy_hook(void *base, size_t size, void *user)
{
    (void)user;
    note('(');
    CHECK_OK(gpumem_free_hook_remove(busy_id));
    CHECK_BOUNDS(base, base, size);
    add_named_hook("n");
    CHECK_OK(cudaFree(inner_plain));
    CHECK_OK(ncclMemFree(inner_block));
    nccl_alloc(PAGE);
    CHECK_OK(gpumem_trim());
    note(')');
}

static void free_again(void *base, size_t size, void *user)
{
    (void)size;
    note('f');
    *(int *)user = ncclMemFree(base);
}

TEST(a_hook_may_free_query_add_and_remove)
{
    inner_plain = cuda_alloc(KIB);
    inner_block = nccl_alloc(PAGE);
    uint64_t oldest = add_named_hook("a");
    CHECK_OK(gpumem_free_hook_add(busy_hook, NULL, 0, &busy_id));
    /* The added hook sees the inner frees, but not the one that was under way. */
    free_and_expect("(nana)a");
    CHECK_OK(gpumem_free_hook_remove(oldest));
    free_and_expect("n");

    doing("a hook that frees the very buffer");
    int inner_status = -1;
    uint64_t id;
    memset(order, 0, sizeof order);
    CHECK_OK(gpumem_free_hook_add(free_again, &inner_status, 0, &id));
    CHECK_OK(ncclMemFree(nccl_alloc(PAGE)));
    CHECK_EQ(inner_status, NCCL_CUDA_ERROR);
    CHECK_LOGGED("error", "");
    CHECK_EQ(strcmp(order, "fn"), 0);
}

enum { THREADS = 6 };
static _Thread_local void *seen_here;
static _Atomic long seen_in_all;

static void count_free(void *base, size_t size, void *user)
{
    (void)size;
    (void)user;
    CHECK_EQ(seen_here, NULL);
    seen_here = base;
    seen_in_all++;
}

static void do_nothing(void *base, size_t size, void *user)
{
    (void)base;
    (void)size;
    (void)user;
}

static void free_while_the_chain_changes(int index)
{
    use_device(0);
    for (long round = 0; round < heavy_rounds(80, 10000); round++) {
        uint64_t id;
        struct buffer buffer = buffer_new(index % 2 ? NCCL : PLAIN, KIB);
        CHECK_OK(gpumem_free_hook_add(do_nothing, NULL, 0, &id));
        buffer_free(buffer);
        CHECK_EQ(seen_here, buffer.ptr);
        seen_here = NULL;
        CHECK_OK(gpumem_free_hook_remove(id));
    }
}

TEST(each_free_runs_the_chain_once_on_its_own_thread)
{
    uint64_t id;
    CHECK_OK(gpumem_free_hook_add(count_free, NULL, 0, &id));
    run_threads(THREADS, free_while_the_chain_changes);
    CHECK_EQ(seen_in_all, THREADS * heavy_rounds(80, 10000));
}

static _Atomic int hooks_entered;

static void meet_the_other_thread(void *base, size_t size, void *user)
{
    do_nothing(base, size, user);
    hooks_entered++;
    WAIT_UNTIL(hooks_entered >= 2);
}

static void free_one_buffer(int index)
{
    use_device(0);
    buffer_free(buffer_new(index == 0 ? NCCL : PLAIN, KIB));
}

TEST(no_lock_is_held_across_a_hook, .needs = SIMULATOR)
{
    uint64_t id;
    CHECK_OK(gpumem_free_hook_add(meet_the_other_thread, NULL, 0, &id));
    run_threads(2, free_one_buffer);
    CHECK_EQ(hooks_entered, 2);
}

static struct buffer contested;
static _Atomic int winners;

static void race_to_free(int unused)
{
    (void)unused;
    use_device(0);
    int status =
        contested.kind == NCCL ? (int)ncclMemFree(contested.ptr) : (int)cudaFree(contested.ptr);
    winners += status == 0;
}

TEST(of_two_racing_frees_one_wins_and_runs_the_chain, .needs = SIMULATOR)
{
    record_frees(0);
    for (long round = 0; round < rounds(100, 5000); round++) {
        contested = buffer_new(round % 2 ? NCCL : PLAIN, PAGE);
        doing("%s memory", kind_name(contested.kind));
        winners = 0;
        run_threads(2, race_to_free);
        CHECK_EQ(winners, 1);
        CHECK_FREED(contested.ptr, PAGE);
        log_discard();
    }
}
