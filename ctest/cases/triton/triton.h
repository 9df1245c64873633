/* What the cases for the GSan allocator and the kernel utilities share. */
#ifndef SUITE_TRITON_H
#define SUITE_TRITON_H

#include "support.h"

#include <gpumem/bindings.h>
#include <gpumem/gsan.h>
#include <gpumem/kernel.h>

#define TIB ((size_t)1 << 40)
#define INVALID GPUMEM_ERR_INVALID_ARGUMENT

/* Keeps each device's runtime state to one page. */
#define SMALL_STATE "TRITON_GSAN_CLOCK_BUFFER_SIZE=4"

/* As Triton's kernels read it. */
struct global_state {
    uint64_t reserve_base;
    uint64_t globals_base;
    uint32_t rng_seed;
    uint16_t num_sms;
    uint16_t num_devices;
    uint16_t num_threads;
    uint16_t clock_buffer_size;
};

char *gsan_alloc(size_t size, int device);
void gsan_free(void *ptr);
char *reserve_base(void);
char *globals_base(void);
gpumem_gsan_regions_t regions_of(const void *ptr);
gpumem_gsan_state_layout_t state_layout(int rank);
struct global_state read_global_state(int rank);
bool has_live_allocations(void);

/* Gives device 0 that rank, and no other device any. */
void configure_rank(int rank, int num_devices);
bool is_frozen(void);
void close_shared(const gpumem_gsan_shared_t *shared);

/* PTX with a kernel "store_seven", which takes the address of an int. */
extern const char kernel_source[];
gpumem_kernel_t load_kernel(int shared, int device);

#endif
