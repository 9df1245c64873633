/* Mapping a buffer of another process: again, and for the first time. */
#include "bench.h"

#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <gpumem/gpumem.h>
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

/* Only the map is timed. Each buffer is new, and the last one has been closed and freed. */
static double first_open(void *size)
{
    struct message message = ask_exporter(&without_gpumem, export_stock, *(size_t *)size);
    void *mapped;
    double start = now();
    OK(cuda.ipc_open(&mapped, *(struct ipc_handle *)message.bytes, LAZY_PEER_ACCESS));
    double time = since(start);
    OK(cuda.ipc_close(mapped));
    ask_exporter(&without_gpumem, end_export, 0);
    return time;
}

struct new_buffer {
    size_t size;
    task_fn *export;
};

static double first_map(void *context)
{
    const struct new_buffer *buffer = context;
    struct mapper mapper = {.map = LOOK_UP(MPL_gpu_ipc_handle_map),
                            .unmap = LOOK_UP(MPL_gpu_ipc_handle_unmap)};
    int (*trim)(void) = symbol("gpumem_trim");
    struct message message = ask_exporter(&with_gpumem, buffer->export, buffer->size);
    memcpy(&mapper.handle, message.bytes, sizeof mapper.handle);
    void *mapped;
    double start = now();
    OK(mapper.map(mapper.handle, 0, &mapped));
    double time = since(start);
    OK(mapper.unmap(mapped));
    OK(trim());
    ask_exporter(&with_gpumem, end_export, 0);
    return time;
}

/* The driver's VMM types and constants, which cuda.h would give. */
enum { PINNED = 1, DESCRIPTOR = 1, ON_DEVICE = 1, READ_WRITE = 3 };

struct vmm_properties {
    int type, handle_types, location_type, device;
    void *unused[2];
};

struct vmm_access {
    int location_type, device, flags;
};

#define FUNCTION(name, ...) ((int (*)(__VA_ARGS__))symbol(#name))

/* A mailbox is a datagram socket, whose name the kernel chooses, for one descriptor. */
struct mailbox_name {
    struct sockaddr_un address;
    socklen_t length;
};

union control {
    struct cmsghdr header;
    char space[CMSG_SPACE(sizeof(int))];
};

static int open_mailbox(unsigned char *bytes)
{
    struct mailbox_name name = {{.sun_family = AF_UNIX}, sizeof name.address};
    int mailbox = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    OK(bind(mailbox, (struct sockaddr *)&name.address, sizeof(sa_family_t)));
    OK(getsockname(mailbox, (struct sockaddr *)&name.address, &name.length));
    memcpy(bytes, &name, sizeof name);
    return mailbox;
}

static void send_descriptor(const unsigned char *bytes, int fd)
{
    struct mailbox_name name;
    union control control = {
        {.cmsg_len = CMSG_LEN(sizeof fd), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS}};
    memcpy(&name, bytes, sizeof name);
    memcpy(CMSG_DATA(&control.header), &fd, sizeof fd);
    struct msghdr header = {.msg_name = &name.address, .msg_namelen = name.length};
    header.msg_control = &control;
    header.msg_controllen = sizeof control;
    int sender = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    OK(sendmsg(sender, &header, 0) < 0);
    close(sender);
}

static int receive_descriptor(int mailbox)
{
    union control control;
    struct msghdr header = {.msg_control = &control, .msg_controllen = sizeof control};
    int fd;
    OK(recvmsg(mailbox, &header, 0) < 0 || CMSG_FIRSTHDR(&header) == NULL);
    memcpy(&fd, CMSG_DATA(&control.header), sizeof fd);
    close(mailbox);
    return fd;
}

static uint64_t exported_handle;

/* The exporter's time goes back in `value`, and its descriptor to the mailbox in `bytes`. */
static void export_descriptor(struct message *message)
{
    int (*export)(int *, uint64_t, int, uint64_t) = symbol("cuMemExportToShareableHandle");
    struct vmm_properties properties = {PINNED, DESCRIPTOR, ON_DEVICE, 0, {0}};
    int (*create)(uint64_t *, size_t, void *, uint64_t) = symbol("cuMemCreate");
    int fd;
    OK(create(&exported_handle, message->argument, &properties, 0));
    double start = now();
    OK(export(&fd, exported_handle, DESCRIPTOR, 0));
    message->value = since(start);
    send_descriptor(message->bytes, fd);
    close(fd);
}

static void release_exported(struct message *message)
{
    (void)message;
    OK(FUNCTION(cuMemRelease, uint64_t)(exported_handle));
}

/* Counts the driver's own calls in both processes, and neither the message nor any close. */
static double first_import(void *context)
{
    int (*import)(uint64_t *, intptr_t, int) = symbol("cuMemImportFromShareableHandle");
    int (*reserve)(void **, size_t, size_t, void *, uint64_t) = symbol("cuMemAddressReserve");
    int (*map)(void *, size_t, size_t, uint64_t, uint64_t) = symbol("cuMemMap");
    int (*set_access)(void *, size_t, struct vmm_access *, size_t) = symbol("cuMemSetAccess");
    int (*release)(uint64_t) = symbol("cuMemRelease");
    struct message message = {.argument = *(size_t *)context};
    size_t size = message.argument;
    int mailbox = open_mailbox(message.bytes);
    OK(!worker_call(worker_for(&without_gpumem), export_descriptor, &message));
    int fd = receive_descriptor(mailbox);
    uint64_t handle;
    void *mapped;
    double start = now();
    OK(import(&handle, fd, DESCRIPTOR));
    OK(reserve(&mapped, size, 0, NULL, 0));
    OK(map(mapped, size, 0, handle, 0));
    OK(set_access(mapped, size, &(struct vmm_access){ON_DEVICE, 0, READ_WRITE}, 1));
    OK(release(handle));
    double time = since(start);
    close(fd);
    OK(FUNCTION(cuMemUnmap, void *, size_t)(mapped, size));
    OK(FUNCTION(cuMemAddressFree, void *, size_t)(mapped, size));
    ask_exporter(&without_gpumem, release_exported, 0);
    return message.value + time;
}

static double stock_first_open(size_t size)
{
    return median_sample(first_open, &size);
}

static double stock_first_import(size_t size)
{
    return median_sample(first_import, &size);
}

static double gpumem_first_plain(size_t size)
{
    return median_sample(first_map, &(struct new_buffer){size, export_plain});
}

static double gpumem_first_block(size_t size)
{
    return median_sample(first_map, &(struct new_buffer){size, export_block});
}

BENCHMARK(ipc_first_plain, .order = 41, .name = "ipc-first-map",
          .title = "first map of cudaMalloc memory", .unit = "ns", .argument_unit = "bytes",
          .arguments = {2 * MIB, GIB},
          .subjects = {{"stock", "cudaIpcOpenMemHandle", &without_gpumem, stock_first_open},
                       {"gpumem", "MPL_gpu_ipc_handle_map", &with_gpumem, gpumem_first_plain}})

BENCHMARK(ipc_first_vmm, .order = 42, .name = "ipc-first-map-vmm",
          .title = "first map of VMM memory", .unit = "ns", .argument_unit = "bytes",
          .arguments = {2 * MIB, GIB},
          .subjects = {{"stock", "the driver's export, import and map", &without_gpumem,
                        stock_first_import},
                       {"gpumem", "MPL_gpu_ipc_handle_map", &with_gpumem, gpumem_first_block}})

/* A whole exchange with a new buffer, as an MPI makes it: allocate, export, map, read, unmap, free. */
static void read_byte(void *mapped)
{
    enum { TO_HOST = 2 };
    char byte;
    OK(FUNCTION(cudaMemcpy, void *, void *, size_t, int)(&byte, mapped, 1, TO_HOST));
}

static void free_only(struct message *message)
{
    (void)message;
    OK(cuda.free(exported));
}

static void stock_exchange(size_t size)
{
    struct message message = ask_exporter(&without_gpumem, export_stock, size);
    void *mapped;
    OK(cuda.ipc_open(&mapped, *(struct ipc_handle *)message.bytes, LAZY_PEER_ACCESS));
    read_byte(mapped);
    OK(cuda.ipc_close(mapped));
    ask_exporter(&without_gpumem, free_only, 0);
}

static void gpumem_exchange(size_t size)
{
    struct message message = ask_exporter(&with_gpumem, export_plain, size);
    void *mapped;
    OK(LOOK_UP(gpumem_ipc_map)((gpumem_ipc_handle_t *)message.bytes, 0, GPUMEM_MAP_FOREVER, &mapped,
                               NULL));
    read_byte(mapped);
    ask_exporter(&with_gpumem, free_only, 0);
}

/* A mean, since gpumem closes its mappings in batches. */
static double mean_time(void (*exchange)(size_t), size_t size)
{
    size_t count = 0;
    exchange(size);
    double start = now();
    for (; since(start) < 3 * SAMPLE_NS; count++) {
        exchange(size);
    }
    return since(start) / (double)count;
}

static double stock_exchanges(size_t size)
{
    return mean_time(stock_exchange, size);
}

static double gpumem_exchanges(size_t size)
{
    double time = mean_time(gpumem_exchange, size);
    OK(LOOK_UP(gpumem_trim)());
    return time;
}

BENCHMARK(ipc_new_buffers, .order = 43, .name = "ipc-new-buffers",
          .title = "a new cudaMalloc buffer for each message", .unit = "ns",
          .argument_unit = "bytes", .arguments = {2 * MIB},
          .subjects = {{"stock", "open, read, close", &without_gpumem, stock_exchanges},
                       {"gpumem", "map as the MPICH adapter, read", &with_gpumem, gpumem_exchanges}})
