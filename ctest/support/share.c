/* The steps of sharing a buffer between processes. */
#include "support.h"

struct share share_new(enum kind kind, size_t size, uint32_t seed)
{
    struct buffer buffer = buffer_new(kind, size);
    struct share share = {.kind = kind, .size = buffer.size, .seed = seed, .ptr = buffer.ptr};
    write_pattern(share.ptr, share.size, seed);
    CHECK_OK(gpumem_ipc_export(share.ptr, &share.handle));
    return share;
}

struct share made_by(struct peer exporter, enum kind kind, size_t size, uint32_t seed)
{
    struct share share = {.kind = kind, .size = size, .seed = seed};
    ON_PEER(exporter, step_create, &share);
    return share;
}

void step_create(void *state)
{
    struct share *share = state;
    use_device(current_device());
    *share = share_new(share->kind, share->size, share->seed);
}

void step_free(void *state)
{
    struct share *share = state;
    buffer_free((struct buffer){.kind = share->kind, .ptr = share->ptr, .size = share->size});
}

void step_free_and_trim(void *state)
{
    step_free(state);
    step_trim(state);
}

void step_map(void *state)
{
    struct share *share = state;
    void *base = NULL;
    size_t size = 0;
    doing("mapping %s memory with pattern %u", kind_name(share->kind), share->seed);
    CHECK_OK(gpumem_ipc_map(&share->handle, share->device, share->flags, &base, &size));
    CHECK_LE(share->size, size);
    share->mapped = base;
    step_check(share);
}

void step_check(void *state)
{
    struct share *share = state;
    use_device(share->device);
    CHECK_PATTERN(share->mapped, share->size, share->seed);
}

void step_write(void *state)
{
    struct share *share = state;
    use_device(share->device);
    write_pattern(share->mapped, share->size, share->seed);
}

void step_unmap(void *state)
{
    struct share *share = state;
    CHECK_OK(gpumem_ipc_unmap(share->mapped));
}

void step_receive(void *state)
{
    step_map(state);
    step_unmap(state);
}

void step_refused(void *state)
{
    struct share *share = state;
    void *base = NULL;
    doing("mapping %s memory, which must fail", kind_name(share->kind));
    CHECK_EQ(gpumem_ipc_map(&share->handle, share->device, share->flags, &base, NULL),
             share->status);
    CHECK_EQ(base, NULL);
    CHECK(gpumem_last_error()[0] != '\0');
    CHECK_LOGGED("error", gpumem_last_error());
}

void step_stats(void *state)
{
    struct share *share = state;
    share->stats = stats();
}

gpumem_stats_t peer_stats(struct peer peer)
{
    struct share share = {0};
    ON_PEER(peer, step_stats, &share);
    return share.stats;
}

void step_trim(void *state)
{
    (void)state;
    CHECK_OK(gpumem_trim());
}
