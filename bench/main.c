/* Chooses the benchmarks, and lets their subjects take turns. */
#include "bench.h"

#include <getopt.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_BENCHMARKS = 64, MAX_PEERS = 8, MAX_SUBJECTS = 16, MAX_ROUNDS = 99 };

static const char usage[] =
    "usage: gpumem-bench [OPTION]... [BENCHMARK]...\n"
    "Measures gpumem beside the stock calls on GPU 0. Names select by prefix.\n"
    "  --json          print JSON lines instead of a table\n"
    "  --list          list the benchmarks\n"
    "  --rounds N      turns for each subject, 1 to 99 (default 5)\n"
    "  --quick         one round of the smallest case, to see that everything runs\n"
    "  --peer LIBRARY  also measure an allocator that exports peer_alloc and peer_free; up to 8\n";

static const struct benchmark *benchmarks[MAX_BENCHMARKS];
static size_t benchmark_count;
static struct setup peers[MAX_PEERS];
static size_t peer_count;
static long rounds = 5;
static bool quick;
static bool any_failed;

void add_benchmark(const struct benchmark *benchmark)
{
    if (benchmark_count == MAX_BENCHMARKS) {
        fail("too many benchmarks");
    }
    size_t place = benchmark_count++;
    for (; place > 0 && benchmarks[place - 1]->order > benchmark->order; place--) {
        benchmarks[place] = benchmarks[place - 1];
    }
    benchmarks[place] = benchmark;
}

static size_t list_subjects(const struct benchmark *benchmark, struct subject *subjects)
{
    size_t count = 0;
    for (; count < COUNT(benchmark->subjects) && benchmark->subjects[count].name != NULL; count++) {
        subjects[count] = benchmark->subjects[count];
    }
    for (size_t i = 0; i < peer_count && benchmark->measure_peer != NULL; i++) {
        subjects[count++] =
            (struct subject){"peer", basename(peers[i].peer), &peers[i], benchmark->measure_peer};
    }
    return count;
}

static void do_nothing(struct message *message)
{
    (void)message;
}

/* Starting CUDA loads the machine, so every worker is up before any is timed. */
static void start_workers(const struct subject *subjects, size_t count)
{
    struct worker *workers[MAX_SUBJECTS];
    for (size_t i = 0; i < count; i++) {
        workers[i] = worker_for(subjects[i].setup);
    }
    for (size_t i = 0; i < count; i++) {
        if (workers[i] != NULL) {
            worker_call(workers[i], do_nothing, &(struct message){0});
        }
    }
}

static double take_turn(struct result *result, size_t argument)
{
    struct worker *worker = worker_for(result->subject->setup);
    double value = NAN;
    if (worker != NULL && !worker_measure(worker, result->subject->measure, argument, &value)) {
        result->failed = true;
        any_failed = true;
    }
    return result->failed ? NAN : value;
}

static void run_case(const struct benchmark *benchmark, size_t argument)
{
    struct subject subjects[MAX_SUBJECTS];
    struct result results[MAX_SUBJECTS] = {0};
    double values[MAX_SUBJECTS][MAX_ROUNDS];
    bool incomplete[MAX_SUBJECTS] = {0};
    size_t count = list_subjects(benchmark, subjects);
    start_workers(subjects, count);
    for (long round = 0; round < rounds; round++) {
        for (size_t i = 0; i < count; i++) {
            results[i].subject = &subjects[i];
            values[i][round] = incomplete[i] ? NAN : take_turn(&results[i], argument);
            incomplete[i] = isnan(values[i][round]);
        }
    }
    for (size_t i = 0; i < count; i++) {
        results[i].median = incomplete[i] ? NAN : median(values[i], rounds);
        results[i].lowest = incomplete[i] ? NAN : values[i][0];
        results[i].highest = values[i][rounds - 1];
    }
    report_results(benchmark, argument, results, count);
}

static void run(const struct benchmark *benchmark)
{
    const size_t *arguments = benchmark->arguments;
    report_title(benchmark);
    if (quick) {
        run_case(benchmark, benchmark->quick_argument ? benchmark->quick_argument : arguments[0]);
        return;
    }
    for (size_t i = 0; i < COUNT(benchmark->arguments) && arguments[i] != 0; i++) {
        run_case(benchmark, arguments[i]);
    }
}

static bool select_by_prefix(const char *prefix, bool *selected)
{
    bool found = false;
    for (size_t i = 0; i < benchmark_count; i++) {
        if (strncmp(benchmarks[i]->name, prefix, strlen(prefix)) == 0) {
            selected[i] = true;
            found = true;
        }
    }
    return found;
}

static _Noreturn void refuse(void)
{
    fputs(usage, stderr);
    exit(2);
}

static void read_options(int argc, char **argv)
{
    static const struct option options[] = {
        {"json", no_argument, NULL, 'j'},         {"list", no_argument, NULL, 'l'},
        {"rounds", required_argument, NULL, 'r'}, {"quick", no_argument, NULL, 'q'},
        {"peer", required_argument, NULL, 'p'},   {"help", no_argument, NULL, 'h'},
        {NULL, 0, NULL, 0},
    };
    for (int option; (option = getopt_long(argc, argv, "h", options, NULL)) != -1;) {
        char *end;
        switch (option) {
        case 'j':
            json_output = true;
            break;
        case 'l':
            for (size_t i = 0; i < benchmark_count; i++) {
                printf("%-16s %s\n", benchmarks[i]->name, benchmarks[i]->title);
            }
            exit(0);
        case 'r':
            rounds = strtol(optarg, &end, 10);
            if (*end != '\0' || rounds < 1 || rounds > MAX_ROUNDS) {
                refuse();
            }
            break;
        case 'q':
            quick = true;
            rounds = 1;
            break;
        case 'p':
            if (peer_count == MAX_PEERS) {
                refuse();
            }
            peers[peer_count++].peer = optarg;
            break;
        case 'h':
            fputs(usage, stdout);
            exit(0);
        default:
            refuse();
        }
    }
}

int main(int argc, char **argv)
{
    if (argc > 1 && strcmp(argv[1], "--worker") == 0) {
        return serve(argv[2]);
    }
    read_options(argc, argv);
    bool selected[MAX_BENCHMARKS] = {0};
    for (int i = optind; i < argc; i++) {
        if (!select_by_prefix(argv[i], selected)) {
            fprintf(stderr, "gpumem-bench: no benchmark is named %s; try --list\n", argv[i]);
            return 2;
        }
    }

    struct message machine = {0};
    if (!worker_call(worker_for(&without_gpumem), describe_machine, &machine)) {
        fail("CUDA did not start, and the benchmarks need a GPU");
    }
    if (worker_for(&with_gpumem) == NULL) {
        fail("%s is not installed beside this program", with_gpumem.preload);
    }
    report_machine((const char *)machine.bytes);
    for (size_t i = 0; i < benchmark_count; i++) {
        if (selected[i] || optind == argc) {
            run(benchmarks[i]);
        }
    }
    stop_workers();
    return any_failed;
}
