#include "choices.h"

#include <string.h>

static const char *const feature_names[FEATURES] = {
    "spans", "changes", "hints", "busy-ranges", "windows", "kernels", "held-messages",
};
/* Hand-mapped memory appears more than once, since it has the most shapes. */
static const enum kind kinds[] = {
    PLAIN, PLAIN, NCCL, VMM, VMM, UNTYPED, UNTYPED, ASYNC, MANAGED, PINNED, HOST,
};

static bool lacks_feature[FEATURES], lacks_kind[KINDS];
static enum kind kinds_of_seed[4];
static uint64_t state;

bool leave_out(const char *name)
{
    for (int feature = 0; feature < FEATURES; feature++) {
        if (strcmp(name, feature_names[feature]) == 0) {
            return lacks_feature[feature] = true;
        }
    }
    for (size_t i = 0; i < COUNT(kinds); i++) {
        /* Host memory stays, so that there is always a kind to choose. */
        if (kinds[i] != HOST && strcmp(name, kind_names[kinds[i]]) == 0) {
            return lacks_kind[kinds[i]] = true;
        }
    }
    return false;
}

bool has_feature(enum feature feature)
{
    return !lacks_feature[feature];
}

void start_dice(uint64_t seed)
{
    state = scramble(seed);
    for (size_t i = 0; i < COUNT(kinds_of_seed); i++) {
        do {
            kinds_of_seed[i] = kinds[below(COUNT(kinds))];
        } while (lacks_kind[kinds_of_seed[i]]);
    }
}

enum kind any_kind(void)
{
    return kinds_of_seed[below(COUNT(kinds_of_seed))];
}

/* This is the output function of the SplitMix64 generator. */
uint64_t scramble(uint64_t value)
{
    value *= 0x9e3779b97f4a7c15;
    value = (value ^ value >> 30) * 0xbf58476d1ce4e5b9;
    value = (value ^ value >> 27) * 0x94d049bb133111eb;
    return value ^ value >> 31;
}

size_t below(size_t limit)
{
    return scramble(++state) % limit;
}

size_t between(size_t least, size_t most)
{
    return least + below(most - least + 1);
}

bool one_in(size_t count)
{
    return below(count) == 0;
}
