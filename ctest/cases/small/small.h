/* What the cases for small buffers share. */
#ifndef SUITE_SMALL_H
#define SUITE_SMALL_H

#include "support.h"

#include <gpumem/heap.h>
#include <gpumem/shadow_pool.h>
#include <gpumem/space.h>

#define CHECK_NO_ROOM(call, cause) CHECK_REFUSED(call, GPUMEM_ERR_OUT_OF_MEMORY, cause)

/* Too large to share a page of the shadow pool. */
#define LARGE_OBJECT (200 * KIB)

static inline gpumem_heap_t *heap_new(size_t size)
{
    gpumem_heap_t *heap;
    CHECK_OK(gpumem_heap_create(&heap, size));
    return heap;
}

static inline gpumem_heap_info_t heap_info(const gpumem_heap_t *heap)
{
    gpumem_heap_info_t info;
    CHECK_OK(gpumem_heap_get_info(heap, &info));
    return info;
}

static inline char *heap_alloc(gpumem_heap_t *heap, size_t size, size_t alignment)
{
    void *ptr;
    CHECK_OK(gpumem_heap_alloc(heap, size, alignment, &ptr));
    return ptr;
}

static inline gpumem_shadow_pool_t *pool_new(void)
{
    gpumem_shadow_pool_t *pool;
    CHECK_OK(gpumem_shadow_pool_create(&pool));
    return pool;
}

static inline gpumem_shadow_pool_info_t pool_info(const gpumem_shadow_pool_t *pool)
{
    gpumem_shadow_pool_info_t info;
    CHECK_OK(gpumem_shadow_pool_get_info(pool, &info));
    return info;
}

static inline char *pool_alloc(gpumem_shadow_pool_t *pool, size_t size, cudaStream_t stream)
{
    void *device;
    CHECK_OK(gpumem_shadow_pool_alloc(pool, size, &device, NULL, stream));
    return device;
}

static inline char *twin_of(const gpumem_shadow_pool_t *pool, const void *device)
{
    void *host;
    CHECK_OK(gpumem_shadow_pool_to_host(pool, device, &host));
    return host;
}

static inline bool is_filled(const char *host, size_t size, char byte)
{
    return host[0] == byte && memcmp(host, host + 1, size - 1) == 0;
}

/* What the next work on `stream` would read. */
static inline bool reads_as(const void *device, size_t size, char byte, cudaStream_t stream)
{
    char *copy = malloc(size);
    CHECK_OK(cudaMemcpyAsync(copy, device, size, cudaMemcpyDeviceToHost, stream));
    CHECK_OK(cudaStreamSynchronize(stream));
    bool filled = is_filled(copy, size, byte);
    free(copy);
    return filled;
}

#endif
