/* The adapters, opened side by side and called by their version nodes. */
#ifndef SUITE_ADAPTER_H
#define SUITE_ADAPTER_H

#include "support.h"

/* MPL_pointer_attr_t from 4.0. */
struct attr {
    int type;
    int device;
    struct cudaPointerAttributes device_attr;
};

/* MPL_gpu_ipc_mem_handle_t from 4.3.1; before that, the ticket alone. */
struct handle {
    gpumem_ipc_handle_t ticket;
    unsigned long long id;
};

/* Series are numbered 40 for 4.0, and so on. */
#define EACH_SERIES(series, first) \
    for (int series = first; series <= 50 && use_series(series); series += series == 43 ? 7 : 1)

/* Opens and initialises that adapter, and makes it the one that the calls below reach. */
bool use_series(int series);

/* A symbol in the adapter's own version node, or NULL. */
void *find_in_adapter(const char *name);
#define CALL(result, name, ...) ((result(*)(__VA_ARGS__))find_in_adapter("MPL_gpu_" #name))

int gpu_error(void);
struct attr query(const void *ptr);
int bounds(const void *ptr, void **base, size_t *size);
int create_handle(const void *ptr, struct handle *handle);
int map_handle(struct handle *handle, void **ptr);
int unmap(void *ptr);

#endif
