/* Loads a real driver, gpumem and perhaps UCX, on a machine that need have no GPU.
 *
 *   load STEP...      each step is `ucx`, or the path of libgpumem
 *
 * Two threads call the driver throughout, and must get the answers that it gave at first. CUDA is
 * never started by those calls. gpumem's log says what it hooked. */
#include <dlfcn.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CHECK(condition) ((condition) ? (void)0 : fail(#condition))

enum { NOT_INITIALIZED = 3, UCM_EVENT_MEM_TYPE_FREE = 1 << 21, THREADS = 2 };

struct handle {
    char bytes[64];
};

static int (*mem_free)(size_t);
static int (*open_handle)(size_t *, struct handle, unsigned);
static int (*launch)(void *, int, int, int, int, int, int, int, void *, void *, void *);
static atomic_int rounds, is_over, ucx_frees;

static _Noreturn void fail(const char *what)
{
    fprintf(stderr, "FAILED: %s\n", what);
    _Exit(1);
}

static void *must(void *found)
{
    if (found == NULL) {
        fail(dlerror());
    }
    return found;
}

static void *call_driver(void *unused)
{
    for (size_t address; !is_over; rounds++) {
        CHECK(mem_free(0) == NOT_INITIALIZED);
        CHECK(open_handle(&address, (struct handle){{0}}, 1) == NOT_INITIALIZED);
        CHECK(launch(NULL, 1, 1, 1, 1, 1, 1, 0, NULL, NULL, NULL) == NOT_INITIALIZED);
    }
    return unused;
}

static void wait_for_calls(void)
{
    for (int enough = rounds + 100; rounds < enough;) {
        sched_yield();
    }
}

static void count_free(int type, void *event, void *unused)
{
    (void)type, (void)event, (void)unused;
    ucx_frees++;
}

static void start_ucx(void)
{
    must(dlopen("libucs.so.0", RTLD_NOW | RTLD_GLOBAL));
    void *ucx = must(dlopen("libucm_cuda.so.0", RTLD_NOW | RTLD_GLOBAL));
    signed char (*add_handler)(int, int, void *, void *) = must(dlsym(ucx, "ucm_set_event_handler"));
    CHECK(add_handler(UCM_EVENT_MEM_TYPE_FREE, 0, count_free, NULL) == 0);
}

/* UCX's patch is not safe beside a running thread, so the threads run only around gpumem's. */
static void start_gpumem(const char *path)
{
    pthread_t threads[THREADS];
    for (int i = 0; i < THREADS; i++) {
        CHECK(pthread_create(&threads[i], NULL, call_driver, NULL) == 0);
    }
    wait_for_calls();
    void *gpumem = must(dlopen(path, RTLD_NOW));
    wait_for_calls();
    is_over = 1;
    for (int i = 0; i < THREADS; i++) {
        CHECK(pthread_join(threads[i], NULL) == 0);
    }
    int (*is_intercepting)(void) = must(dlsym(gpumem, "gpumem_is_intercepting"));
    /* It runs the self-test before it starts CUDA, which then fails for want of a device. */
    is_intercepting();
}

int main(int argc, char **argv)
{
    void *driver = must(dlopen("libcuda.so.1", RTLD_NOW));
    mem_free = must(dlsym(driver, "cuMemFree_v2"));
    open_handle = must(dlsym(driver, "cuIpcOpenMemHandle_v2"));
    launch = must(dlsym(driver, "cuLaunchKernel"));
    for (int i = 1; i < argc; i++) {
        if (strcmp(argv[i], "ucx") == 0) {
            start_ucx();
        } else {
            start_gpumem(argv[i]);
        }
    }
    CHECK(mem_free(4096) != 0);
    printf("UCX saw %d frees\n", ucx_frees);
    return 0;
}
