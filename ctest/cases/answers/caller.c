/* Stands for a library that calls the driver. gpumem knows it by its file's name and its version. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

#define TEXT_OF(number) #number
#define VERSION(major, minor) TEXT_OF(major) "." TEXT_OF(minor) ".1"

#if defined IS_MPICH
#define MPI_TEXT "MPICH Version:\t" VERSION(MAJOR, MINOR)
#elif defined IS_OPEN_MPI
#define MPI_TEXT "Open MPI v" VERSION(MAJOR, MINOR)
#else
#define MPI_TEXT "Another MPI " VERSION(MAJOR, MINOR)
#endif

const char opal_version_string[] = VERSION(MAJOR, MINOR);

int PMPI_Get_library_version(char *text, int *length)
{
    *length = sprintf(text, "%s", MPI_TEXT);
    return 0;
}

void ucp_get_version(unsigned *major, unsigned *minor, unsigned *release)
{
    *major = MAJOR;
    *minor = MINOR;
    *release = 1;
}

unsigned fi_version(void)
{
    return MAJOR << 16 | MINOR;
}

/* The empty statements keep this library's frame on the stack. */
void call_from_here(void (*step)(void *), void *state)
{
    step(state);
    __asm__ volatile("");
}

int call_driver(int (*function)(uintptr_t, uintptr_t, uintptr_t), const uintptr_t *arguments)
{
    int code = function(arguments[0], arguments[1], arguments[2]);
    __asm__ volatile("");
    return code;
}

struct handle {
    char bytes[64];
};

int open_handle(int (*function)(void *, struct handle, unsigned), void *base, struct handle *handle)
{
    int code = function(base, *handle, 1);
    __asm__ volatile("");
    return code;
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
