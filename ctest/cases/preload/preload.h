#ifndef SUITE_PRELOAD_H
#define SUITE_PRELOAD_H

#include "support.h"

/* The cache needs the interception. Cases of what is kept by default are in demand.c. */
#define CASE(id, ...) TEST(id, .modes = INTERCEPT_ON, .keeps_all = true, ##__VA_ARGS__)

/* A case for each kind of cudaFree. The rest of the arguments are for both. */
#define IN_BOTH_WAIT_MODES(id, ...)                                        \
    static void id(void);                                                  \
    CASE(id##_waiting, ##__VA_ARGS__)                                      \
    {                                                                      \
        id();                                                              \
    }                                                                      \
    CASE(id##_not_waiting, .env = {"GPUMEM_MALLOC_WAIT=off"}, ##__VA_ARGS__) \
    {                                                                      \
        id();                                                              \
    }                                                                      \
    static void id(void)

/* Gives the address of a block that is in the cache now. */
static inline char *cached_block(size_t size)
{
    char *ptr = cuda_alloc(size);
    CHECK_OK(cudaFree(ptr));
    return ptr;
}

#endif
