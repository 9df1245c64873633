/* With the default settings, the caches keep only what the program asks for again. */
#include "preload.h"

#define BY_DEFAULT(id, ...) TEST(id, .modes = INTERCEPT_ON, ##__VA_ARGS__)

enum { BUFFERS = 12 };

static uint64_t cached_bytes(void)
{
    return stats().cached_bytes + stats().malloc_cached_bytes;
}

static void allocate_and_free(enum kind kind, size_t count, size_t size)
{
    struct buffer buffers[BUFFERS];
    for (size_t i = 0; i < count; i++) {
        buffers[i] = buffer_new(kind, size);
    }
    for (size_t i = 0; i < count; i++) {
        buffer_free(buffers[i]);
    }
}

BY_DEFAULT(nothing_is_kept_until_the_program_allocates_after_a_free)
{
    for (enum kind kind = NCCL; kind <= PLAIN; kind++) {
        doing("%s memory", kind_name(kind));
        allocate_and_free(kind, 2, 4 * MIB);
        CHECK_EQ(cached_bytes(), 0);
        allocate_and_free(kind, BUFFERS, 4 * MIB);
        CHECK_EQ(cached_bytes(), BUFFERS * 4 * MIB);
        wait_until_clean();
        allocate_and_free(kind, 2, 4 * MIB);
        CHECK_EQ(kind == NCCL ? stats().hits : stats().malloc_hits, 2);
        CHECK_OK(gpumem_trim());
        doing("%s memory that is far larger than any before it", kind_name(kind));
        allocate_and_free(kind, 2, 64 * MIB);
        CHECK_EQ(cached_bytes(), 0);
    }
}

CASE(a_request_takes_the_closest_fit_up_to_twice_its_size)
{
    char *blocks[] = {cuda_alloc(8 * MIB), cuda_alloc(12 * MIB), cuda_alloc(40 * MIB)};
    for (size_t i = 0; i < COUNT(blocks); i++) {
        CHECK_OK(cudaFree(blocks[i]));
    }
    CHECK(cuda_alloc(6 * MIB) == blocks[0]);
    CHECK(cuda_alloc(6 * MIB) == blocks[1]);
    CHECK(cuda_alloc(18 * MIB) != blocks[2]);
    CHECK(cuda_alloc(20 * MIB) == blocks[2]);
    CHECK_BOUNDS(blocks[2], blocks[2], 20 * MIB);
}

/* The sizes shrink from level to level and differ in each round, as a multigrid set-up's do. */
BY_DEFAULT(changing_sizes_stay_near_the_programs_own_peak, .needs = SIMULATOR)
{
    char *live[BUFFERS] = {0};
    size_t sizes[BUFFERS] = {0}, used = 0, peak = 0;
    uint64_t random = random_start(0);
    for (int step = 0; step < 1000; step++) {
        size_t slot = random_below(&random, BUFFERS);
        CHECK_OK(cudaFree(live[slot]));
        used -= sizes[slot];
        sizes[slot] = PAGE * (1 + random_below(&random, 128 >> step / 20 % 6));
        live[slot] = cuda_alloc(sizes[slot]);
        used += sizes[slot];
        peak = used > peak ? used : peak;
        gpumem_sim_counts_t held;
        CHECK_OK(SIM(counts)(&held));
        CHECK_LE(held.bytes, peak + (peak / 4 > 32 * MIB ? peak / 4 : 32 * MIB));
        CHECK_LE(stats().malloc_rounding_waste_bytes, 8 * GIB / 256);
    }
    CHECK_LE(stats().malloc_misses, 400);
}

/* A framework empties its own cache long after it last grew. */
BY_DEFAULT(old_evidence_keeps_nothing, .env = {"GPUMEM_CACHE_IDLE=100ms"})
{
    allocate_and_free(PLAIN, 1, 4 * MIB);
    char *long_lived = cuda_alloc(4 * MIB);
    sleep_ms(150);
    CHECK_OK(cudaFree(long_lived));
    CHECK(!driver_holds(long_lived));
}

BY_DEFAULT(no_request_takes_more_of_the_device_than_under_stock, .exclusive = true)
{
    static const size_t sizes[] = {MIB + 1, 2 * MIB + 1, 16 * MIB + 1, 532 * MIB, 600 * MIB};
    allocate_and_free(PLAIN, 1, 8 * MIB);
    for (size_t i = 0; i < COUNT(sizes); i++) {
        for (int round = 0; round < 3; round++) {
            doing("%zu bytes, round %d", sizes[i], round);
            size_t before = free_device_bytes();
            char *ptr = cuda_alloc(sizes[i]);
            CHECK_EQ(before - free_device_bytes(), (sizes[i] + PAGE - 1) / PAGE * PAGE);
            CHECK_OK(cudaFree(ptr));
        }
    }
    CHECK_LE(COUNT(sizes), stats().malloc_hits);
}

CASE(small_blocks_count_for_the_pages_that_they_pin, .needs = SIMULATOR,
     .env = {"GPUMEM_CACHE_MAX=8M"})
{
    char *blocks[256];
    gpumem_sim_counts_t held;
    uint64_t random = random_start(0);
    for (size_t i = 0; i < COUNT(blocks); i++) {
        size_t other = random_below(&random, i + 1);
        blocks[i] = other == i ? NULL : blocks[other];
        blocks[other] = cuda_alloc(256 * KIB);
    }
    for (size_t i = 0; i < COUNT(blocks); i++) {
        CHECK_OK(cudaFree(blocks[i]));
    }
    CHECK_OK(SIM(counts)(&held));
    CHECK_LE(PAGE, held.bytes);
    CHECK_LE(held.bytes, 8 * MIB);
}

CASE(the_caches_share_one_budget, .env = {"GPUMEM_CACHE_MAX=16M"})
{
    allocate_and_free(PLAIN, 4, 4 * MIB);
    CHECK_EQ(cached_bytes(), 16 * MIB);
    allocate_and_free(NCCL, 2, 4 * MIB);
    CHECK_EQ(stats().cached_bytes, 8 * MIB);
    CHECK_EQ(stats().malloc_cached_bytes, 8 * MIB);
}

/* A call that gpumem does not intercept gets no second try, so the memory must be free already. */
CASE(the_caches_are_empty_before_the_device_is_full, .exclusive = true)
{
    use_device(0);
    size_t nearly_all = free_device_bytes() - 512 * MIB;
    char *freed_late = cuda_alloc(256 * MIB);
    cached_block(128 * MIB);
    CHECK_EQ(cached_bytes(), 128 * MIB);
    cuda_alloc(nearly_all);
    CHECK_EQ(cached_bytes(), 0);
    CHECK_OK(cudaFree(freed_late));
    CHECK_EQ(cached_bytes(), 0);
}
