/* Stands in for the allocator that Triton compiles: its methods call its own exported functions. */
#include <stddef.h>

int live_blocks;

void *gsanMalloc(ptrdiff_t size, int device, void *stream)
{
    live_blocks += size == 5 && device == 6 && stream == &live_blocks;
    return &live_blocks;
}

void gsanFree(void *ptr, ptrdiff_t size, int device, void *stream)
{
    live_blocks -= ptr == &live_blocks && size == 5 && device == 6 && stream == ptr;
}

void PyInit_gsan_allocator(void)
{
}

/* Two decimal digits: the live blocks after an allocation, and after its free. */
int allocate_and_free(void)
{
    void *ptr = gsanMalloc(5, 6, &live_blocks);
    int between = live_blocks;
    gsanFree(ptr, 5, 6, &live_blocks);
    return 10 * between + live_blocks;
}
