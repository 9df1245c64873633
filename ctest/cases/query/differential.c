/* Random operations on every kind of memory; after each, gpumem must answer as the driver does. */
#include "support.h"

enum { SLOTS = 24, SEGMENTS = 8, IMPORTS = 4, HISTORY = 64 };

static uint64_t chance;
static struct buffer slots[SLOTS];

/* Ranges that are or once were memory. Stale answers show there. */
static struct buffer history[HISTORY];
static size_t history_count;

static struct buffer cached[4 * SLOTS];
static size_t cached_count;

static char *range;
static bool segment_mapped[SEGMENTS];

static struct import {
    struct share share;
    cudaIpcMemHandle_t cuda_handle;
    void *opened;
} imports[IMPORTS];

static size_t pick(size_t bound)
{
    return random_below(&chance, bound);
}

static void remember(void *ptr, size_t size)
{
    history[history_count++ % HISTORY] = (struct buffer){.ptr = ptr, .size = size};
}

/* By intent, a program's VMM segments count as one buffer while they touch. */
static void widen_to_run(const char *ptr, CUdeviceptr *base, size_t *size)
{
    for (size_t i = 0; i < SLOTS; i++) {
        if (slots[i].kind == VMM && ptr >= slots[i].ptr && ptr < slots[i].ptr + slots[i].size) {
            *base = DEVICE_ADDRESS(slots[i].ptr);
            *size = slots[i].size;
        }
    }
    if (ptr >= range && ptr < range + SEGMENTS * PAGE) {
        size_t first = (size_t)(ptr - range) / PAGE;
        size_t end = first;
        while (first > 0 && segment_mapped[first - 1]) {
            first--;
        }
        while (end < SEGMENTS && segment_mapped[end]) {
            end++;
        }
        *base = DEVICE_ADDRESS(range + first * PAGE);
        *size = (end - first) * PAGE;
    }
}

/* A block in the cache is freed memory, which is what the driver would say under stock NCCL. */
static bool is_cached(const char *ptr)
{
    for (size_t i = 0; i < cached_count; i++) {
        if (ptr >= cached[i].ptr && ptr < cached[i].ptr + cached[i].size) {
            return true;
        }
    }
    return false;
}

static void note_block(struct buffer block, bool freed)
{
    if (freed && intercept_mode()) {
        CHECK(cached_count < COUNT(cached));
        block.size = (block.size + PAGE - 1) / PAGE * PAGE;
        cached[cached_count++] = block;
    }
    for (size_t i = 0; i < cached_count && !freed; i++) {
        if (cached[i].ptr == block.ptr) {
            cached[i] = cached[--cached_count];
        }
    }
    wait_until_clean();
    CHECK_EQ(stats().cached_blocks, cached_count);
}

static void compare(const char *ptr)
{
    struct cudaPointerAttributes expected;
    gpumem_pointer_info_t info;
    if (is_cached(ptr)) {
        CHECK_UNKNOWN(ptr);
        return;
    }
    CHECK_OK(gpumem_pointer_query(ptr, &info));
    CHECK_OK(cudaPointerGetAttributes(&expected, ptr));
    CHECK_TYPE(ptr, (int)expected.type, expected.device);
    CHECK_EQ(info.type, expected.type);
    CHECK_EQ(info.device, expected.device);
    CHECK_EQ(info.device_pointer, expected.devicePointer);
    CHECK_EQ(info.host_pointer, expected.hostPointer);

    CUdeviceptr base;
    size_t size;
    if (cuMemGetAddressRange(&base, &size, DEVICE_ADDRESS(ptr)) == CUDA_SUCCESS) {
        widen_to_run(ptr, &base, &size);
        CHECK_BOUNDS(ptr, (void *)base, size);
    } else {
        void *no_base;
        CHECK_EQ(MPL_gpu_get_buffer_bounds(ptr, &no_base, &size), MPL_ERR_GPU_INTERNAL);
    }
}

static void compare_around(struct buffer buffer)
{
    compare(buffer.ptr - 1);
    compare(buffer.ptr);
    compare(buffer.ptr + pick(buffer.size));
    compare(buffer.ptr + buffer.size - 1);
    compare(buffer.ptr + buffer.size);
}

static void allocate_or_free(void)
{
    static const size_t scales[] = {600, 70 * KIB, 3 * PAGE};
    struct buffer *slot = &slots[pick(SLOTS)];
    bool freeing = slot->ptr != NULL;
    if (freeing) {
        buffer_free(*slot);
    } else {
        *slot = buffer_new((enum kind)pick(KINDS), 1 + pick(scales[pick(COUNT(scales))]));
    }
    remember(slot->ptr, slot->size);
    if (slot->kind == NCCL) {
        note_block(*slot, freeing);
    }
    if (freeing) {
        *slot = (struct buffer){0};
    }
}

static void map_or_unmap_segment(void)
{
    size_t segment = pick(SEGMENTS);
    if (segment_mapped[segment]) {
        CHECK_OK(cuMemUnmap(DEVICE_ADDRESS(range + segment * PAGE), PAGE));
    } else {
        vmm_map(range + segment * PAGE, PAGE, CU_MEM_HANDLE_TYPE_NONE);
    }
    segment_mapped[segment] = !segment_mapped[segment];
    remember(range + segment * PAGE, PAGE);
}

static void open_or_close_import(void)
{
    struct import *import = &imports[pick(IMPORTS)];
    bool by_cuda = import->share.seed % 2 == 0;
    if (import->opened != NULL) {
        remember(import->opened, import->share.size);
        CHECK_OK(by_cuda ? (int)cudaIpcCloseMemHandle(import->opened)
                         : gpumem_ipc_unmap(import->opened));
        import->opened = NULL;
        return;
    }
    CHECK_OK(by_cuda ? (int)cudaIpcOpenMemHandle(&import->opened, import->cuda_handle,
                                                 cudaIpcMemLazyEnablePeerAccess)
                     : gpumem_ipc_map(&import->share.handle, 0, 0, &import->opened, NULL));
    remember(import->opened, import->share.size);
}

static CUmodule module;

static void load_or_unload_module(void)
{
    static char *table;
    if (module == NULL) {
        module = module_load(&table);
    } else {
        CHECK_OK(cuModuleUnload(module));
        module = NULL;
    }
    remember(table, MODULE_TABLE_SIZE);
}

static void trim(void)
{
    CHECK_OK(gpumem_trim());
    cached_count = 0;
}

static void allocate_in_graph(void)
{
    cudaGraphExec_t graph;
    /* The cache gives way to some launches and not to others, so it is emptied before each. */
    trim();
    size_t size = 1 + pick(MIB);
    char *ptr = graph_alloc(size, &graph);
    remember(ptr, size);
    compare_around((struct buffer){.ptr = ptr, .size = size});
    CHECK_OK(cudaFree(ptr));
    CHECK_OK(cudaGraphExecDestroy(graph));
}

static void run_operations(long count)
{
    static const struct {
        size_t below; /* of 100 */
        void (*run)(void);
        const char *name;
    } operations[] = {
        {66, allocate_or_free, "allocate or free"}, {82, map_or_unmap_segment, "VMM segment"},
        {94, open_or_close_import, "import"},       {95, load_or_unload_module, "module"},
        {97, allocate_in_graph, "graph"},           {100, trim, "trim"},
    };
    for (long step = 0; step < count; step++) {
        size_t roll = pick(100);
        size_t chosen = 0;
        while (roll >= operations[chosen].below) {
            chosen++;
        }
        doing("step %ld: %s", step, operations[chosen].name);
        operations[chosen].run();
        compare_around(history[(history_count - 1) % HISTORY]);
        for (int i = 0; i < 4; i++) {
            compare_around(history[pick(history_count < HISTORY ? history_count : HISTORY)]);
        }
    }
}

static void reset_the_device(void)
{
    doing("device reset");
    trim();
    CHECK_OK(cudaDeviceReset());
    use_device(0);
    for (size_t i = 0; i < SLOTS; i++) {
        if (slots[i].ptr != NULL) {
            compare_around(slots[i]);
        }
    }
    for (size_t i = 0; i < HISTORY; i++) {
        compare_around(history[i]);
    }
}

static void export_both_ways(void *state)
{
    struct import *import = state;
    step_create(&import->share);
    if (import->share.kind == PLAIN) {
        CHECK_OK(cudaIpcGetMemHandle(&import->cuda_handle, import->share.ptr));
    }
}

TEST(every_answer_is_the_drivers, .env = {"GPUMEM_LOG=off", "GPUMEM_CACHE_IDLE=1h", "GPUMEM_POOL=off"},
     .keeps_all = true)
{
    struct peer exporter = peer_start(NULL);
    chance = random_start(0);
    use_device(0);
    start_mpl();
    range = vmm_reserve(SEGMENTS * PAGE);
    remember(range, SEGMENTS * PAGE);
    for (uint32_t i = 0; i < IMPORTS; i++) {
        imports[i].share =
            (struct share){.kind = i == 0 ? NCCL : PLAIN, .size = KIB << 4 * i, .seed = i + 1};
        ON_PEER(exporter, export_both_ways, &imports[i]);
    }
    run_operations(heavy_rounds(1600, 50000));
    reset_the_device();
    peer_finish(exporter);
}
