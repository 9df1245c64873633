/* What following an uncached allocation costs. The driver's own time differs between processes by
 * more than that, so both sides run in one: stock is the function behind the driver's entry point. */
#include "bench.h"

#include <dlfcn.h>
#include <string.h>

#include <gpumem/gpumem.h>

enum { STUB_BYTES = 96, CALL_BYTES = 6, JUMP_OFFSET = 12 };

/* It loads gpumem itself, once it has read the stubs that gpumem will change. */
static const struct setup loading_late = {0};

struct calls {
    int (*alloc)(void **, size_t);
    int (*free)(void *);
    size_t size;
};

static struct calls direct;
static struct calls followed;

/* The slot through which a stub calls: see docs/internals/interception.md. */
static void *const *slot_of(const void *entry)
{
    const char *call = NULL;
#ifdef __x86_64__
    const char *jump = (const char *)entry + JUMP_OFFSET;
    call = memcmp(jump, "\xff\x25", 2) == 0 ? jump : memmem(entry, STUB_BYTES, "\xff\x15", 2);
#else
    (void)entry;
#endif
    if (call == NULL) {
        return NULL;
    }
    int32_t displacement;
    memcpy(&displacement, call + 2, sizeof displacement);
    return (void *const *)(call + CALL_BYTES + displacement);
}

static void find_calls(void)
{
    followed = (struct calls){symbol("cuMemAlloc_v2"), symbol("cuMemFree_v2"), 0};
    void *const *alloc_slot = slot_of(followed.alloc);
    void *const *free_slot = slot_of(followed.free);
    if (dlopen("libgpumem.so.1", RTLD_NOW | RTLD_GLOBAL) == NULL) {
        fail("%s", dlerror());
    }
    /* gpumem intercepts only stubs of the known shape, so then the slots are real. */
    if (LOOK_UP(gpumem_is_intercepting)() && alloc_slot != NULL && free_slot != NULL) {
        direct = (struct calls){*alloc_slot, *free_slot, 0};
    }
}

static void pair(void *context)
{
    const struct calls *calls = context;
    void *block;
    OK(calls->alloc(&block, calls->size));
    OK(calls->free(block));
}

static double time_pair(struct calls *calls, size_t size)
{
    if (followed.alloc == NULL) {
        find_calls();
    }
    if (direct.alloc == NULL) {
        return NAN;
    }
    /* A neighbour keeps the page that small buffers share, as in any real program. */
    void *neighbour;
    OK(calls->alloc(&neighbour, 512));
    calls->size = size;
    double time = time_each(pair, calls);
    OK(calls->free(neighbour));
    return time;
}

static double time_direct(size_t size)
{
    return time_pair(&direct, size);
}

static double time_followed(size_t size)
{
    return time_pair(&followed, size);
}

BENCHMARK(tracking, .order = 19, .name = "tracking",
          .title = "uncached cuMemAlloc + cuMemFree, both sides in one process", .unit = "ns",
          .argument_unit = "bytes", .arguments = {64 * KIB, 2 * MIB, 64 * MIB, GIB},
          .subjects = {{"stock", "cuMemAlloc", &loading_late, time_direct},
                       {"gpumem", "cuMemAlloc, tracked", &loading_late, time_followed}})
