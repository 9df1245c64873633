/* Stands for a library that calls the driver. gpumem knows it by its file's name, or by TEXT. */
#include <stdlib.h>

#if TEXT == 1
const char text[] = "By default, we will cache ipc handle. To manually disable ipc";
#elif TEXT == 2
const char text[] = "By default, we will cache ipc handles using the specialized cache";
#elif TEXT == 3
const char text[] = "%s:%d NCCL WARN ";
#elif TEXT == 4
const char text[] = "cuMemRetainAllocationHandle";
#endif

/* The empty statements keep this library's frame on the stack. */
void call_from_here(void (*step)(void *), void *state)
{
    step(state);
    __asm__ volatile("");
}

/* UCX's own name. */
void ucp_memory_detect_slowpath(void (*step)(void *), void *state)
{
    step(state);
    __asm__ volatile("");
}

const char *read_variable(const char *name)
{
    const char *value = getenv(name);
    __asm__ volatile("");
    return value;
}
