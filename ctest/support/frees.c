/* A free hook that notes what it sees. */
#include "support.h"

static _Atomic int seen_count;
static void *_Atomic seen_base;
static _Atomic size_t seen_size;

static void note_free(void *base, size_t size, void *user)
{
    CHECK_EQ(user, &seen_count);
    seen_base = base;
    seen_size = size;
    seen_count++;
}

uint64_t record_frees(unsigned flags)
{
    uint64_t id;
    CHECK_OK(gpumem_free_hook_add(note_free, &seen_count, flags, &id));
    return id;
}

void check_freed_at(const char *file, int line, const void *base, size_t size)
{
    int expected = base != NULL;
    if (seen_count != expected || seen_base != base || seen_size != size) {
        fail_at(file, line, "expected %d frees (%p + %zu), saw %d (the last %p + %zu)", expected,
                base, size, seen_count, seen_base, seen_size);
    }
    seen_count = 0;
    seen_base = NULL;
    seen_size = 0;
}
