/* ncclMemAlloc and ncclMemFree around the uses that such buffers are made for. */
#include "bench.h"

#include <stdlib.h>
#include <unistd.h>

enum { WARM_UP = 6, ROUNDS = 12, DESCRIPTOR = 1, SYMMETRIC = 1, NCCL_INT8 = 0, NCCL_SUM = 0 };

typedef void use_fn(void *buffer, size_t size);

/* NCCL's headers are not needed to build the product. */
#define NCCL(name, ...) ((int (*)(__VA_ARGS__))nccl_symbol(name))
#define DRIVER(name, ...) ((int (*)(__VA_ARGS__))symbol(name))

static void use_as_window(void *buffer, size_t size)
{
    static void *comm;
    void *window;
    if (comm == NULL) {
        /* One rank needs no network. */
        OK(setenv("NCCL_SOCKET_IFNAME", "lo", 1) || setenv("NCCL_IB_DISABLE", "1", 1) ||
           setenv("NCCL_RAS_ENABLE", "0", 1));
        OK(NCCL("ncclCommInitAll", void **, int, const int *)(&comm, 1, &(int){0}));
    }
    OK(NCCL("ncclCommWindowRegister", void *, void *, size_t, void **, int)(comm, buffer, size,
                                                                            &window, SYMMETRIC));
    OK(NCCL("ncclAllReduce", void *, void *, size_t, int, int, void *, void *)(
        buffer, buffer, size, NCCL_INT8, NCCL_SUM, comm, NULL));
    OK(cuda.synchronize_context());
    OK(NCCL("ncclCommWindowDeregister", void *, void *)(comm, window));
}

static void export_handle(void *buffer, size_t size)
{
    uint64_t handle;
    int descriptor;
    (void)size;
    OK(DRIVER("cuMemRetainAllocationHandle", uint64_t *, void *)(&handle, buffer));
    OK(DRIVER("cuMemExportToShareableHandle", int *, uint64_t, int, uint64_t)(&descriptor, handle,
                                                                              DESCRIPTOR, 0));
    OK(close(descriptor));
    OK(DRIVER("cuMemRelease", uint64_t)(handle));
}

/* A mean, so that a call which finds no block ready counts in full. */
static double time_around(use_fn *use, bool is_stock, size_t size)
{
    if ((is_stock || use == use_as_window) && nccl_symbol("ncclCommWindowRegister") == NULL) {
        return NAN;
    }
    int (*allocate)(void **, size_t) =
        is_stock ? nccl_symbol("pncclMemAlloc") : symbol("ncclMemAlloc");
    int (*release)(void *) = is_stock ? nccl_symbol("pncclMemFree") : symbol("ncclMemFree");
    double total = 0;
    for (int round = -WARM_UP; round < ROUNDS; round++) {
        void *buffer;
        double start = now();
        OK(allocate(&buffer, size));
        double time = since(start);
        use(buffer, size);
        start = now();
        OK(release(buffer));
        time += since(start);
        total += round < 0 ? 0 : time;
    }
    return total / ROUNDS;
}

#define AROUND(use, place, id, text)                                                               \
    static double use##_stock(size_t size)                                                         \
    {                                                                                              \
        return time_around(use, true, size);                                                       \
    }                                                                                              \
    static double use##_gpumem(size_t size)                                                        \
    {                                                                                              \
        return time_around(use, false, size);                                                      \
    }                                                                                              \
    BENCHMARK(use, .order = place, .name = id, .title = text, .unit = "ns",                        \
              .argument_unit = "bytes", .arguments = {2 * MIB, 256 * MIB}, .fresh_workers = true,  \
              .subjects = {{"stock", "pncclMemAlloc", &without_gpumem, use##_stock},               \
                           {"gpumem", "ncclMemAlloc", &with_gpumem, use##_gpumem}})

AROUND(use_as_window, 15, "alloc-window", "allocate + free around an NCCL window; a mean")
AROUND(export_handle, 16, "alloc-export", "allocate + free around the export of a handle; a mean")
