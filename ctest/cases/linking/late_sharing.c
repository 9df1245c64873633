/* Both sides of a share open gpumem only after they have made their contexts. */
#include "opened.h"

struct late_share {
    void *ptr;
    gpumem_ipc_handle_t handle;
};

static void step_export(void *state)
{
    struct late_share *share = state;
    CHECK_OK(cudaMalloc(&share->ptr, 64 * KIB));
    CHECK_OK(cudaMemset(share->ptr, 1, 64 * KIB));
    CHECK_OK(GPUMEM(gpumem_ipc_export)(share->ptr, &share->handle));
}

static void step_replace(void *state)
{
    struct late_share *share = state;
    void *next;
    CHECK_OK(cudaFree(share->ptr));
    CHECK_OK(cudaMalloc(&next, 64 * KIB));
    CHECK_NE(next, share->ptr);
}

static bool is_mapped(const void *ptr)
{
    struct cudaPointerAttributes attributes;
    CHECK_OK(cudaPointerGetAttributes(&attributes, ptr));
    return attributes.type == cudaMemoryTypeDevice;
}

TEST(contexts_older_than_gpumem_keep_a_mapping_in_use_and_close_an_idle_one, .modes = INTERCEPT_ON)
{
    struct peer exporter = peer_start(NULL);
    struct late_share used = {0};
    struct late_share idle = {0};
    void *base;
    CHECK_OK(cudaFree(NULL));
    ON_PEER(exporter, step_export, &used);
    ON_PEER(exporter, step_export, &idle);
    CHECK_OK(GPUMEM(gpumem_ipc_map)(&used.handle, 0, 0, &base, NULL));
    ON_PEER(exporter, step_replace, &used);
    CHECK_OK(GPUMEM(gpumem_ipc_unmap)(base));

    CHECK_OK(GPUMEM(gpumem_ipc_map)(&idle.handle, 0, 0, &base, NULL));
    CHECK_OK(GPUMEM(gpumem_ipc_unmap)(base));
    ON_PEER(exporter, step_replace, &idle);
    WAIT_UNTIL(!is_mapped(base));
    peer_finish(exporter);
}
