/* Runs the cases of every cases-* program beside it, in parallel and in both interception modes. */
#include "../harness/internal.h"

#include <fcntl.h>
#include <fnmatch.h>
#include <getopt.h>
#include <glob.h>
#include <sys/mman.h>
#include <sys/wait.h>

static const char usage[] =
    "usage: run-suite [OPTION]... [PATTERN]...\n"
    "Runs the cases whose GROUP.CASE/MODE contains a PATTERN (shell wildcards), or all of them.\n"
    "  -j, --jobs N         run N cases at a time\n"
    "  -x, --exclude PAT    leave out the cases that match\n"
    "  -l, --list           list the cases and run nothing\n"
    "  -v, --verbose        print the output of cases that pass, too\n"
    "      --long           run the long form of the seeded and load cases\n"
    "      --seed N         seed them with N instead of 1\n"
    "      --wrapper CMD    run each case under CMD, with time limits 20 times as long\n";

struct job {
    const char *program;
    const char *name;
    const char *mode;
    const char *title;
    bool exclusive;
    bool has_failed;
    pid_t pid;
    int output;
    double started;
};

struct patterns {
    const char *items[64];
    size_t count;
};

static struct job jobs[4096];
static size_t job_count;
static struct patterns included;
static struct patterns excluded;
static bool verbose;
static int passed;
static int failed;
static int skipped;

static void add_pattern(struct patterns *patterns, const char *pattern)
{
    CHECK(patterns->count < COUNT(patterns->items));
    patterns->items[patterns->count++] = format_text("*%s*", pattern);
}

static bool matches(const struct patterns *patterns, const char *title)
{
    for (size_t i = 0; i < patterns->count; i++) {
        if (fnmatch(patterns->items[i], title, 0) == 0) {
            return true;
        }
    }
    return false;
}

static void add_job(const char *program, const char *name, const char *mode, bool exclusive)
{
    const char *title = format_text("%s.%s/%s", basename(program) + strlen("cases-"), name, mode);
    if ((included.count > 0 && !matches(&included, title)) || matches(&excluded, title)) {
        return;
    }
    CHECK(job_count < COUNT(jobs));
    jobs[job_count++] = (struct job){.program = program,
                                     .name = format_text("%s", name),
                                     .mode = mode,
                                     .title = title,
                                     .exclusive = exclusive};
}

static void add_jobs_of(const char *program)
{
    static char listing[64 * KIB];
    if (run_program(LIST(program, "--list"), NULL, listing, sizeof listing) != 0) {
        printf("FAIL %s does not start\n", program);
        failed++;
        return;
    }
    for (char *line = strtok(listing, "\n"); line != NULL; line = strtok(NULL, "\n")) {
        char name[128];
        char modes[8];
        char sharing[16];
        /* A library may have logged a line while it loaded. */
        if (sscanf(line, "%127[a-zA-Z0-9_]%*[ ]%7s %15s", name, modes, sharing) != 3) {
            continue;
        }
        /* Each simulated case has devices of its own. */
        bool exclusive = strcmp(sharing, "exclusive") == 0 && !on_simulator();
        if (strcmp(modes, "off") != 0) {
            add_job(program, name, "on", exclusive);
        }
        if (strcmp(modes, "on") != 0) {
            add_job(program, name, "off", exclusive);
        }
    }
}

static void find_jobs(void)
{
    glob_t programs;
    CHECK_OK(glob(fixture("cases-*"), GLOB_MARK, NULL, &programs));
    for (size_t i = 0; i < programs.gl_pathc; i++) {
        const char *path = programs.gl_pathv[i];
        if (path[strlen(path) - 1] != '/' && access(path, X_OK) == 0) {
            add_jobs_of(format_text("%s", path));
        }
    }
    globfree(&programs);
}

/* A mistyped pattern would otherwise drop its cases unnoticed. */
static const char *pattern_without_job(void)
{
    for (size_t i = 0; i < included.count; i++) {
        size_t job = 0;
        while (job < job_count && fnmatch(included.items[i], jobs[job].title, 0) != 0) {
            job++;
        }
        if (job == job_count) {
            return included.items[i];
        }
    }
    return NULL;
}

static void start(struct job *job)
{
    job->output = memfd_create("case", MFD_CLOEXEC);
    CHECK(job->output >= 0);
    CHECK_OK(fcntl(job->output, F_SETFL, O_APPEND));
    job->started = now();
    job->pid = spawn(LIST(job->program, job->name),
                     LIST(format_text("GPUMEM_INTERCEPT=%s", job->mode)), job->output, -1);
}

static void report(struct job *job, int status)
{
    static char text[32 * KIB];
    ssize_t length = pread(job->output, text, sizeof text - 1, 0);
    CHECK(length >= 0);
    text[length] = '\0';
    const char *reason = strstr(text, "skipped: ");
    if (status == EXIT_SKIPPED && reason != NULL) {
        printf("skip %s (%.*s)\n", job->title, (int)strcspn(reason, "\n"), reason);
        skipped++;
        return;
    }
    printf("%s %s (%.1f s)\n", status == 0 ? "ok  " : "FAIL", job->title, now() - job->started);
    passed += status == 0;
    failed += status != 0;
    job->has_failed = status != 0;
    if (status != 0 || verbose) {
        for (char *line = strtok(text, "\n"); line != NULL; line = strtok(NULL, "\n")) {
            printf("     | %s\n", line);
        }
    }
}

static void finish_one(void)
{
    siginfo_t ended;
    CHECK_OK(waitid(P_ALL, 0, &ended, WEXITED | WNOWAIT));
    int status = wait_for_exit(ended.si_pid);
    for (struct job *job = jobs; job < jobs + job_count; job++) {
        if (job->pid == ended.si_pid) {
            report(job, status);
            close(job->output);
            job->pid = 0;
        }
    }
}

static void run_jobs(bool exclusive, long width)
{
    long running = 0;
    for (struct job *job = jobs; job < jobs + job_count; job++) {
        if (job->exclusive != exclusive) {
            continue;
        }
        for (; running >= width; running--) {
            finish_one();
        }
        start(job);
        running++;
    }
    for (; running > 0; running--) {
        finish_one();
    }
}

int main(int argc, char **argv)
{
    static const struct option options[] = {
        {"jobs", required_argument, NULL, 'j'},    {"exclude", required_argument, NULL, 'x'},
        {"list", no_argument, NULL, 'l'},          {"verbose", no_argument, NULL, 'v'},
        {"long", no_argument, NULL, 'L'},          {"seed", required_argument, NULL, 'S'},
        {"wrapper", required_argument, NULL, 'W'}, {NULL, 0, NULL, 0},
    };
    long cores = sysconf(_SC_NPROCESSORS_ONLN);
    long width = cores < 6 ? 2 * cores : 12;
    bool list = false;
    for (int option; (option = getopt_long(argc, argv, "j:x:lv", options, NULL)) != -1;) {
        switch (option) {
        case 'j':
            width = atol(optarg);
            break;
        case 'x':
            add_pattern(&excluded, optarg);
            break;
        case 'l':
            list = true;
            break;
        case 'v':
            verbose = true;
            break;
        case 'L':
            setenv("SUITE_LONG", "1", 1);
            break;
        case 'S':
            setenv("SUITE_SEED", optarg, 1);
            break;
        case 'W':
            setenv("SUITE_WRAPPER", optarg, 1);
            setenv("SUITE_SLOWDOWN", "20", 0);
            break;
        default:
            width = 0;
        }
    }
    if (width < 1) {
        fputs(usage, stderr);
        return 2;
    }
    for (int i = optind; i < argc; i++) {
        add_pattern(&included, argv[i]);
    }
    setvbuf(stdout, NULL, _IOLBF, 0);
    find_jobs();
    const char *unmatched = job_count == 0 ? "these arguments" : pattern_without_job();
    if (unmatched != NULL) {
        fprintf(stderr, "run-suite: no case matches %s\n", unmatched);
        return 2;
    }
    if (list) {
        for (size_t i = 0; i < job_count; i++) {
            puts(jobs[i].title);
        }
        return failed > 0;
    }
    printf("Running %zu cases on %s\n", job_count, on_simulator() ? "the simulator" : "the GPU");
    run_jobs(false, width);
    run_jobs(true, 1);
    /* A log that has been cut to its last lines must still name the cases. */
    for (size_t i = 0; i < job_count; i++) {
        if (jobs[i].has_failed) {
            printf("failed: %s\n", jobs[i].title);
        }
    }
    printf("%d passed, %d failed, %d skipped\n", passed, failed, skipped);
    return failed > 0;
}
