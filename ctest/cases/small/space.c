/* The range allocator. The Rust tests compare it with a model. */
#include "small.h"

static gpumem_space_t *space;

static int64_t take(int64_t size, int64_t alignment)
{
    int64_t offset;
    CHECK_OK(gpumem_space_alloc(space, size, alignment, &offset));
    return offset;
}

TEST(space_is_first_fit_with_partial_frees_and_needs_no_gpu, .modes = INTERCEPT_ON,
     .env = {"CUDA_VISIBLE_DEVICES="})
{
    CHECK_OK(gpumem_space_create(&space, 1000));
    CHECK_EQ(take(100, 1), 0);
    CHECK_EQ(take(200, 1), 100);
    CHECK_EQ(take(300, 1), 300);

    doing("the first hole that fits, not the best");
    CHECK_OK(gpumem_space_free(space, 50, 100));
    CHECK_OK(gpumem_space_free(space, 400, 10));
    CHECK_EQ(take(10, 1), 50);
    CHECK_EQ(take(91, 1), 600);

    doing("merging on both sides");
    CHECK_OK(gpumem_space_free(space, 150, 250));
    CHECK_EQ(take(350, 1), 60);

    doing("padding stays free");
    CHECK_EQ(take(8, 256), 768);
    CHECK_EQ(take(77, 1), 691);
    CHECK_EQ(take(224, 1), 776);
    CHECK_OK(gpumem_space_free(space, 0, 1000));
    CHECK_EQ(take(1000, 512), 0);
    gpumem_space_destroy(space);
}

TEST(space_refuses_bad_input_and_stays_as_it_was, .modes = INTERCEPT_ON)
{
    int64_t offset = -7;
    CHECK_INVALID(gpumem_space_create(NULL, 1), "space is NULL");
    CHECK_INVALID(gpumem_space_create(&space, 0), "limit 0");
    CHECK_INVALID(gpumem_space_create(&space, INT64_MIN), "not positive");
    CHECK_OK(gpumem_space_create(&space, INT64_MAX));
    CHECK_INVALID(gpumem_space_free(space, 0, 1), "not allocated");
    CHECK_EQ(take(30, 1), 0);
    CHECK_OK(gpumem_space_free(space, 10, 10));

    CHECK_INVALID(gpumem_space_alloc(NULL, 1, 1, &offset), "space is NULL");
    CHECK_INVALID(gpumem_space_alloc(space, 1, 1, NULL), "offset is NULL");
    CHECK_INVALID(gpumem_space_alloc(space, 0, 1, &offset), "size 0");
    CHECK_INVALID(gpumem_space_alloc(space, -1, 1, &offset), "size -1");
    CHECK_INVALID(gpumem_space_alloc(space, 1, 0, &offset), "alignment 0");
    CHECK_INVALID(gpumem_space_alloc(space, 1, INT64_MIN, &offset), "alignment -");
    CHECK_INVALID(gpumem_space_alloc(space, 1, 24, &offset), "power of two");
    CHECK_NO_ROOM(gpumem_space_alloc(space, INT64_MAX, 1, &offset), "no room");
    CHECK_NO_ROOM(gpumem_space_alloc(space, 1LL << 62, 1LL << 62, &offset), "no room");
    CHECK_EQ(offset, -7);

    CHECK_INVALID(gpumem_space_free(NULL, 0, 1), "space is NULL");
    CHECK_INVALID(gpumem_space_free(space, -1, 2), "negative");
    CHECK_INVALID(gpumem_space_free(space, 0, 0), "size 0");
    CHECK_INVALID(gpumem_space_free(space, 5, -5), "size -5");
    CHECK_INVALID(gpumem_space_free(space, INT64_MAX, INT64_MAX), "beyond the limit");
    CHECK_INVALID(gpumem_space_free(space, 0, 11), "not allocated");
    CHECK_INVALID(gpumem_space_free(space, 19, 2), "not allocated");
    CHECK_INVALID(gpumem_space_free(space, 0, 30), "not allocated");

    CHECK_EQ(take(10, 1), 10);
    CHECK_EQ(take(INT64_MAX - 30, 1), 30);
    CHECK_OK(gpumem_space_free(space, 0, INT64_MAX));
    gpumem_space_destroy(space);
    gpumem_space_destroy(NULL);
}

enum { THREADS = 4, EACH = 5000 };
static _Atomic int owners[THREADS * EACH];

static void take_and_give_back(int thread)
{
    int64_t offsets[EACH];
    for (int i = 0; i < EACH; i++) {
        offsets[i] = take(1, 1);
        CHECK_EQ(owners[offsets[i]]++, 0);
    }
    for (int step = 0; step < EACH; step++) {
        int64_t offset = offsets[(step * 7 + thread) % EACH];
        owners[offset]--;
        CHECK_OK(gpumem_space_free(space, offset, 1));
    }
}

TEST(space_is_shared_by_threads, .modes = INTERCEPT_ON)
{
    CHECK_OK(gpumem_space_create(&space, THREADS * EACH));
    run_threads(THREADS, take_and_give_back);
    CHECK_EQ(take(THREADS * EACH, 1), 0);
    gpumem_space_destroy(space);
}
