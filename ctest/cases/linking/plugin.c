/* Stands for a Python extension, which brings its runtime in with RTLD_LOCAL. */
#include <cuda_runtime_api.h>

void plugin_free(void *ptr, int *status)
{
    *status = (int)cudaFree(ptr);
}
