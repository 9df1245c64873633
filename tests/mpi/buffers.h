/* Buffers of every kind, with contents that can be checked. */
#ifndef MPI_TEST_BUFFERS_H
#define MPI_TEST_BUFFERS_H

#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <mpi.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define KIB ((size_t)1 << 10)
#define MIB ((size_t)1 << 20)
#define COUNT(array) (sizeof(array) / sizeof((array)[0]))

enum kind {
    PLAIN,      /* cudaMalloc */
    NCCL,       /* gpumem's ncclMemAlloc */
    STOCK_NCCL, /* NCCL's own */
    VMM,        /* mapped by hand, in segments of 2 MiB */
    UNTYPED,    /* the same, with no handle type */
    POOL,       /* a stream-ordered pool that can be exported */
    ASYNC,      /* cudaMallocAsync's default pool, which cannot */
    MANAGED,
    PINNED,
    HOST,
    KINDS,
};

struct buffer {
    enum kind kind;
    char *ptr;
    size_t size;
};

extern const char *const kind_names[KINDS];
extern int rank;

/* Starts MPI, with errors returned, and CUDA on this rank's device. Under Open MPI,
 * CUDA_BEFORE_MPI=1 starts CUDA first, which smcuda needs. */
void start(int *argc, char ***argv, int thread_level);

/* Prints a line that starts with FAIL, and ends the job. */
_Noreturn void fail(const char *format, ...) __attribute__((format(printf, 1, 2)));
/* A program may set this, to have `fail` call it after that line. */
extern void (*after_failure)(void);

/* Success is 0 in MPI, CUDA and NCCL alike. */
#define MUST(call) ((call) == 0 ? (void)0 : fail("error from %s", #call))

/* A function that a header declares, from a library that the program does not link. */
#define LOOK_UP(name) ((__typeof__(&name))dlsym(RTLD_DEFAULT, #name))

bool on_simulator(void);
bool on_gpumem(void);
/* Fails unless gpumem is intercepting the driver. */
uint64_t cache_hits(enum kind kind);
bool kind_is_available(enum kind kind);
struct buffer buffer_new(enum kind kind, size_t size);
void buffer_free(struct buffer buffer);

/* Maps a new segment, which goes away with its mapping. */
#define SEGMENT (2 * MIB)
void map_segment(char *at, enum kind kind);
/* Maps one segment whose size is a multiple of SEGMENT. */
void map_memory(char *at, size_t size, enum kind kind);

/* A pattern depends on the seed and on each word's offset. Sizes are multiples of 8. */
void write_pattern(void *ptr, size_t size, uint32_t seed);
void check_pattern(const void *ptr, size_t size, uint32_t seed);

void send_to(int peer, int tag, const void *ptr, size_t size);
void receive_from(int peer, int tag, void *ptr, size_t size);

/* Sorts the values. Of two in the middle, it gives the higher. */
double median(double *values, size_t count);

#endif
