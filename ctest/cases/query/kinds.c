/* What queries say about each kind of memory, and what they cost. */
#include "support.h"

#include <sys/mman.h>

static int expected_type(enum kind kind)
{
    switch (kind) {
    case MANAGED:
        return MPL_GPU_POINTER_MANAGED;
    case PINNED:
    case REGISTERED:
        return MPL_GPU_POINTER_REGISTERED_HOST;
    case PAGEABLE:
        return MPL_GPU_POINTER_UNREGISTERED_HOST;
    default:
        return MPL_GPU_POINTER_DEV;
    }
}

static struct buffer buffers[KINDS];

static void query_all(int unused)
{
    (void)unused;
    for (enum kind kind = 0; kind < KINDS; kind++) {
        struct buffer buffer = buffers[kind];
        int device = kind == PAGEABLE ? -2 : 0;
        doing("%s memory", kind_name(kind));
        CHECK_TYPE(buffer.ptr, expected_type(kind), device);
        CHECK_TYPE(buffer.ptr + buffer.size - 1, expected_type(kind), device);
        if (kind != PAGEABLE) {
            CHECK_BOUNDS(buffer.ptr + buffer.size - 1, buffer.ptr, buffer.size);
        }
    }
    CHECK_UNKNOWN(NULL);
}

static void allocate_all(void)
{
    use_device(0);
    start_mpl();
    for (enum kind kind = 0; kind < KINDS; kind++) {
        buffers[kind] = buffer_new(kind, 2 * PAGE);
    }
}

TEST(every_kind_is_classified_on_any_thread_until_it_goes)
{
    allocate_all();
    query_all(0);
    CHECK_UNKNOWN((void *)UINTPTR_MAX);
    /* This thread has no context, as MPI's progress threads do not. */
    run_threads(1, query_all);
    for (enum kind kind = 0; kind < KINDS; kind++) {
        doing("freed %s memory", kind_name(kind));
        buffer_free(buffers[kind]);
        CHECK_OK(gpumem_trim());
        CHECK_UNKNOWN(buffers[kind].ptr);
    }

    doing("a module's global");
    char *table;
    CUmodule module = module_load(&table);
    CHECK_TYPE(table, MPL_GPU_POINTER_DEV, 0);
    CHECK_BOUNDS(table + 100, table, MODULE_TABLE_SIZE);
    CHECK_OK(cuModuleUnload(module));
    CHECK_UNKNOWN(table);

    doing("a graph's allocation");
    cudaGraphExec_t graph;
    char *ptr = graph_alloc(1000, &graph);
    CHECK_BOUNDS(ptr + 999, ptr, 1000);
    CHECK_OK(cudaFree(ptr));
    CHECK_UNKNOWN(ptr);
    CHECK_OK(cudaGraphLaunch(graph, NULL));
    CHECK_OK(cudaDeviceSynchronize());
    CHECK_TYPE(ptr, MPL_GPU_POINTER_DEV, 0);

    doing("a graph that frees it");
    cudaGraph_t freeing;
    cudaStream_t stream = new_stream();
    CHECK_OK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    CHECK_OK(cudaFreeAsync(ptr, stream));
    CHECK_OK(cudaStreamEndCapture(stream, &freeing));
    CHECK_TYPE(ptr, MPL_GPU_POINTER_DEV, 0);
    CHECK_OK(cudaGraphInstantiate(&graph, freeing, 0));
    CHECK_OK(cudaGraphLaunch(graph, stream));
    CHECK_OK(cudaStreamSynchronize(stream));
    CHECK_UNKNOWN(ptr);
}

TEST(repeated_queries_stay_out_of_the_driver, .needs = SIMULATOR, .modes = INTERCEPT_ON)
{
    allocate_all();
    query_all(0);
    uint64_t queries = stats().driver_queries;
    uint64_t calls = SIM(calls)(NULL);
    run_threads(4, query_all);
    CHECK_EQ(SIM(calls)(NULL), calls);
    CHECK_EQ(stats().driver_queries, queries);
}

TEST(a_host_query_creates_no_context)
{
    int count = start_mpl();
    CHECK_UNKNOWN(&count);
    CHECK_EQ(gpumem_ipc_can_export(&count), 0);
    CHECK_EQ(gpumem_is_intercepting(), intercept_mode());
    for (int device = 0; device < count; device++) {
        CHECK(!has_context(device));
    }
}

TEST(a_host_address_that_the_driver_takes_over_is_device_memory)
{
    use_device(0);
    start_mpl();
    /* Large enough that the driver needs new address space, and takes this hole for it. */
    const size_t size = 1024 * GIB;
    char *host = mmap(NULL, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (host == MAP_FAILED) {
        skip("needs 1 TiB of address space");
    }
    char *wanted = (char *)(((uintptr_t)host + size / 2) / GIB * GIB);
    CHECK_UNKNOWN(wanted);
    CHECK_UNKNOWN(wanted);
    CHECK_OK(munmap(host, size));

    CUdeviceptr address;
    CHECK_OK(cuMemAddressReserve(&address, 32 * PAGE, 0, DEVICE_ADDRESS(wanted), 0));
    if (address != DEVICE_ADDRESS(wanted)) {
        skip("the driver did not take the address that it was offered");
    }
    CHECK_UNKNOWN(wanted);
    vmm_map(wanted, PAGE, CU_MEM_HANDLE_TYPE_NONE);
    CHECK_TYPE(wanted, MPL_GPU_POINTER_DEV, 0);

    doing("and back again");
    CHECK_OK(cuMemUnmap(address, PAGE));
    CHECK_OK(cuMemAddressFree(address, 32 * PAGE));
    CHECK_UNKNOWN(wanted);
}

TEST(the_bounds_of_a_vmm_range_are_its_contiguous_run)
{
    use_device(0);
    char *range = vmm_reserve(8 * PAGE);
    vmm_map(range + PAGE, PAGE, CU_MEM_HANDLE_TYPE_NONE);
    vmm_map(range + 3 * PAGE, 2 * PAGE, CU_MEM_HANDLE_TYPE_NONE);
    CHECK_UNKNOWN(range);
    CHECK_BOUNDS(range + PAGE, range + PAGE, PAGE);
    CHECK_BOUNDS(range + 4 * PAGE, range + 3 * PAGE, 2 * PAGE);

    vmm_map(range + 2 * PAGE, PAGE, CU_MEM_HANDLE_TYPE_NONE);
    CHECK_BOUNDS(range + 4 * PAGE, range + PAGE, 4 * PAGE);
    CHECK_OK(cuMemUnmap(DEVICE_ADDRESS(range + PAGE), PAGE));
    CHECK_BOUNDS(range + 4 * PAGE, range + 2 * PAGE, 3 * PAGE);

    doing("neighbours in different reservations");
    struct buffer neighbours[4];
    for (size_t i = 0; i < COUNT(neighbours); i++) {
        neighbours[i] = buffer_new(VMM, 16 * PAGE);
    }
    for (size_t i = 0; i < COUNT(neighbours); i++) {
        CHECK_BOUNDS(neighbours[i].ptr, neighbours[i].ptr, 16 * PAGE);
    }
}

static _Atomic int writers_done;

static void churn_or_query(int index)
{
    uint64_t random = random_start((uint64_t)index);
    if (index >= 2) {
        while (writers_done < 2) {
            query_all(0);
            usleep(10);
        }
        return;
    }
    use_device(0);
    for (long round = 0; round < heavy_rounds(200, 30000); round++) {
        struct buffer buffer =
            buffer_new(index == 0 ? PLAIN : NCCL, 1 + random_below(&random, MIB));
        CHECK_BOUNDS(buffer.ptr, buffer.ptr, index == 0 ? buffer.size : PAGE);
        buffer_free(buffer);
    }
    writers_done++;
}

TEST(answers_hold_while_other_threads_allocate, .modes = INTERCEPT_ON)
{
    allocate_all();
    run_threads(4, churn_or_query);
}

static void query_in_host_function(void *device_buffer)
{
    char on_this_stack = 0;
    CHECK_TYPE(&on_this_stack, MPL_GPU_POINTER_UNREGISTERED_HOST, -2);
    if (gpumem_is_intercepting()) {
        CHECK_TYPE(device_buffer, MPL_GPU_POINTER_DEV, 0);
    } else {
        MPL_pointer_attr_t attr;
        CHECK_REFUSED(MPL_gpu_query_pointer_attr(device_buffer, &attr), MPL_ERR_GPU_INTERNAL,
                      "CUDA_ERROR_NOT_PERMITTED");
    }
}

TEST(a_host_function_gets_answers_that_the_driver_refuses_it)
{
    start_mpl();
    use_device(0);
    cudaStream_t stream = new_stream();
    CHECK_OK(cudaLaunchHostFunc(stream, query_in_host_function, cuda_alloc(PAGE)));
    CHECK_OK(cudaStreamSynchronize(stream));
}
