// PyTorch's caching allocators, called from C++ so that Python's cost is left out.
#include <ATen/core/CachingHostAllocator.h>
#include <c10/cuda/CUDACachingAllocator.h>

#include "peer.h"

namespace caching = c10::cuda::CUDACachingAllocator;

[[maybe_unused]] static const bool initialised = (caching::init(c10::cuda::device_count()), true);

int peer_alloc(void **pointer, size_t size)
{
    *pointer = caching::raw_alloc(size);
    return 0;
}

int peer_free(void *pointer, size_t)
{
    caching::raw_delete(pointer);
    return 0;
}

int peer_pinned_pair(size_t size)
{
    static at::HostAllocator *allocator = at::getHostAllocator(at::kCUDA);
    return allocator->allocate(size).get() == nullptr;
}
