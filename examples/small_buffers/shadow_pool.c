/* Builds a linked list on the device, and walks it on the host without a copy back. */
#include "check.h"

#include <cuda_runtime_api.h>
#include <gpumem/shadow_pool.h>

struct node {
    struct node *next; /* a device pointer */
    int value;
};

int main(void)
{
    cudaStream_t stream;
    gpumem_shadow_pool_t *pool;
    OK(cudaStreamCreate(&stream));
    OK(gpumem_shadow_pool_create(&pool));

    void *head = NULL, *device, *host;
    for (int value = 1; value <= 3; value++) {
        OK(gpumem_shadow_pool_alloc(pool, sizeof(struct node), &device, &host, stream));
        *(struct node *)host = (struct node){head, value};
        OK(cudaMemcpyAsync(device, host, sizeof(struct node), cudaMemcpyHostToDevice, stream));
        head = device;
    }

    int sum = 0;
    for (device = head; device != NULL; device = ((struct node *)host)->next) {
        OK(gpumem_shadow_pool_to_host(pool, device, &host));
        sum += ((struct node *)host)->value;
    }
    OK(gpumem_shadow_pool_destroy(pool));

    printf("the list's sum is %d\n", sum);
    OK(cudaStreamDestroy(stream));
    return sum != 6;
}
