/* What the scenes of pool-transcript share. */
#ifndef POOL_TRANSCRIPT_H
#define POOL_TRANSCRIPT_H

#include <cuda.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

#define KIB ((size_t)1 << 10)
#define MIB ((size_t)1 << 20)

/* A line of the transcript: a call's code, or a fact that the driver documents. */
#define SHOW(expression) printf("%s: %ld\n", #expression, (long)(expression))
#define REQUIRE(call) require((int)(call), __FILE__, __LINE__)
void require(int code, const char *file, int line);

extern CUmemoryPool default_pool;

CUstream new_stream(unsigned flags);
CUdeviceptr allocate(size_t size, CUstream stream);
uint64_t counter(CUmemoryPool pool, CUmemPool_attribute attribute);
void set_threshold(CUmemoryPool pool, uint64_t bytes);
/* Pinned, and zero. */
uint32_t *host_words(size_t count);

/* What is queued on the stream from now on waits for let_go, which ends every hold. */
void hold(CUstream stream);
void let_go(void);

void seed_choices(unsigned long seed);
size_t below(size_t bound);

void random_work(unsigned long seed, long steps, bool takes_turns_with_legacy);

void other_streams_memory(void);
void survivors(void);
void held_work(void);
void running_work(void);
void endless_work(void);
void changing_sizes_under_held_work(void);
void random_sizes(unsigned long seed, long fills, long steps_between_fills, bool is_host_ahead);

#endif
