/* A tool that wraps one of the loader's searches, as GPU virtualisers and overlays do. It calls dlopen, and
 * RTLD_NEXT then searches from this library. */
#include <dlfcn.h>

#ifdef __aarch64__
#define OLDEST_VERSION "GLIBC_2.17"
#else
#define OLDEST_VERSION "GLIBC_2.2.5"
#endif

/* Each result is volatile, since a tail call would leave the caller's return address in place. */
#ifdef WRAPS_DLVSYM
void *dlvsym(void *handle, const char *name, const char *version)
{
    __typeof__(dlvsym) *real = dlsym(dlopen("libdl.so.2", RTLD_LAZY), "dlvsym");
    void *volatile found = real(handle, name, version);
    return found;
}
#else
void *dlsym(void *handle, const char *name)
{
    __typeof__(dlsym) *real = dlvsym(dlopen("libdl.so.2", RTLD_LAZY), "dlsym", OLDEST_VERSION);
    void *volatile found = real(handle, name);
    return found;
}
#endif
