/* gpumem-bench: every subject of a benchmark runs in a worker process with its own libraries and
 * settings, and the subjects take short turns on one CPU. A ratio is the median of the ratios within
 * rounds, so a machine that changes speed does not move it.
 * A new C file in this folder adds benchmarks with BENCHMARK(). */
#ifndef GPUMEM_BENCH_H
#define GPUMEM_BENCH_H

#include <math.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>

#define KIB ((size_t)1 << 10)
#define MIB ((size_t)1 << 20)
#define GIB ((size_t)1 << 30)
#define COUNT(array) (sizeof(array) / sizeof((array)[0]))

/* What a worker process starts with; NULL leaves a part out. */
struct setup {
    const char *preload;
    const char *setting; /* NAME=value */
    const char *peer;    /* a library that implements peers/peer.h */
};

/* The same setup with the libraries of another build, which lie in `folder`. */
const struct setup *setup_from(const struct setup *setup, const char *folder);

extern const struct setup without_gpumem;
extern const struct setup with_gpumem;
extern const struct setup with_preload_cache;

/* Runs in a worker, briefly. Returns NAN where this machine cannot measure it. */
typedef double measure_fn(size_t argument);
/* How long to measure a rate or a mean. */
#define SAMPLE_NS 10e6

struct subject {
    const char *role; /* stock, gpumem, peer, floor, or other for another build */
    const char *name;
    const struct setup *setup;
    measure_fn *measure;
};

struct benchmark {
    int order;
    const char *name;
    const char *title;
    const char *unit;          /* of the results */
    const char *argument_unit; /* bytes, threads... */
    size_t arguments[6];       /* ends at the first 0 */
    size_t quick_argument;     /* for --quick, where the first argument takes too long */
    struct subject subjects[8]; /* the stock call comes first */
    measure_fn *measure_peer;   /* for each --peer */
    size_t headline;            /* the subject that the rest are set against; 0 means 1 */
    bool fresh_workers;         /* where what earlier benchmarks left behind would count */
};

void add_benchmark(const struct benchmark *benchmark);

#define BENCHMARK(id, ...)                                                                         \
    __attribute__((constructor)) static void add_##id(void)                                        \
    {                                                                                              \
        static const struct benchmark benchmark = {__VA_ARGS__};                                   \
        add_benchmark(&benchmark);                                                                 \
    }

/* worker.c */
struct message {
    ptrdiff_t measure;
    size_t argument;
    double value;
    unsigned char bytes[256];
};

struct worker;
typedef void task_fn(struct message *message);

/* One for each setup, started at the first call; NULL if its preload library is not installed. */
struct worker *worker_for(const struct setup *setup);
/* Runs the task there, and copies the message both ways. False once the worker has died. */
bool worker_call(struct worker *worker, task_fn *task, struct message *message);
bool worker_measure(struct worker *worker, measure_fn *measure, size_t argument, double *value);
void stop_workers(void);
int serve(const char *peer);

/* libraries.c: what a worker has loaded. */
struct ipc_handle {
    char bytes[64];
};

extern struct runtime {
    int (*malloc)(void **, size_t);
    int (*free)(void *);
    int (*malloc_async)(void **, size_t, void *);
    int (*free_async)(void *, void *);
    int (*synchronize_context)(void);
    int (*get_attributes)(void *, const void *);
    int (*ipc_get)(struct ipc_handle *, void *);
    int (*ipc_open)(void **, struct ipc_handle, unsigned);
    int (*ipc_close)(void *);
} cuda;

void load_libraries(const char *peer);
void describe_machine(struct message *message);
/* Fails where no loaded library has the name. */
void *symbol(const char *name);
/* NULL where NCCL is not installed. */
void *nccl_symbol(const char *name);
/* Starts UCX once, which patches the driver. False where no UCX with CUDA support is installed. */
bool start_ucx(void);
/* A function that a header declares, looked up now: call this outside of what is timed. */
#define LOOK_UP(name) ((__typeof__(&name))symbol(#name))

_Noreturn void fail(const char *format, ...) __attribute__((format(printf, 1, 2)));
#define OK(call)                                                                                   \
    do {                                                                                           \
        int code = (call);                                                                         \
        if (code != 0) {                                                                           \
            fail("%s gave %d", #call, code);                                                       \
        }                                                                                          \
    } while (0)

/* timing.c: nanoseconds throughout. */
double now(void);
/* The time since `start`, less the cost of reading the clock. */
double since(double start);
double median(double *values, size_t count);
/* The median of what `sample` returns, over about a millisecond. */
double median_sample(double (*sample)(void *), void *context);
/* The median time of one call, from batches that are long beside the clock's cost. */
double time_each(void (*call)(void *), void *context);

/* report.c */
struct result {
    const struct subject *subject;
    double median;
    double lowest;
    double highest;
    double stock_over_this;
    double this_over_headline;
    size_t rounds;
    bool failed;
};

/* Where each form goes; NULL for nowhere. */
extern FILE *table_output;
extern FILE *json_output;
void report_machine(const char *description);
void report_title(const struct benchmark *benchmark);
void report_results(const struct benchmark *benchmark, size_t argument,
                    const struct result *results, size_t count);

#endif
