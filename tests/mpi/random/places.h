/* The buffers and ranges of all ranks. Each function changes the account on every rank, and the
 * memory on its owner. */
#ifndef RANDOM_PLACES_H
#define RANDOM_PLACES_H

#include "../buffers.h"

#define LARGEST_MESSAGE (36 * MIB)

/* Bit N stands for segment N. */
typedef uint64_t segments_t;

/* Memory that is not mapped by hand counts as one segment. */
struct shape {
    enum kind kind;
    size_t segment_size;
    int capacity;
    segments_t mapped;
    /* The half of the range that a second reservation is to add, or none. */
    segments_t unreserved;
};

struct place {
    int owner;
    int number;
    struct shape first_shape, shape;
    /* Only the owner knows these two. */
    char *base;
    int reservations;
};

struct span {
    struct place *place;
    size_t offset, size;
};

bool is_mapped_by_hand(enum kind kind);
/* Gives `count` segments, from the one numbered `first`. */
segments_t segments_from(size_t first, size_t count);
segments_t segments_of(struct span span);
/* Gives the mapped segments around one of them, as far as they touch. */
struct span run_around(struct place *place, int segment);
int any_segment(segments_t segments);

struct shape any_shape(void);
void allocate_place(struct place *place, struct shape shape);
void free_place(struct place *place);

void map_segments(struct place *place, segments_t segments);
void unmap_segments(struct place *place, segments_t segments);
/* Reserves the other half of the range, by a hint. */
void add_reservation(struct place *place);

#endif
