#include "bench.h"

#include <stdlib.h>
#include <time.h>

enum { MIN_SAMPLES = 3, MAX_SAMPLES = 1024 };
static const double SLICE_NS = 1e6;
static const double MIN_BATCH_NS = 20e3;

double now(void)
{
    static time_t epoch;
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    if (epoch == 0) {
        epoch = time.tv_sec;
    }
    return (time.tv_sec - epoch) * 1e9 + time.tv_nsec;
}

static double clock_cost(void)
{
    double costs[MAX_SAMPLES];
    for (size_t i = 0; i < COUNT(costs); i++) {
        double start = now();
        costs[i] = now() - start;
    }
    return median(costs, COUNT(costs));
}

double since(double start)
{
    static _Thread_local double cost = -1;
    double elapsed = now() - start;
    if (cost < 0) {
        cost = clock_cost();
    }
    return elapsed - cost;
}

static int compare(const void *left, const void *right)
{
    double difference = *(const double *)left - *(const double *)right;
    return (difference > 0) - (difference < 0);
}

double median(double *values, size_t count)
{
    qsort(values, count, sizeof *values, compare);
    return (values[(count - 1) / 2] + values[count / 2]) / 2;
}

double median_sample(double (*sample)(void *), void *context)
{
    double samples[MAX_SAMPLES];
    size_t count = 0;
    sample(context);
    double end = now() + SLICE_NS;
    while (count < MIN_SAMPLES || (count < MAX_SAMPLES && now() < end)) {
        samples[count++] = sample(context);
    }
    return median(samples, count);
}

struct batch {
    void (*call)(void *);
    void *context;
    size_t calls;
};

static double time_batch(void *context)
{
    const struct batch *batch = context;
    double start = now();
    for (size_t i = 0; i < batch->calls; i++) {
        batch->call(batch->context);
    }
    return since(start) / batch->calls;
}

double time_each(void (*call)(void *), void *context)
{
    struct batch batch = {call, context, 1};
    call(context);
    while (time_batch(&batch) * batch.calls < MIN_BATCH_NS) {
        batch.calls *= 2;
    }
    return median_sample(time_batch, &batch);
}
