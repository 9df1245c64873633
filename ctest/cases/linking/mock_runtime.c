/* Stands for one of several CUDA runtimes in a process, and counts its frees. */
#include <cuda.h>
#include <dlfcn.h>

static int frees;

int mock_runtime_frees(void)
{
    return frees;
}

int cudaRuntimeGetVersion(int *version)
{
    *version = CUDA_VERSION;
    return 0;
}

int cudaMalloc(void **ptr, size_t size)
{
    return (int)cuMemAlloc((CUdeviceptr *)ptr, size);
}

int cudaFree(void *ptr)
{
    /* A real runtime also looks the driver's functions up, so that nothing interposes them. */
    CUresult (*driver_free)(CUdeviceptr) = dlsym(dlopen("libcuda.so.1", RTLD_LAZY), "cuMemFree_v2");
    frees++;
    return (int)driver_free((CUdeviceptr)ptr);
}
