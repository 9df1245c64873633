/* Starting programs and waiting for them. */
#include "internal.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>

enum { MAX_VARIABLES = 2048 };

const char *own_path(void)
{
    static char path[PATH_MAX];
    if (path[0] == '\0') {
        CHECK(readlink("/proc/self/exe", path, sizeof path - 1) > 0);
    }
    return path;
}

const char *fixture(const char *name)
{
    const char *path = own_path();
    return format_text("%.*s%s", (int)(basename(path) - path), path, name);
}

const char *scratch_dir(void)
{
    return format_text("%s/files", getenv("SUITE_DIR"));
}

void apply_settings(const char *const *env)
{
    for (; env != NULL && *env != NULL; env++) {
        /* glibc's putenv removes a name that has no '='. */
        CHECK_OK(putenv((char *)*env));
    }
}

static bool is_overridden(const char *variable, const char *const *env)
{
    size_t length = strcspn(variable, "=");
    for (; env != NULL && *env != NULL; env++) {
        if (strcspn(*env, "=") == length && strncmp(*env, variable, length) == 0) {
            return true;
        }
    }
    return false;
}

/* Done before the fork, because the child of a threaded process may not allocate. */
static void merge_settings(const char *const *env, const char **merged)
{
    size_t count = 0;
    for (char **variable = environ; *variable != NULL; variable++) {
        if (!is_overridden(*variable, env)) {
            CHECK(count < MAX_VARIABLES);
            merged[count++] = *variable;
        }
    }
    for (; env != NULL && *env != NULL; env++) {
        if (strchr(*env, '=') != NULL) {
            CHECK(count < MAX_VARIABLES);
            merged[count++] = *env;
        }
    }
    merged[count] = NULL;
}

pid_t spawn(const char *const *argv, const char *const *env, int output, int inherited)
{
    const char *merged[MAX_VARIABLES + 1];
    const char *command[MAX_ARGUMENTS + 1];
    merge_settings(env, merged);
    make_command(argv, merged, command);
    pid_t pid = fork();
    CHECK(pid >= 0);
    if (pid == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        dup2(output, STDOUT_FILENO);
        dup2(output, STDERR_FILENO);
        if (inherited >= 0) {
            fcntl(inherited, F_SETFD, 0);
        }
        execvpe(command[0], (char *const *)command, (char *const *)merged);
        perror(command[0]);
        _exit(127);
    }
    return pid;
}

void replace_program(const char *const *argv)
{
    const char *merged[MAX_VARIABLES + 1];
    const char *command[MAX_ARGUMENTS + 1];
    merge_settings(NULL, merged);
    make_command(argv, merged, command);
    execvpe(command[0], (char *const *)command, (char *const *)merged);
    FAIL("cannot run %s", command[0]);
}

pid_t spawn_logged(const char *const *argv, const char *const *env, int inherited)
{
    char setting[PATH_MAX];
    const char *all[32] = {setting};
    for (size_t i = 0; env != NULL && env[i] != NULL; i++) {
        CHECK(i + 2 < COUNT(all));
        all[i + 1] = env[i];
    }
    /* The name sorts by starting time. */
    snprintf(setting, sizeof setting, "SUITE_LOG=%s/logs/%020.6f-%d", getenv("SUITE_DIR"), now(),
             getpid());
    int log = open(strchr(setting, '=') + 1, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0644);
    CHECK(log >= 0);
    pid_t pid = spawn(argv, all, log, inherited);
    close(log);
    return pid;
}

int wait_for_exit(pid_t pid)
{
    int status;
    while (waitpid(pid, &status, 0) < 0) {
        CHECK_EQ(errno, EINTR);
    }
    return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
}

/* The mark keeps another program's log lines apart from this one's. */
static void quote(const char *text)
{
    while (*text != '\0') {
        int length = (int)strcspn(text, "\n");
        fprintf(stderr, "> %.*s\n", length, text);
        text += length + (text[length] == '\n');
    }
}

int run_program(const char *const *argv, const char *const *env, char *output, size_t capacity)
{
    int file = memfd_create("output", MFD_CLOEXEC);
    CHECK(file >= 0);
    CHECK_OK(fcntl(file, F_SETFL, O_APPEND));
    int status = wait_for_exit(spawn(argv, env, file, -1));
    ssize_t length = pread(file, output, capacity - 1, 0);
    CHECK(length >= 0);
    output[length] = '\0';
    close(file);
    if (status != 0) {
        fprintf(stderr, "%s ended with status %d\n", argv[0], status);
        quote(output);
    }
    return status;
}
