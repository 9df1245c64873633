#include "adapter.h"

#include <dlfcn.h>

static int current;
static void *library;
static const char *node;

bool use_series(int series)
{
    const char *name = format_text("%d.%d", series / 10, series % 10);
    doing("the adapter for MPICH %s", name);
    current = series;
    node = format_text("GPUMEM_MPICH_%s", name);
    library = dlopen(format_text("libgpumem-mpich-%s.so", name), RTLD_NOW);
    if (library == NULL) {
        FAIL("%s", dlerror());
    }
    CHECK_OK(series == 40 ? CALL(int, init, void)() : CALL(int, init, int)(0));
    return true;
}

void *find_in_adapter(const char *name)
{
    return dlvsym(library, name, node);
}

int gpu_error(void)
{
    return current == 40 ? 13 : 14;
}

struct attr query(const void *ptr)
{
    struct attr attr;
    memset(&attr, 0x5a, sizeof attr);
    CHECK_OK(CALL(int, query_pointer_attr, const void *, struct attr *)(ptr, &attr));
    return attr;
}

int bounds(const void *ptr, void **base, size_t *size)
{
    return CALL(int, get_buffer_bounds, const void *, void **, size_t *)(ptr, base, size);
}

int create_handle(const void *ptr, struct handle *handle)
{
    if (current < 42) {
        return CALL(int, ipc_handle_create, const void *, struct handle *)(ptr, handle);
    }
    struct attr attr = query(ptr);
    return CALL(int, ipc_handle_create, const void *, struct cudaPointerAttributes *,
                struct handle *)(ptr, &attr.device_attr, handle);
}

int map_handle(struct handle *handle, void **ptr)
{
    if (current < 42) {
        return CALL(int, ipc_handle_map, gpumem_ipc_handle_t, int, void **)(handle->ticket, 0, ptr);
    }
    return CALL(int, ipc_handle_map, struct handle *, int, void **)(handle, 0, ptr);
}

int unmap(void *ptr)
{
    return CALL(int, ipc_handle_unmap, void *)(ptr);
}
