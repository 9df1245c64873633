/* Loading kernels, and the questions that a compiler's runtime asks about them. */
#include "triton.h"

#include <elf.h>
#include <sys/mman.h>

static int device_attribute(CUdevice_attribute attribute)
{
    int value;
    CHECK_OK(cuDeviceGetAttribute(&value, attribute, 0));
    return value;
}

static int function_attribute(gpumem_kernel_t kernel, CUfunction_attribute attribute)
{
    int value;
    CHECK_OK(cuFuncGetAttribute(&value, attribute, kernel.function));
    return value;
}

static int shared_limit(gpumem_kernel_t kernel)
{
    return function_attribute(kernel, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES);
}

static void launch(gpumem_kernel_t kernel, unsigned shared)
{
    char *target = cuda_alloc(sizeof(int));
    void *arguments[] = {&target};
    CHECK_OK(cuLaunchKernel(kernel.function, 1, 1, 1, 1, 1, 1, shared, NULL, arguments, NULL));
    int stored;
    CHECK_OK(cudaMemcpy(&stored, target, sizeof stored, cudaMemcpyDefault));
    CHECK(stored == 7 || on_simulator());
}

TEST(device_properties_are_the_drivers, .modes = INTERCEPT_ON)
{
    gpumem_device_properties_t got;
    CHECK_OK(gpumem_kernel_device_properties(0, &got));
    CHECK(!has_context(0));
    CHECK_EQ(got.max_shared_memory,
             device_attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN));
    CHECK_EQ(got.max_registers, device_attribute(CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK));
    CHECK_EQ(got.multiprocessor_count, device_attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT));
    CHECK_EQ(got.warp_size, device_attribute(CU_DEVICE_ATTRIBUTE_WARP_SIZE));
    CHECK_EQ(got.sm_clock_khz, device_attribute(CU_DEVICE_ATTRIBUTE_CLOCK_RATE));
    CHECK_EQ(got.memory_clock_khz, device_attribute(CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE));
    CHECK_EQ(got.memory_bus_bits, device_attribute(CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH));
    CHECK_REFUSED(gpumem_kernel_device_properties(99, &got), INVALID, "no device 99");
    CHECK_REFUSED(gpumem_kernel_device_properties(-1, &got), INVALID, "no device -1");
    CHECK_REFUSED(gpumem_kernel_device_properties(0, NULL), INVALID, "properties is NULL");
}

TEST(a_loaded_kernel_runs_with_the_shared_memory_asked_for, .modes = INTERCEPT_ON)
{
    gpumem_kernel_t small = load_kernel(0, 0);
    CHECK_EQ(small.registers, function_attribute(small, CU_FUNC_ATTRIBUTE_NUM_REGS));
    CHECK_EQ(small.spills, function_attribute(small, CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES) / 4);
    CHECK_EQ(small.max_threads, function_attribute(small, CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK));
    CHECK_LE(shared_limit(small), 48 * KIB);
    launch(small, 0);

    int most = device_attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN) -
               function_attribute(small, CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES);
    gpumem_kernel_t large = load_kernel(shared_limit(small) + 1, 0);
    CHECK_EQ(shared_limit(large), most);
    launch(large, (unsigned)most);
    CHECK_REFUSED(gpumem_kernel_load("store_seven", kernel_source, strlen(kernel_source), most + 1,
                                     0, &large),
                  GPUMEM_ERR_LIMIT, "dynamic shared memory");

    CHECK_OK(gpumem_kernel_unload(small.module));
    CHECK_REFUSED(gpumem_kernel_unload(small.module), INVALID, "already unloaded");
    CHECK_REFUSED(gpumem_kernel_unload(NULL), INVALID, "not a module");
    CHECK_OK(cudaDeviceReset());
    CHECK_OK(gpumem_kernel_unload(large.module));
}

TEST(a_refused_load_leaves_no_module, .modes = INTERCEPT_ON)
{
    use_device(0);
    struct usage before = usage_now();
    gpumem_kernel_t kernel;
    const char *source = kernel_source;
    size_t size = strlen(source);
    CHECK_REFUSED(gpumem_kernel_load("missing", source, size, 0, 0, &kernel), INVALID,
                  "no kernel named \"missing\"");
    CHECK_REFUSED(gpumem_kernel_load("f", source, size, -1, 0, &kernel), INVALID, "negative");
    CHECK_REFUSED(gpumem_kernel_load("f", source, size, 0, 99, &kernel), INVALID, "no device 99");
    CHECK_REFUSED(gpumem_kernel_load("f", source, 0, 0, 0, &kernel), INVALID, "not a cubin");
    CHECK_REFUSED(gpumem_kernel_load("f", "\1\2\3", 3, 0, 0, &kernel), INVALID, "not a cubin");
    CHECK_REFUSED(gpumem_kernel_load(NULL, source, size, 0, 0, &kernel), INVALID, "name is NULL");
    CHECK_REFUSED(gpumem_kernel_load("f", NULL, size, 0, 0, &kernel), INVALID, "image is NULL");
    CHECK_REFUSED(gpumem_kernel_load("f", source, size, 0, 0, NULL), INVALID, "kernel is NULL");

    Elf64_Ehdr cut = {.e_ident = ELFMAG "\2\1", .e_shoff = 4096, .e_shentsize = 64, .e_shnum = 9};
    CHECK_REFUSED(gpumem_kernel_load("f", &cut, sizeof cut, 0, 0, &kernel), INVALID, "truncated");
    CHECK_EQ(usage_now().driver.modules, before.driver.modules);

    /* Text needs no terminator: this copy ends where readable memory does. */
    size_t page = (size_t)getpagesize();
    char *pages = mmap(NULL, 2 * page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK_OK(mprotect(pages + page, page, PROT_NONE));
    source = memcpy(pages + page - size, source, size);
    CHECK_OK(gpumem_kernel_load("store_seven", source, size, 0, 0, &kernel));
}

TEST(a_kernel_loads_on_the_device_asked_for, .devices = 2, .modes = INTERCEPT_ON)
{
    use_device(0);
    gpumem_kernel_t kernel = load_kernel(0, 1);
    CHECK_EQ(current_device(), 0);
    CHECK_OK(cudaDeviceReset());
    use_device(1);
    launch(kernel, 0);
    use_device(0);
    CHECK_OK(gpumem_kernel_unload(kernel.module));
    CHECK_EQ(current_device(), 0);
}

TEST(a_code_without_a_name_is_reported_by_number, .needs = SIMULATOR, .modes = INTERCEPT_ON)
{
    use_device(0);
    CHECK_OK(SIM(fail)("cuCtxSetLimit", 1, 54321));
    CHECK_REFUSED(gpumem_kernel_set_printf_fifo_size(MIB), GPUMEM_ERR_DRIVER, "CUDA error 54321");
}

static int drivers_clusters(gpumem_kernel_t kernel, unsigned shared, unsigned x, unsigned y)
{
    CUlaunchAttribute shape = {.id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION,
                               .value.clusterDim = {x, y, 1}};
    CUlaunchConfig config = {x, y, 1, 128, 1, 1, shared, NULL, &shape, 1};
    int count;
    CHECK_OK(cuOccupancyMaxActiveClusters(&count, kernel.function, &config));
    return count;
}

TEST(an_occupancy_query_changes_nothing, .modes = INTERCEPT_ON)
{
    gpumem_kernel_t small = load_kernel(0, 0);
    if (!device_attribute(CU_DEVICE_ATTRIBUTE_CLUSTER_LAUNCH)) {
        skip("needs a GPU with clusters");
    }
    gpumem_kernel_t large = load_kernel(100 * KIB, 0);
    int limits[] = {shared_limit(small), shared_limit(large)};
    int count;
    CHECK_OK(gpumem_kernel_max_active_clusters(large.function, KIB, 2, 1, 1, &count));
    CHECK_EQ(count, drivers_clusters(large, KIB, 2, 1));
    CHECK_OK(gpumem_kernel_max_active_clusters(small.function, 100 * KIB, 2, 2, 1, &count));
    CHECK_EQ(count, drivers_clusters(large, 100 * KIB, 2, 2));
    CHECK_OK(gpumem_kernel_max_active_clusters(small.function, 0, 16, 1, 1, &count));
    CHECK(count > 0);

    void *function = small.function;
    CHECK_REFUSED(gpumem_kernel_max_active_clusters(function, MIB, 2, 1, 1, &count),
                  GPUMEM_ERR_DRIVER, "cuFuncSetAttribute");
    CHECK_REFUSED(gpumem_kernel_max_active_clusters(function, -1, 1, 1, 1, &count), INVALID, "negative");
    CHECK_REFUSED(gpumem_kernel_max_active_clusters(function, 0, 1, 0, 1, &count), INVALID, "positive");
    CHECK_REFUSED(gpumem_kernel_max_active_clusters(NULL, 0, 1, 1, 1, &count), INVALID, "NULL");
    CHECK_EQ(shared_limit(small), limits[0]);
    CHECK_EQ(shared_limit(large), limits[1]);
    CHECK_EQ(function_attribute(small, CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED), 0);
}

TEST(the_printf_fifo_is_set_only_when_it_differs, .modes = INTERCEPT_ON)
{
    size_t size;
    for (int round = 0; round < 2; round++) {
        CHECK_OK(gpumem_kernel_set_printf_fifo_size(16 * MIB));
        CHECK_OK(cuCtxGetLimit(&size, CU_LIMIT_PRINTF_FIFO_SIZE));
        CHECK_EQ(size, 16 * MIB);
    }
    if (on_simulator()) {
        CHECK_EQ(SIM(calls)("cuCtxSetLimit"), 1);
    }
}

TEST(the_block_cache_gives_way_to_a_kernel, .needs = SIMULATOR, .modes = INTERCEPT_ON,
     .keeps_all = true)
{
    const char *const calls[] = {"cuModuleLoadData", "cuModuleGetFunction", "cuCtxSetLimit"};
    use_device(0);
    for (size_t i = 0; i < COUNT(calls); i++) {
        doing("%s", calls[i]);
        CHECK_OK(ncclMemFree(nccl_alloc(PAGE)));
        wait_until_clean();
        CHECK_EQ(stats().cached_blocks, 1);
        CHECK_OK(SIM(fail)(calls[i], 1, CUDA_ERROR_OUT_OF_MEMORY));
        load_kernel(0, 0);
        CHECK_OK(gpumem_kernel_set_printf_fifo_size((i + 1) * MIB));
        CHECK_EQ(stats().cached_bytes, 0);
    }
}
