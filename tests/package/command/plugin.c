#include <cuda_runtime_api.h>

#ifdef CALLS_BACK
void in_constructor(void);

__attribute__((constructor)) static void construct(void)
{
    in_constructor();
}
#else
int allocate(void)
{
    void *block;
    return cudaMalloc(&block, SIZE) != cudaSuccess; /* in the plugin */
}
#endif
