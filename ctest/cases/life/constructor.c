/* Runs a function of the case's while the dynamic loader's lock is held. */
#include <stdlib.h>

__attribute__((constructor)) static void construct(void)
{
    const char *address = getenv("SUITE_CONSTRUCTOR");
    ((void (*)(void))strtoull(address, NULL, 16))();
}
