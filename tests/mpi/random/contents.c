#include "contents.h"

#include "choices.h"

#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#define MARGIN (4 * KIB)
/* Each pattern starts at another of this many places in one stretch of noise. */
#define PATTERNS MIB
#define NOISE_SIZE (LARGEST_MESSAGE + 2 * MARGIN + PATTERNS)

static unsigned char *noise, *found;

void start_contents(void)
{
    uint64_t *words = malloc(NOISE_SIZE);
    found = malloc(NOISE_SIZE);
    MUST(words == NULL || found == NULL);
    for (size_t i = 0; i < NOISE_SIZE / sizeof *words; i++) {
        words[i] = scramble(i);
    }
    noise = (unsigned char *)words;
}

pattern_t new_pattern(void)
{
    return noise + below(PATTERNS);
}

static void copy(enum kind kind, void *to, const void *from, size_t size)
{
    if (kind == HOST || kind == PINNED || kind == MANAGED) {
        memcpy(to, from, size);
        return;
    }
    MUST(cudaMemcpy(to, from, size, cudaMemcpyDefault));
    /* A copy from pageable memory may return before the bytes have landed. */
    MUST(cudaStreamSynchronize(NULL));
}

void fill_span(struct span span, pattern_t pattern)
{
    if (rank == span.place->owner) {
        copy(span.place->shape.kind, span.place->base + span.offset, pattern, span.size);
    }
}

struct span add_margins(struct span span)
{
    size_t segment = span.place->shape.segment_size, end = span.offset + span.size;
    size_t before = MIN(MARGIN, span.offset % segment);
    size_t after = MIN(MARGIN, (segment - end % segment) % segment);
    return (struct span){span.place, span.offset - before, before + span.size + after};
}

struct landing prepare_landing(struct span span)
{
    struct landing landing = {span, add_margins(span), new_pattern()};
    fill_span(landing.with_margins, landing.before);
    return landing;
}

/* Compares `size` of the bytes that were found, from `start`. */
static void expect(const struct landing *landing, const char *part, size_t start, size_t size,
                   pattern_t expected)
{
    if (memcmp(found + start, expected, size) == 0) {
        return;
    }
    size_t first = 0, end = size;
    while (found[start + first] == expected[first]) {
        first++;
    }
    while (found[start + end - 1] == expected[end - 1]) {
        end--;
    }
    bool is_unwritten =
        memcmp(found + start + first, landing->before + start + first, end - first) == 0;
    fail("wrong data: bytes %zu to %zu of the %zu %s%s", first, end - 1, size, part,
         is_unwritten ? " were never written" : "");
}

void check_landing(const struct landing *landing, pattern_t pattern)
{
    struct span whole = landing->with_margins;
    if (rank != whole.place->owner) {
        return;
    }
    size_t start = landing->span.offset - whole.offset, end = start + landing->span.size;
    copy(whole.place->shape.kind, found, whole.place->base + whole.offset, whole.size);
    expect(landing, "in the message", start, landing->span.size, pattern);
    expect(landing, "before the message", 0, start, landing->before);
    expect(landing, "after the message", end, whole.size - end, landing->before + end);
}
