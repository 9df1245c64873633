/* What a run may do, and the dice that decide what it does.
 *
 * Every rank throws the same dice and keeps the same account of all ranks' memory and messages, so
 * no throw may depend on the rank, an address or the time. */
#ifndef RANDOM_CHOICES_H
#define RANDOM_CHOICES_H

#include "../buffers.h"

enum feature {
    SPANS,         /* A message may cross from one segment into the next. */
    CHANGES,       /* Ranges gain, lose and replace segments. */
    HINTS,         /* A range may grow by a second reservation. */
    BUSY_RANGES,   /* Several messages in flight may use one range of VMM memory. */
    WINDOWS,       /* Ranks put and get through a window. */
    KERNELS,       /* Kernels run, and streams wait for the host. */
    HELD_MESSAGES, /* A message must arrive while a kernel waits for it. */
    FEATURES,
};

/* Leaves out the feature or the kind of memory of that name, and says whether there is one. */
bool leave_out(const char *name);
bool has_feature(enum feature feature);

/* A seed uses only a few kinds of memory, so that it comes back to each of them often. */
void start_dice(uint64_t seed);
enum kind any_kind(void);

uint64_t scramble(uint64_t value);
size_t below(size_t limit);
/* Both ends are included. */
size_t between(size_t least, size_t most);
bool one_in(size_t count);

#endif
