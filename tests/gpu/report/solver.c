/* Leaks beside a communicator. A comment marks each line that the report must name. */
#include <stdio.h>
#include <stdlib.h>

#include <cuda_runtime_api.h>
#include <nccl.h>

#define OK(call) ((call) == 0 ? (void)0 : (fprintf(stderr, "%s failed\n", #call), exit(1)))

int main(void)
{
    void *scratch, *result;
#ifdef WITH_NCCL
    ncclComm_t communicator;
    OK(ncclCommInitAll(&communicator, 1, NULL)); /* NCCL */
#endif
    for (int step = 0; step < 20; step++) {
        OK(cudaMalloc(&scratch, 1 << 20));
        OK(cudaMalloc(&result, 64 << 20)); /* leaks */
        OK(cudaFree(scratch));
    }
    return 0;
}
