#include "triton.h"

char *gsan_alloc(size_t size, int device)
{
    char *ptr = gsanMalloc((ptrdiff_t)size, device, NULL);
    if (ptr == NULL) {
        FAIL("%s", gpumem_last_error());
    }
    return ptr;
}

void gsan_free(void *ptr)
{
    gsanFree(ptr, 0, 0, NULL);
    CHECK_QUIET();
}

char *reserve_base(void)
{
    void *reserve;
    void *globals;
    CHECK_OK(gpumem_gsan_get_bases(&reserve, &globals));
    return reserve;
}

char *globals_base(void)
{
    void *reserve;
    void *globals;
    CHECK_OK(gpumem_gsan_get_bases(&reserve, &globals));
    return globals;
}

gpumem_gsan_regions_t regions_of(const void *ptr)
{
    gpumem_gsan_regions_t regions;
    CHECK_OK(gpumem_gsan_get_regions(ptr, &regions));
    return regions;
}

gpumem_gsan_state_layout_t state_layout(int rank)
{
    gpumem_gsan_state_layout_t layout;
    CHECK_OK(gpumem_gsan_get_state_layout(rank, &layout));
    return layout;
}

struct global_state read_global_state(int rank)
{
    struct global_state state;
    CHECK_OK(cudaMemcpy(&state, globals_base() + rank * GIB, sizeof state, cudaMemcpyDefault));
    return state;
}

bool has_live_allocations(void)
{
    int live;
    CHECK_OK(gpumem_gsan_has_live_allocations(&live));
    return live;
}

void configure_rank(int rank, int num_devices)
{
    gpumem_gsan_rank_t pair = {0, rank};
    gpumem_gsan_config_t config = {.ranks = &pair, .rank_count = 1, .num_devices = num_devices};
    CHECK_OK(gpumem_gsan_configure(&config));
}

bool is_frozen(void)
{
    gpumem_gsan_config_t no_change = {0};
    if (gpumem_gsan_configure(&no_change) == GPUMEM_SUCCESS) {
        return false;
    }
    CHECK_LOGGED("error", "configuration is already frozen");
    return true;
}

void close_shared(const gpumem_gsan_shared_t *shared)
{
    CHECK_OK(close(shared->real.fd));
    CHECK_OK(close(shared->shadow.fd));
}

const char kernel_source[] = ".version 7.0\n"
                             ".target sm_75\n"
                             ".address_size 64\n"
                             ".visible .entry store_seven(.param .u64 target)\n"
                             "{\n"
                             "    .reg .u64 %address;\n"
                             "    ld.param.u64 %address, [target];\n"
                             "    st.global.u32 [%address], 7;\n"
                             "    ret;\n"
                             "}\n";

gpumem_kernel_t load_kernel(int shared, int device)
{
    gpumem_kernel_t kernel;
    size_t size = strlen(kernel_source);
    CHECK_OK(gpumem_kernel_load("store_seven", kernel_source, size, shared, device, &kernel));
    return kernel;
}
