/* A program whose allocations the report must name. A comment marks each line that a test looks for.
 *
 *   sites SCENARIO [ARGUMENT]
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <ucontext.h>
#include <unistd.h>

#include <cuda_runtime_api.h>
#include <gpumem/gpumem.h>

#define MIB ((size_t)1 << 20)
#define OK(call) ((call) == 0 ? (void)0 : (fprintf(stderr, "%s failed\n", #call), _exit(1)))
#define APART __attribute__((noinline))

#define GPUMEM(name) ((__typeof__(&name))dlsym(RTLD_DEFAULT, #name))

static void *block;
static volatile int calls;

static inline void inlined(void)
{
    OK(cudaMalloc(&block, 3 * MIB + 1)); /* leaks */
}

APART static void train(int leaks)
{
    for (int layer = 0; layer < 30; layer++) {
        OK(cudaMalloc(&block, MIB)); /* weights */
    }
    for (int step = 0; step < 40; step++) {
        OK(cudaMalloc(&block, 8 * MIB)); /* scratch */
        OK(cudaFree(block));
        if (leaks) {
            inlined(); /* calls the leak */
        }
    }
}

APART static void fill(void)
{
    /* The cache keeps a size only once it has been asked for again. */
    for (int round = 0; round < 2; round++) {
        OK(cudaMalloc(&block, 8 * MIB));
        OK(cudaFree(block));
    }
    OK(cudaMalloc(&block, 1024 * MIB) != cudaErrorMemoryAllocation); /* too large */
    while (cudaMalloc(&block, 40 * MIB) == cudaSuccess) {            /* fills */
    }
}

APART static void descend(int depth)
{
    if (depth == 0) {
        OK(cudaMalloc(&block, MIB)); /* deep */
    } else {
        descend(depth - 1);
    }
    calls++;
}

/* Makes two to the power of `depth` different stacks. */
APART static void branch(int depth)
{
    if (depth == 0) {
        OK(cudaMalloc(&block, 256));
        OK(cudaFree(block));
        return;
    }
    branch(depth - 1);
    calls++;
    branch(depth - 1);
    calls--;
}

static void in_coroutine(void)
{
    descend(2);
}

static void run_coroutine(void)
{
    static char stack[1 << 20];
    ucontext_t main_context, coroutine;
    OK(getcontext(&coroutine));
    coroutine.uc_stack = (stack_t){.ss_sp = stack, .ss_size = sizeof stack};
    coroutine.uc_link = &main_context;
    makecontext(&coroutine, in_coroutine, 0);
    OK(swapcontext(&main_context, &coroutine));
}

/* Each library is likely to get the address of the one before. */
static void use_plugins(char **paths)
{
    for (; *paths != NULL; paths++) {
        void *plugin = dlopen(*paths, RTLD_NOW);
        OK(plugin == NULL);
        OK(((int (*)(void))dlsym(plugin, "allocate"))()); /* calls the plugin */
        OK(dlclose(plugin));
    }
}

static void *allocate_once(void *unused)
{
    descend(1);
    return unused;
}

static void *allocate_until_told(void *stop)
{
    while (!__atomic_load_n((int *)stop, __ATOMIC_RELAXED)) {
        branch(0);
    }
    return NULL;
}

/* The plugin's constructor calls this, and so holds the loader's lock while a thread allocates. */
void in_constructor(void)
{
    pthread_t thread;
    OK(pthread_create(&thread, NULL, allocate_once, NULL));
    OK(pthread_join(thread, NULL));
    descend(1);
}

/* Each child needs the loader's list, which the other thread reads for each of its stacks. */
static void fork_while_allocating(const char *plugin)
{
    int stop = 0, status;
    pthread_t thread;
    OK(pthread_create(&thread, NULL, allocate_until_told, &stop));
    for (int round = 0; round < 1000; round++) {
        if (fork() == 0) {
            alarm(10);
            _exit(dlopen(plugin, RTLD_NOW) == NULL);
        }
        OK(wait(&status) < 0 || status != 0);
    }
    __atomic_store_n(&stop, 1, __ATOMIC_RELAXED);
    OK(pthread_join(thread, NULL));
}

static void displace(const char *name)
{
    void *driver = dlopen("libcuda.so.1", RTLD_NOW);
    OK(((int (*)(const char *))dlsym(driver, "gpumem_sim_displace"))(name));
}

static void start_gpumem(void)
{
    void *gpumem = dlopen("libgpumem.so.1", RTLD_NOW);
    OK(((int (*)(void **, size_t))dlsym(gpumem, "ncclMemAlloc"))(&block, 2 * MIB));
}

/* Runs out of memory while a child still maps a buffer that was freed. */
static void share_and_fill(void)
{
    int ends[2];
    gpumem_ipc_handle_t handle;
    OK(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends));
    if (fork() == 0) {
        close(ends[0]);
        OK(cudaFree(NULL));
        OK(read(ends[1], &handle, sizeof handle) != sizeof handle);
        OK(GPUMEM(gpumem_ipc_map)(&handle, 0, 0, &block, NULL));
        OK(write(ends[1], "", 1) != 1);
        _exit(read(ends[1], &handle, 1) != 0);
    }
    OK(cudaMalloc(&block, 100 * MIB));
    OK(GPUMEM(gpumem_ipc_export)(block, &handle));
    OK(write(ends[0], &handle, sizeof handle) != sizeof handle);
    OK(read(ends[0], &handle, 1) != 1);
    OK(cudaFree(block));
    OK(cudaMalloc(&block, 200 * MIB) != cudaErrorMemoryAllocation);
    close(ends[0]);
    wait(NULL);
}

int main(int argc, char **argv)
{
    const char *scenario = argc > 1 ? argv[1] : "";
#define IS(name) (strcmp(scenario, name) == 0)
    if (IS("fork") && fork() != 0) {
        wait(NULL);
    } else if (IS("shared")) {
        share_and_fill();
    }
    OK(cudaFree(NULL));
    if (IS("leak") || IS("healthy")) {
        train(IS("leak"));
    } else if (IS("fill")) {
        fill();
    } else if (IS("deep")) {
        descend(1000);
    } else if (IS("many")) {
        branch(atoi(argv[2]));
        descend(1);
    } else if (IS("coroutine")) {
        run_coroutine();
    } else if (IS("plugins")) {
        use_plugins(argv + 2);
    } else if (IS("constructor")) {
        alarm(30);
        OK(dlopen(argv[2], RTLD_NOW) == NULL);
    } else if (IS("forks")) {
        fork_while_allocating(argv[2]);
    } else if (IS("nccl")) {
        OK(((int (*)(void **, size_t))dlsym(RTLD_DEFAULT, "ncclMemAlloc"))(&block, MIB + 1)); /* nccl */
        OK(cudaMallocAsync(&block, 1000, 0));                                                /* pool */
        OK(cudaMallocManaged(&block, 100, cudaMemAttachGlobal));                             /* managed */
    } else if (IS("displaced")) {
        displace(argv[2]);
        descend(1);
    } else if (IS("late") || IS("fork")) {
        descend(1);
        start_gpumem();
    }
    return calls < 0;
}
