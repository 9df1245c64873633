/* Counting what the process holds. */
#include "support.h"

struct usage usage_now(void)
{
    struct usage usage = {0};
    CHECK_OK(gpumem_trim());
    usage.descriptors = open_descriptors();
    usage.gpumem = stats();
    if (on_simulator()) {
        CHECK_OK(SIM(counts)(&usage.driver));
    }
    return usage;
}

static bool find_leak(const struct usage *before, char *text, size_t capacity)
{
    struct usage after = usage_now();
#define COUNTER(field)                                 \
    {                                                  \
        #field, (long)before->field, (long)after.field \
    }
    const struct {
        const char *name;
        long before;
        long after;
    } counters[] = {
        COUNTER(gpumem.live_blocks),      COUNTER(gpumem.live_bytes),
        COUNTER(gpumem.cached_bytes),     COUNTER(gpumem.rounding_waste_bytes),
        COUNTER(gpumem.mappings_in_use),  COUNTER(gpumem.mappings_idle),
        COUNTER(driver.handles),          COUNTER(driver.reservations),
        COUNTER(driver.mappings),         COUNTER(driver.allocations),
        COUNTER(driver.host_allocations), COUNTER(driver.imports),
        COUNTER(driver.graphs),           COUNTER(driver.bytes),
        COUNTER(driver.pools),            COUNTER(driver.modules),
    };
#undef COUNTER
    for (size_t i = 0; i < COUNT(counters); i++) {
        if (counters[i].after != counters[i].before) {
            snprintf(text, capacity, "%s went from %ld to %ld", counters[i].name,
                     counters[i].before, counters[i].after);
            return true;
        }
    }
    snprintf(text, capacity, "descriptors went from %d to %d", before->descriptors,
             after.descriptors);
    return after.descriptors > before->descriptors;
}

void check_no_leaks_at(const char *file, int line, const struct usage *before)
{
    /* Some things are let go in the background, such as the socket of a peer that has left. */
    char leak[128];
    for (double deadline = now() + patience(5); find_leak(before, leak, sizeof leak); sleep_ms(2)) {
        if (now() > deadline) {
            fail_at(file, line, "leak: %s", leak);
        }
    }
}

void step_count_usage(void *state)
{
    *(struct usage *)state = usage_now();
}

void step_expect_no_leaks(void *state)
{
    CHECK_NO_LEAKS(*(struct usage *)state);
}
