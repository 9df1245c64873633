/* The bytes that are written and expected. Only a span's owner touches its memory. */
#ifndef RANDOM_CONTENTS_H
#define RANDOM_CONTENTS_H

#include "places.h"

typedef const unsigned char *pattern_t;

/* A span that is about to be written by the MPI, and what it and its margins hold until then. */
struct landing {
    struct span span, with_margins;
    pattern_t before;
};

void start_contents(void);
pattern_t new_pattern(void);
void fill_span(struct span span, pattern_t pattern);

/* The margins stay within the span's own segments, so that their neighbours can change. */
struct span add_margins(struct span span);
struct landing prepare_landing(struct span span);
/* The span must hold the pattern, and the margins must be untouched. */
void check_landing(const struct landing *landing, pattern_t pattern);

#endif
