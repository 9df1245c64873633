/* Divides 1 MiB of offsets, and frees a part of a range. */
#include "check.h"

#include <gpumem/space.h>

int main(void)
{
    gpumem_space_t *space;
    int64_t table, ring, flags;
    OK(gpumem_space_create(&space, 1 << 20));
    OK(gpumem_space_alloc(space, 100, 1, &table));    /* 0 */
    OK(gpumem_space_alloc(space, 8192, 4096, &ring)); /* 4096 */
    OK(gpumem_space_free(space, table + 64, 36));     /* shrinks the table */
    OK(gpumem_space_alloc(space, 1024, 64, &flags));  /* 64, reaching into the padding */
    gpumem_space_destroy(space);

    printf("table at %ld, ring at %ld, flags at %ld\n", (long)table, (long)ring, (long)flags);
    return !(table == 0 && ring == 4096 && flags == 64);
}
