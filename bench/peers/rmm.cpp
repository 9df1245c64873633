// RMM's pools, on the default stream.
#include <rmm/mr/cuda_memory_resource.hpp>
#include <rmm/mr/managed_memory_resource.hpp>
#include <rmm/mr/pinned_host_memory_resource.hpp>
#include <rmm/mr/pool_memory_resource.hpp>

#include "peer.h"

static auto *pool = new rmm::mr::pool_memory_resource(rmm::mr::cuda_memory_resource{}, 4UL << 30);
static const cuda::stream_ref default_stream{cudaStream_t{}};

int peer_alloc(void **pointer, size_t size)
{
    *pointer = pool->allocate(default_stream, size, rmm::CUDA_ALLOCATION_ALIGNMENT);
    return 0;
}

int peer_free(void *pointer, size_t size)
{
    pool->deallocate(default_stream, pointer, size, rmm::CUDA_ALLOCATION_ALIGNMENT);
    return 0;
}

template <typename Upstream> static int pair(size_t size)
{
    static auto *own = new rmm::mr::pool_memory_resource(Upstream{}, 128UL << 20);
    void *pointer = own->allocate(default_stream, size, rmm::CUDA_ALLOCATION_ALIGNMENT);
    own->deallocate(default_stream, pointer, size, rmm::CUDA_ALLOCATION_ALIGNMENT);
    return 0;
}

int peer_pinned_pair(size_t size)
{
    return pair<rmm::mr::pinned_host_memory_resource>(size);
}

int peer_managed_pair(size_t size)
{
    return pair<rmm::mr::managed_memory_resource>(size);
}
