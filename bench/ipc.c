/* Mapping a buffer of another process, which has been mapped before. */
#include "bench.h"

#include <string.h>

#include <gpumem/mpl_gpu.h>
#include <gpumem/nccl_mem.h>

enum { LAZY_PEER_ACCESS = 1 };

/* The exporter's buffer, and the function that frees it. */
static void *exported;
static int (*free_exported)(void *);

static void export_stock(struct message *message)
{
    OK(cuda.malloc(&exported, message->argument));
    free_exported = cuda.free;
    OK(cuda.ipc_get((struct ipc_handle *)message->bytes, exported));
}

static void create_mpl_handle(struct message *message)
{
    OK(LOOK_UP(MPL_gpu_ipc_handle_create)(exported, (MPL_gpu_ipc_mem_handle_t *)message->bytes));
}

static void export_plain(struct message *message)
{
    OK(cuda.malloc(&exported, message->argument));
    free_exported = cuda.free;
    create_mpl_handle(message);
}

static void export_block(struct message *message)
{
    OK(LOOK_UP(ncclMemAlloc)(&exported, message->argument));
    free_exported = symbol("ncclMemFree");
    create_mpl_handle(message);
}

static void end_export(struct message *message)
{
    (void)message;
    OK(free_exported(exported));
    if (free_exported != cuda.free) {
        int (*trim)(void) = symbol("gpumem_trim");
        OK(trim());
    }
}

static struct message ask_exporter(const struct setup *setup, task_fn *task, size_t size)
{
    struct message message = {.argument = size};
    if (!worker_call(worker_for(setup), task, &message)) {
        fail("the exporter died");
    }
    return message;
}

static void open_and_close(void *handle)
{
    void *mapped;
    OK(cuda.ipc_open(&mapped, *(struct ipc_handle *)handle, LAZY_PEER_ACCESS));
    OK(cuda.ipc_close(mapped));
}

static double stock(size_t size, bool already_open)
{
    struct message message = ask_exporter(&without_gpumem, export_stock, size);
    void *held;
    if (already_open) {
        OK(cuda.ipc_open(&held, *(struct ipc_handle *)message.bytes, LAZY_PEER_ACCESS));
    }
    double time = time_each(open_and_close, message.bytes);
    if (already_open) {
        OK(cuda.ipc_close(held));
    }
    ask_exporter(&without_gpumem, end_export, 0);
    return time;
}

struct mapper {
    __typeof__(&MPL_gpu_ipc_handle_map) map;
    __typeof__(&MPL_gpu_ipc_handle_unmap) unmap;
    MPL_gpu_ipc_mem_handle_t handle;
};

static void map_and_unmap(void *context)
{
    const struct mapper *mapper = context;
    void *mapped;
    OK(mapper->map(mapper->handle, 0, &mapped));
    OK(mapper->unmap(mapped));
}

static double gpumem(size_t size, task_fn *export)
{
    struct mapper mapper = {.map = LOOK_UP(MPL_gpu_ipc_handle_map),
                            .unmap = LOOK_UP(MPL_gpu_ipc_handle_unmap)};
    struct message message = ask_exporter(&with_gpumem, export, size);
    memcpy(&mapper.handle, message.bytes, sizeof mapper.handle);
    double time = time_each(map_and_unmap, &mapper);
    ask_exporter(&with_gpumem, end_export, 0);
    return time;
}

static double stock_closed(size_t size)
{
    return stock(size, false);
}

static double stock_open(size_t size)
{
    return stock(size, true);
}

static double gpumem_plain(size_t size)
{
    return gpumem(size, export_plain);
}

static double gpumem_block(size_t size)
{
    return gpumem(size, export_block);
}

BENCHMARK(ipc, .order = 40, .name = "ipc-map", .title = "warm map + unmap", .unit = "ns",
          .argument_unit = "bytes", .arguments = {2 * MIB, GIB},
          .subjects = {{"stock", "cudaIpcOpenMemHandle", &without_gpumem, stock_closed},
                       {"gpumem", "MPL_gpu_ipc_handle_map, cudaMalloc", &with_gpumem, gpumem_plain},
                       {"gpumem", "MPL_gpu_ipc_handle_map, ncclMemAlloc", &with_gpumem,
                        gpumem_block},
                       {"peer", "cudaIpcOpenMemHandle, held open", &without_gpumem, stock_open}})
