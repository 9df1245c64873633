#include "places.h"

#include "choices.h"

#include <cuda.h>

enum { ARENA_CAPACITY = 32, MOST_TRIES = 64, MOST_HOLES = 512 };

bool is_mapped_by_hand(enum kind kind)
{
    return kind == VMM || kind == UNTYPED;
}

segments_t segments_from(size_t first, size_t count)
{
    return (((segments_t)1 << count) - 1) << first;
}

static bool holds(segments_t segments, int segment)
{
    return segments >> segment & 1;
}

segments_t segments_of(struct span span)
{
    size_t size = span.place->shape.segment_size;
    size_t first = span.offset / size, last = (span.offset + span.size - 1) / size;
    return segments_from(first, last - first + 1);
}

struct span run_around(struct place *place, int segment)
{
    const struct shape *shape = &place->shape;
    int first = segment, end = segment + 1;
    while (first > 0 && holds(shape->mapped, first - 1)) {
        first--;
    }
    while (holds(shape->mapped, end)) {
        end++;
    }
    return (struct span){place, first * shape->segment_size, (end - first) * shape->segment_size};
}

int any_segment(segments_t segments)
{
    for (size_t skipped = below(__builtin_popcountll(segments)); skipped > 0; skipped--) {
        segments &= segments - 1;
    }
    return __builtin_ctzll(segments);
}

static size_t any_buffer_size(void)
{
    switch (below(8)) {
    case 0:
        return between(1, 4 * KIB);
    case 1:
    case 2:
        /* Buffers of this size share a page with others. */
        return between(32 * KIB, MIB);
    case 3:
    case 4:
        return between(MIB, 6 * MIB);
    case 5:
        return one_in(2) ? LARGEST_MESSAGE : 4 * MIB;
    default:
        return between(1, 3) * SEGMENT;
    }
}

static struct shape any_range(enum kind kind)
{
    struct shape shape = {kind, one_in(4) ? 2 * SEGMENT : SEGMENT, 1, 1, 0};
    size_t choice = below(8);
    if (choice == 0) {
        shape.segment_size = between(1, 3) * SEGMENT;
    } else if (choice == 1) {
        shape.segment_size = SEGMENT;
        shape.capacity = ARENA_CAPACITY;
        shape.mapped = segments_from(0, between(17, 24));
    } else if (choice <= 4 && has_feature(HINTS) && has_feature(CHANGES)) {
        size_t half = between(1, 2);
        shape.capacity = 2 * half;
        shape.mapped = segments_from(one_in(4) ? half : 0, half);
        shape.unreserved = segments_from(0, shape.capacity) & ~shape.mapped;
    } else {
        shape.capacity = between(3, 8);
        shape.mapped = segments_from(0, between(1, 3));
    }
    return shape;
}

struct shape any_shape(void)
{
    enum kind kind = any_kind();
    return is_mapped_by_hand(kind) ? any_range(kind)
                                   : (struct shape){kind, any_buffer_size(), 1, 1, 0};
}

static size_t size_of(const struct place *place)
{
    return place->shape.capacity * place->shape.segment_size;
}

static char *address_of(const struct place *place, int segment)
{
    return place->base + segment * place->shape.segment_size;
}

static char *reserve(size_t size, char *hint)
{
    CUdeviceptr start;
    MUST(cuMemAddressReserve(&start, size, 0, (CUdeviceptr)hint, 0));
    return (char *)start;
}

static void unreserve(char *start, size_t size)
{
    MUST(cuMemAddressFree((CUdeviceptr)start, size));
}

/* Gives the lower of two reservations that touch, though neither had a hint. One of them only keeps
 * its addresses free, so that the hint for them is followed whatever the rank allocates first. */
static char *reserve_pair(size_t half)
{
    char *tried[MOST_TRIES], *lower = NULL;
    int count = 0;
    while (lower == NULL && count < MOST_TRIES) {
        char *newest = tried[count++] = reserve(half, NULL);
        for (int i = 0; i < count; i++) {
            lower = tried[i] + half == newest   ? tried[i]
                    : newest + half == tried[i] ? newest
                                                : lower;
        }
    }
    if (lower == NULL) {
        fail("no two of %d reservations touch", count);
    }
    for (int i = 0; i < count; i++) {
        if (tried[i] != lower && tried[i] != lower + half) {
            unreserve(tried[i], half);
        }
    }
    return lower;
}

/* Without gpumem, ncclMemAlloc is NCCL's own. Without NCCL too, this gives VMM. */
static enum kind allocator_of(enum kind kind)
{
    if (kind != NCCL || on_gpumem()) {
        return kind;
    }
    return kind_is_available(STOCK_NCCL) ? STOCK_NCCL : VMM;
}

static size_t whole_pages(size_t size)
{
    return (size + SEGMENT - 1) / SEGMENT * SEGMENT;
}

/* In place of ncclMemAlloc, it maps what NCCL would: one segment that fills its reservation. */
static char *allocate_buffer(enum kind kind, size_t size)
{
    if (allocator_of(kind) != VMM) {
        return buffer_new(allocator_of(kind), size).ptr;
    }
    char *start = reserve(whole_pages(size), NULL);
    map_memory(start, whole_pages(size), VMM);
    return start;
}

void allocate_place(struct place *place, struct shape shape)
{
    place->first_shape = place->shape = shape;
    if (rank != place->owner) {
        return;
    }
    if (!is_mapped_by_hand(shape.kind)) {
        place->base = allocate_buffer(shape.kind, size_of(place));
        return;
    }
    place->reservations = shape.unreserved ? 2 : 1;
    place->base =
        shape.unreserved ? reserve_pair(size_of(place) / 2) : reserve(size_of(place), NULL);
    map_segments(place, shape.mapped);
}

void free_place(struct place *place)
{
    if (rank != place->owner) {
        return;
    }
    if (!is_mapped_by_hand(place->shape.kind)) {
        buffer_free((struct buffer){allocator_of(place->shape.kind), place->base, size_of(place)});
        return;
    }
    unmap_segments(place, place->shape.mapped);
    size_t size = size_of(place) / place->reservations;
    for (int i = 0; i < place->reservations; i++) {
        unreserve(place->base + i * size, size);
    }
}

void map_segments(struct place *place, segments_t segments)
{
    place->shape.mapped |= segments;
    for (int i = 0; rank == place->owner && i < place->shape.capacity; i++) {
        if (holds(segments, i)) {
            map_memory(address_of(place, i), place->shape.segment_size, place->shape.kind);
        }
    }
}

/* One call unmaps the segments that touch within a reservation. */
void unmap_segments(struct place *place, segments_t segments)
{
    place->shape.mapped &= ~segments;
    while (rank == place->owner && segments != 0) {
        int first = __builtin_ctzll(segments), end = first + 1;
        while (holds(segments, end) && end % (place->shape.capacity / place->reservations) != 0) {
            end++;
        }
        size_t size = (end - first) * place->shape.segment_size;
        MUST(cuMemUnmap((CUdeviceptr)address_of(place, first), size));
        segments &= ~segments_from(first, end - first);
    }
}

void add_reservation(struct place *place)
{
    int first = __builtin_ctzll(place->shape.unreserved);
    place->shape.unreserved = 0;
    if (rank != place->owner) {
        return;
    }
    char *hint = address_of(place, first);
    unreserve(hint, size_of(place) / 2);
    /* The driver need not follow a hint. Other reservations then fill the holes that it prefers. */
    char *others[MOST_HOLES];
    int count = 0;
    while ((others[count] = reserve(size_of(place) / 2, hint)) != hint) {
        if (++count == MOST_HOLES) {
            fail("a hint for the free addresses at %p gives %p", hint, others[0]);
        }
    }
    while (count > 0) {
        unreserve(others[--count], size_of(place) / 2);
    }
}
