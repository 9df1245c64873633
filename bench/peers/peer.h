/* What a library given to `gpumem-bench --peer` exports. Device 0 is current in every call. */
#ifndef GPUMEM_BENCH_PEER_H
#define GPUMEM_BENCH_PEER_H

#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Each returns 0 on success. */
int peer_alloc(void **pointer, size_t size);
int peer_free(void *pointer, size_t size);

/* A peer that pools such memory allocates a block and frees it. */
int peer_pinned_pair(size_t size);
int peer_managed_pair(size_t size);

#ifdef __cplusplus
}
#endif

#endif
