// CUB's CachingDeviceAllocator, with bins wide enough to cache every size that is measured.
#include <cuda_runtime.h>

#include <cub/util_allocator.cuh>

#include "peer.h"

using Allocator = cub::CachingDeviceAllocator;

static Allocator allocator(2, 9, 30, Allocator::INVALID_SIZE, true);

int peer_alloc(void **pointer, size_t size)
{
    return allocator.DeviceAllocate(pointer, size);
}

int peer_free(void *pointer, size_t)
{
    return allocator.DeviceFree(pointer);
}
