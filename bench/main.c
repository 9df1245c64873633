/* Chooses the benchmarks, and lets their subjects take turns. */
#include "bench.h"

#include <getopt.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_BENCHMARKS = 64, MAX_PEERS = 8, MAX_SUBJECTS = 24, MAX_ROUNDS = 999 };
enum { MIN_ROUNDS = 5 };
static const double CASE_NS = 0.5e9;

static const char usage[] =
    "usage: gpumem-bench [OPTION]... [BENCHMARK]...\n"
    "Measures gpumem beside the stock calls on GPU 0. Names select by prefix.\n"
    "  --json          print JSON lines instead of a table\n"
    "  --save FILE     print the table, and write JSON lines to FILE\n"
    "  --list          list the benchmarks\n"
    "  --rounds N      turns for each subject, 1 to 999 (default: half a second's worth, at least 5)\n"
    "  --quick         one round of the smallest case, to see that everything runs\n"
    "  --peer LIBRARY  also measure an allocator that exports peer_alloc and peer_free; up to 8\n"
    "  --against DIR   also measure the build of gpumem whose libraries are in DIR\n";

static const struct benchmark *benchmarks[MAX_BENCHMARKS];
static size_t benchmark_count;
static struct setup peers[MAX_PEERS];
static size_t peer_count;
static const char *other_build;
static long rounds;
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
    for (size_t i = 0, listed = count; i < listed && other_build != NULL; i++) {
        if (strcmp(subjects[i].role, "gpumem") == 0 && subjects[i].setup->preload != NULL) {
            subjects[count] = subjects[i];
            subjects[count].role = "other";
            subjects[count++].setup = setup_from(subjects[i].setup, other_build);
        }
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

static bool wants_another_round(size_t done, double started)
{
    if (rounds != 0) {
        return done < (size_t)rounds;
    }
    return done < MIN_ROUNDS || (done < MAX_ROUNDS && now() < started + CASE_NS);
}

/* NAN where either lacks a value. */
static double median_ratio(const double *above, const double *below, size_t count)
{
    double ratios[MAX_ROUNDS];
    for (size_t i = 0; i < count; i++) {
        ratios[i] = above[i] / below[i];
        if (isnan(ratios[i])) {
            return NAN;
        }
    }
    return median(ratios, count);
}

static void summarise(struct result *result, double *values, size_t count)
{
    bool complete = !isnan(values[count - 1]);
    result->rounds = count;
    result->median = complete ? median(values, count) : NAN;
    result->lowest = complete ? values[0] : NAN;
    result->highest = values[count - 1];
}

static void run_case(const struct benchmark *benchmark, size_t argument)
{
    static double values[MAX_SUBJECTS][MAX_ROUNDS];
    struct subject subjects[MAX_SUBJECTS];
    struct result results[MAX_SUBJECTS] = {0};
    size_t count = list_subjects(benchmark, subjects);
    start_workers(subjects, count);

    size_t done = 0;
    for (double started = now(); wants_another_round(done, started); done++) {
        for (size_t i = 0; i < count; i++) {
            bool gave_up = done > 0 && isnan(values[i][done - 1]);
            results[i].subject = &subjects[i];
            values[i][done] = gave_up ? NAN : take_turn(&results[i], argument);
        }
    }
    size_t headline = benchmark->headline != 0 ? benchmark->headline : count > 1;
    for (size_t i = 0; i < count; i++) {
        results[i].stock_over_this = median_ratio(values[0], values[i], done);
        /* Another build's subject shares its name with the one that it is compared with. */
        size_t namesake = 0;
        while (namesake < i && (subjects[namesake].name != subjects[i].name ||
                                strcmp(subjects[namesake].role, "gpumem") != 0)) {
            namesake++;
        }
        size_t below = strcmp(subjects[i].role, "other") == 0 ? namesake : headline;
        results[i].this_over_headline = median_ratio(values[i], values[below], done);
    }
    /* Last, because it sorts the rounds. */
    for (size_t i = 0; i < count; i++) {
        summarise(&results[i], values[i], done);
    }
    report_results(benchmark, argument, results, count);
}

static void run(const struct benchmark *benchmark)
{
    const size_t *arguments = benchmark->arguments;
    if (benchmark->fresh_workers) {
        stop_workers();
    }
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
        {"save", required_argument, NULL, 's'},   {"against", required_argument, NULL, 'a'},
        {NULL, 0, NULL, 0},
    };
    for (int option; (option = getopt_long(argc, argv, "h", options, NULL)) != -1;) {
        char *end;
        switch (option) {
        case 'j':
            table_output = NULL;
            json_output = stdout;
            break;
        case 's':
            json_output = fopen(optarg, "we");
            if (json_output == NULL) {
                fail("cannot write %s: %m", optarg);
            }
            break;
        case 'a':
            other_build = optarg;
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
    table_output = stdout;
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
