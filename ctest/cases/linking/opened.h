/* gpumem for programs that may not link it. */
#ifndef SUITE_OPENED_H
#define SUITE_OPENED_H

#include "harness.h"

#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <gpumem/gpumem.h>
#include <gpumem/mpl_gpu.h>
#include <gpumem/nccl_mem.h>

static inline void *library_symbol(const char *library, const char *name)
{
    void *handle = dlopen(library, RTLD_LAZY | RTLD_LOCAL);
    void *symbol = handle != NULL ? dlsym(handle, name) : NULL;
    if (symbol == NULL) {
        FAIL("%s", dlerror());
    }
    return symbol;
}

#define FROM(library, name) ((__typeof__(name) *)library_symbol(library, #name))
#define GPUMEM(name) FROM("libgpumem.so.1", name)

static _Thread_local int hook_calls;
static _Thread_local void *hook_argument;

static inline void count_hook_call(void *ptr)
{
    hook_calls++;
    hook_argument = ptr;
}

static inline void start_mpl_with_hook(void)
{
    int count;
    int max_id;
    CHECK_OK(GPUMEM(MPL_gpu_init)(&count, &max_id));
    CHECK_OK(GPUMEM(MPL_gpu_free_hook_register)(count_hook_call));
}

static inline void expect_one_hook_call(void *ptr)
{
    CHECK_EQ(hook_calls, 1);
    CHECK_EQ(hook_argument, ptr);
    hook_calls = 0;
}

static inline int type_of(const void *ptr)
{
    MPL_pointer_attr_t attr;
    CHECK_OK(GPUMEM(MPL_gpu_query_pointer_attr)(ptr, &attr));
    return (int)attr.type;
}

#endif
