/* gpumem's cudaFree is the only one in the global scope. */
#include "opened.h"

void plugin_free(void *ptr, int *status);
int mock_runtime_frees(void);

static int free_in(const char *plugin, void *ptr)
{
    int status;
    FROM(plugin, plugin_free)(ptr, &status);
    return status;
}

static bool has_context(void)
{
    unsigned flags;
    int active;
    CHECK_OK(DRIVER(cuInit)(0));
    CHECK_OK(DRIVER(cuDevicePrimaryCtxGetState)(0, &flags, &active));
    return active != 0;
}

TEST(cuda_free_works_when_the_linker_has_dropped_the_runtime)
{
    void *ptr;
    start_mpl_with_hook();
    CHECK(!has_context());
    CHECK_OK(cudaFree(NULL));
    CHECK(has_context());
    CHECK_OK(MPL_gpu_malloc(&ptr, KIB, 0));
    CHECK_OK(cudaFree(ptr));
    expect_one_hook_call(ptr);
    CHECK_EQ(cudaFree(ptr), cudaErrorInvalidValue);
    CHECK(dlopen("libcudart.so.13", RTLD_LAZY | RTLD_NOLOAD) == NULL);
}

TEST(a_runtime_loaded_locally_gets_its_calls)
{
    const char *plugin = fixture("libplugin.so");
    void *ptr;
    start_mpl_with_hook();
    CHECK_OK(free_in(plugin, NULL));
    CHECK(has_context());
    CHECK_OK(FROM(plugin, cudaMalloc)(&ptr, KIB));
    CHECK_OK(free_in(plugin, ptr));
    expect_one_hook_call(ptr);
    CHECK_EQ(free_in(plugin, ptr), cudaErrorInvalidValue);
    CHECK_EQ(FROM(plugin, cudaGetLastError)(), cudaErrorInvalidValue);
}

TEST(each_of_two_runtimes_gets_its_own_calls, .needs = SIMULATOR)
{
    const char *plugins[] = {fixture("libplugin-a.so"), fixture("libplugin-b.so")};
    start_mpl_with_hook();
    CHECK_OK(cudaFree(NULL));
    for (int round = 0; round < 5; round++) {
        void *ptr;
        CHECK_OK(FROM(plugins[round % 2], cudaMalloc)(&ptr, KIB));
        CHECK_OK(free_in(plugins[round % 2], ptr));
        expect_one_hook_call(ptr);
    }
    CHECK_EQ(FROM(plugins[0], mock_runtime_frees)(), 3);
    CHECK_EQ(FROM(plugins[1], mock_runtime_frees)(), 2);
}

TEST(a_child_forked_before_first_use_can_use_cuda)
{
    pid_t child = fork();
    CHECK(child >= 0);
    void *block;
    CHECK_OK(ncclMemAlloc(&block, MIB));
    CHECK_EQ(gpumem_is_intercepting(), intercept_mode());
    CHECK_OK(ncclMemFree(block));
    if (child == 0) {
        exit(EXIT_SUCCESS);
    }
    CHECK_OK(wait_for_exit(child));
}

TEST(loading_gpumem_loads_no_driver_and_starts_no_thread, .modes = INTERCEPT_ON)
{
    CHECK(gpumem_version()[0] != '\0');
    CHECK(dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD) == NULL);
    CHECK_EQ(running_threads(), 1);
}

static void run_without_a_driver(void *unused)
{
    int count = -1;
    int max_id;
    void *ptr;
    (void)unused;
    CHECK_OK(MPL_gpu_init(&count, &max_id));
    CHECK_EQ(count, 0);
    CHECK_EQ(type_of(&count), MPL_GPU_POINTER_UNREGISTERED_HOST);
    CHECK_EQ(gpumem_is_intercepting(), 0);
    CHECK_OK(gpumem_trim());
    CHECK_OK(MPL_gpu_finalize());
    CHECK_QUIET();
    CHECK_REFUSED(ncclMemAlloc(&ptr, MIB), 1, "libcuda");
}

TEST(a_machine_without_cuda_runs_silently, .modes = INTERCEPT_ON)
{
    /* An empty file ahead of the real driver makes loading it fail. */
    FILE *empty = fopen(format_text("%s/libcuda.so.1", scratch_dir()), "w");
    CHECK(empty != NULL && fclose(empty) == 0);
    const char *rest = getenv("LD_LIBRARY_PATH");
    const char *path = format_text("LD_LIBRARY_PATH=%s:%s", scratch_dir(), rest ? rest : "/lib");
    int nothing = 0;
    IN_NEW_PROCESS(LIST(path), run_without_a_driver, &nothing);

    doing("preloaded into a shell and its child");
    skip_if_emulated("a shell of its own architecture");
    Dl_info library;
    char output[256];
    CHECK(dladdr(GPUMEM(gpumem_version), &library) != 0);
    CHECK_OK(run_program(LIST("sh", "-c", "/bin/echo ran; grep -c -m1 libgpumem /proc/self/maps"),
                         LIST(path, format_text("LD_PRELOAD=%s", library.dli_fname)), output,
                         sizeof output));
    CHECK_EQ(strcmp(output, "ran\n1\n"), 0);
}

TEST(hooks_fire_for_calls_through_ctypes, .modes = INTERCEPT_ON)
{
    static const char script[] = "import ctypes as c, sys\n"
                                 "runtime = c.CDLL(sys.argv[1])\n"
                                 "ptr = c.c_void_p()\n"
                                 "assert runtime.cudaMalloc(c.byref(ptr), c.c_size_t(4096)) == 0\n"
                                 "gpumem = c.CDLL(sys.argv[2])\n"
                                 "seen = []\n"
                                 "hook = c.CFUNCTYPE(None, c.c_void_p)(seen.append)\n"
                                 "assert gpumem.MPL_gpu_free_hook_register(hook) == 0\n"
                                 "assert runtime.cudaFree(ptr) == 0\n"
                                 "assert seen == [ptr.value], seen\n";
    skip_if_emulated("a Python of its own architecture");
    Dl_info library;
    char output[1024];
    CHECK(dladdr(GPUMEM(gpumem_version), &library) != 0);
    int status =
        run_program(LIST("python3", "-c", script, fixture("libplugin.so"), library.dli_fname), NULL,
                    output, sizeof output);
    if (status == 127) {
        skip("needs python3");
    }
    CHECK_OK(status);
    CHECK_EQ(strlen(output), 0);
}
