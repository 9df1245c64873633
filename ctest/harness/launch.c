/* Runs one case in a fresh process: its settings, directory, time limit and output. */
#include "internal.h"

#include <ftw.h>
#include <glob.h>
#include <signal.h>
#include <sys/stat.h>
#include <sys/wait.h>

static void skip_if_unfit(const struct test_case *test)
{
    if (test->needs == SIMULATOR && !on_simulator()) {
        skip("needs the simulator's controls");
    }
    if (test->needs == GPU && on_simulator()) {
        skip("needs a GPU");
    }
    if (test->devices > 1 && !on_simulator()) {
        int (*init)(unsigned flags) = driver_symbol("cuInit");
        int (*get_count)(int *count) = driver_symbol("cuDeviceGetCount");
        int count;
        CHECK_OK(init(0));
        CHECK_OK(get_count(&count));
        if (count < test->devices) {
            skip("needs %d GPUs", test->devices);
        }
    }
}

static bool is_a_setting(const char *variable)
{
    static const char *const starts[] = {"GPUMEM_", "CCCL_ALLOC_",  "MPIR_",
                                         "MPICH_",  "TRITON_GSAN_", "PYTORCH_"};
    for (size_t i = 0; i < COUNT(starts); i++) {
        if (strncmp(variable, starts[i], strlen(starts[i])) == 0) {
            return true;
        }
    }
    return false;
}

/* A case sees only its own settings, whatever the user's shell or job launcher has set. */
static void forget_user_settings(void)
{
    for (size_t i = 0; environ[i] != NULL;) {
        if (is_a_setting(environ[i])) {
            CHECK_OK(unsetenv(format_text("%.*s", (int)strcspn(environ[i], "="), environ[i])));
        } else {
            i++;
        }
    }
    apply_settings(LIST("PMI_RANK", "PMIX_RANK", "OMPI_COMM_WORLD_RANK", "SLURM_PROCID", "RANK",
                        "PMI_FD", "PMI_PORT", "NCCL_CUMEM_ENABLE", "NCCL_CONF_FILE"));
}

static void prepare_settings(const struct test_case *test, const char *directory)
{
    bool intercept = test->modes == BOTH_MODES ? intercept_mode() : test->modes == INTERCEPT_ON;
    forget_user_settings();
    setenv("SUITE_BACKEND", on_simulator() ? "simulator" : "gpu", 1);
    setenv("SUITE_DIR", directory, 1);
    setenv("HOME", scratch_dir(), 1);
    setenv("TMPDIR", scratch_dir(), 1);
    setenv("GPUMEM_INTERCEPT", intercept ? "on" : "off", 1);
    if (test->keeps_all) {
        setenv("GPUMEM_CACHE_KEEP", "always", 1);
    }
    if (test->idle_ms > 0) {
        setenv("GPUMEM_CACHE_IDLE", format_text("%.0fms", patience(test->idle_ms)), 1);
    }
    if (on_simulator()) {
        unsetenv("CUDA_VISIBLE_DEVICES");
        if (getenv("SUITE_STUBS") != NULL) {
            setenv("GPUMEM_SIM_STUBS", getenv("SUITE_STUBS"), 1);
        }
        setenv("GPUMEM_SIM_NODE", basename(directory), 1);
        setenv("GPUMEM_SIM_DEVICES", format_text("%d", test->devices > 0 ? test->devices : 1), 1);
    } else {
        /* Keeps the driver's own kernel cache out of HOME. */
        setenv("CUDA_CACHE_DISABLE", "1", 1);
    }
}

static pid_t start_body(const struct test_case *test)
{
    const char *argv[64];
    size_t count = 0;
    const char *wrapper = getenv("SUITE_WRAPPER");
    char *words = (char *)format_text("%s", wrapper != NULL ? wrapper : "");
    for (char *word = strtok(words, " "); word != NULL; word = strtok(NULL, " ")) {
        CHECK(count + 4 < COUNT(argv));
        argv[count++] = word;
    }
    argv[count++] = own_path();
    argv[count++] = "--body";
    argv[count++] = test->name;
    argv[count] = NULL;
    CHECK(test->env[COUNT(test->env) - 1] == NULL);
    return spawn_logged(argv, test->env, -1);
}

static bool ends_within(pid_t pid, double seconds)
{
    for (double deadline = now() + seconds; now() < deadline; sleep_ms(5)) {
        siginfo_t ended = {0};
        CHECK_OK(waitid(P_PID, (id_t)pid, &ended, WEXITED | WNOHANG | WNOWAIT));
        if (ended.si_pid == pid) {
            return true;
        }
    }
    return false;
}

static void print_logs(const char *directory)
{
    glob_t logs;
    CHECK_OK(glob(format_text("%s/logs/*", directory), 0, NULL, &logs));
    for (size_t i = 0; i < logs.gl_pathc; i++) {
        FILE *log = fopen(logs.gl_pathv[i], "re");
        CHECK(log != NULL);
        for (char line[4096]; fgets(line, sizeof line, log) != NULL;) {
            if (i > 0) {
                printf("peer %zu: ", i);
            }
            fputs(line, stdout);
        }
        fclose(log);
    }
    globfree(&logs);
}

static int remove_entry(const char *path, const struct stat *status, int type, struct FTW *walk)
{
    (void)status;
    (void)type;
    (void)walk;
    return remove(path);
}

int launch(const struct test_case *test)
{
    skip_if_unfit(test);
    /* Not under TMPDIR, whose length could overflow a socket's path. */
    char directory[] = "/tmp/gpumem-case-XXXXXX";
    CHECK(mkdtemp(directory) != NULL);
    prepare_settings(test, directory);
    CHECK_OK(mkdir(format_text("%s/logs", directory), 0700));
    CHECK_OK(mkdir(scratch_dir(), 0700));

    double limit = patience(test->timeout > 0 ? test->timeout : 60) * (double)rounds(1, 20);
    pid_t pid = start_body(test);
    bool ended = ends_within(pid, limit);
    if (!ended) {
        kill(pid, SIGKILL);
    }
    int status = wait_for_exit(pid);

    print_logs(directory);
    if (!ended) {
        printf("FAILED: still running after %.0f s\n", limit);
    } else if (status > 128) {
        printf("FAILED: %s\n", strsignal(status - 128));
    }
    CHECK_OK(nftw(directory, remove_entry, 8, FTW_DEPTH | FTW_PHYS));
    return status == EXIT_SUCCESS || status == EXIT_SKIPPED ? status : EXIT_FAILURE;
}
