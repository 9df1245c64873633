/* A tool that wraps dlsym, as GPU virtualisers and overlays do. It calls dlopen, and RTLD_NEXT
 * then searches from this library. */
#include <dlfcn.h>

#ifdef __aarch64__
#define OLDEST_VERSION "GLIBC_2.17"
#else
#define OLDEST_VERSION "GLIBC_2.2.5"
#endif

void *dlsym(void *handle, const char *name)
{
    __typeof__(dlsym) *real = dlvsym(dlopen("libdl.so.2", RTLD_LAZY), "dlsym", OLDEST_VERSION);
    /* A tail call would leave the caller's return address in place. */
    void *volatile found = real(handle, name);
    return found;
}
