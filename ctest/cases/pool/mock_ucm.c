/* Asks what UCX's hook asks before each free, from a library that is named as UCX's is. */
#include <cuda.h>

size_t size_at_free(CUdeviceptr ptr)
{
    CUdeviceptr base;
    size_t size;
    return cuMemGetAddressRange(&base, &size, ptr) == CUDA_SUCCESS && base == ptr ? size : 0;
}
