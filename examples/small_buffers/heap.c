/* Reaches a buffer through the heap's one IPC handle. One process plays both ranks here. */
#include "check.h"

#include <cuda_runtime_api.h>
#include <gpumem/heap.h>

int main(void)
{
    gpumem_heap_t *heap;
    gpumem_heap_info_t info;
    gpumem_ipc_handle_t handle;
    void *flags, *inbox;
    OK(gpumem_heap_create(&heap, 4 << 20));
    OK(gpumem_heap_alloc(heap, 64, 0, &flags));
    OK(gpumem_heap_alloc(heap, 4096, 0, &inbox));
    OK(gpumem_heap_get_info(heap, &info));
    OK(gpumem_ipc_export(info.base, &handle));

    /* A rank that made the same calls, and was sent the handle, finds the inbox by a sum. */
    void *peer_base;
    size_t offset;
    OK(gpumem_ipc_map(&handle, 0, 0, &peer_base, NULL));
    OK(gpumem_heap_offset(heap, inbox, &offset));
    OK(cudaMemcpy((char *)peer_base + offset, "hello", 6, cudaMemcpyHostToDevice));

    char text[6];
    OK(cudaMemcpy(text, inbox, sizeof text, cudaMemcpyDeviceToHost));
    printf("offset %zu holds \"%s\"\n", offset, text);
    OK(gpumem_ipc_unmap(peer_base));
    OK(gpumem_heap_destroy(heap));
    return text[0] != 'h';
}
