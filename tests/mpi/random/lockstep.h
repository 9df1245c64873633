/* The ranks take each step together, and say which step it was when they fail.
 *
 * They meet in shared memory. An MPI barrier would move the messages that are in flight, and no
 * range could then change between two halves of a protocol. */
#ifndef RANDOM_LOCKSTEP_H
#define RANDOM_LOCKSTEP_H

#include "../buffers.h"

#define MOST_RANKS 8

extern int ranks;

/* A rank that spends `patience` seconds on one step ends the job. With `is_verbose`, rank 0 prints
 * each step. */
void start_lockstep(unsigned patience, bool is_verbose);
void begin_seed(uint64_t seed);
void begin_step(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* Waits for all ranks. A rank whose peer may need it to move a message passes true. */
void meet(bool moves_messages);
void move_messages(void);

#endif
