/* Scenes on a full device. Each line is true of the driver's pool, and so ends in 1. */
#include "transcript.h"

#include <dlfcn.h>
#include <unistd.h>

/* The scenes leave this much of the device to themselves, and count in hundredths of it. */
#define ROOM (6400 * MIB)
#define PART (ROOM / 100)
/* The driver's pool takes and returns memory in these steps. */
#define GRANULE (32 * MIB)

static CUstream stream;
static CUstream other;
static size_t capacity;

static void start_scene(void)
{
    CUdeviceptr rest;
    size_t available;
    stream = new_stream(CU_STREAM_NON_BLOCKING);
    other = new_stream(CU_STREAM_NON_BLOCKING);
    REQUIRE(cuMemFreeAsync(allocate(KIB, stream), stream));
    REQUIRE(cuCtxSynchronize());
    set_threshold(default_pool, UINT64_MAX);
    REQUIRE(cuMemGetInfo(&available, &capacity));
    REQUIRE(cuMemAlloc(&rest, available - ROOM));
}

static void empty_pool(void)
{
    let_go();
    REQUIRE(cuCtxSynchronize());
    REQUIRE(cuMemPoolTrimTo(default_pool, 0));
}

/* Any other error ends the scene. */
static bool had_room(CUresult code)
{
    REQUIRE(code == CUDA_ERROR_OUT_OF_MEMORY ? CUDA_SUCCESS : code);
    return code == CUDA_SUCCESS;
}

/* The block is freed again. */
static bool fits(size_t size, CUstream on)
{
    CUdeviceptr ptr;
    if (!had_room(cuMemAllocAsync(&ptr, size, on))) {
        return false;
    }
    REQUIRE(cuMemFreeAsync(ptr, on));
    return true;
}

static void use_once(size_t size)
{
    REQUIRE(cuMemFreeAsync(allocate(size, stream), stream));
}

static bool fits_outside_pool(size_t size)
{
    CUdeviceptr ptr;
    if (!had_room(cuMemAlloc(&ptr, size))) {
        return false;
    }
    REQUIRE(cuMemFreeAsync(ptr, other));
    REQUIRE(cuStreamSynchronize(other));
    return true;
}

static void sleep_for(void *microseconds)
{
    usleep((useconds_t)(uintptr_t)microseconds);
}

static void work_a_while(CUstream on)
{
    REQUIRE(cuLaunchHostFunc(on, sleep_for, (void *)300000));
}

static void allocate_each(CUdeviceptr *blocks, size_t count, size_t size)
{
    for (size_t i = 0; i < count; i++) {
        blocks[i] = allocate(size, stream);
    }
}

static void free_each(const CUdeviceptr *blocks, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        REQUIRE(cuMemFreeAsync(blocks[i], stream));
    }
}

void other_streams_memory(void)
{
    uint32_t *seen = host_words(2);
    start_scene();
    CUdeviceptr ptr = allocate(70 * PART, stream);
    REQUIRE(cuMemsetD32Async(ptr, 1, 1, stream));
    hold(stream);
    REQUIRE(cuMemcpyDtoHAsync(&seen[0], ptr, 4, stream));
    REQUIRE(cuMemFreeAsync(ptr, stream));
    /* Only by waiting for the first stream can the second have this. */
    ptr = allocate(70 * PART, other);
    REQUIRE(cuMemsetD32Async(ptr, 2, 1, other));
    SHOW(!fits(70 * PART, other));
    let_go();
    REQUIRE(cuMemcpyDtoHAsync(&seen[1], ptr, 4, other));
    REQUIRE(cuStreamSynchronize(other));
    SHOW(seen[0] == 1 && seen[1] == 2);
    REQUIRE(cuMemFreeAsync(ptr, other));
    SHOW(fits(90 * PART, other));
    REQUIRE(cuCtxSynchronize());
    SHOW(fits_outside_pool(70 * PART));
}

/* gpumem may lose 1/128 of the device more than the driver, which loses two granules to each block. */
static size_t must_fit_beside(size_t blocks, size_t bytes)
{
    size_t lost = bytes + (2 * blocks + 2) * GRANULE + capacity / 128;
    return lost < ROOM ? ROOM - lost : 0;
}

static void keep_small_blocks_after_large_ones(size_t count, size_t large, size_t small)
{
    CUdeviceptr blocks[8], kept[8];
    allocate_each(blocks, count, large);
    for (size_t i = 0; i < count; i++) {
        REQUIRE(cuMemFreeAsync(blocks[i], stream));
        kept[i] = allocate(small, stream);
        /* The next small block cannot join this one. */
        blocks[i] = allocate(large - small, stream);
    }
    free_each(blocks, count);
    REQUIRE(cuStreamSynchronize(stream));
    SHOW(fits(must_fit_beside(count, count * small), stream));
    REQUIRE(cuStreamSynchronize(stream));
    SHOW(fits_outside_pool(must_fit_beside(count, count * small)));
    free_each(kept, count);
    empty_pool();
}

static void fill_after_another_size(size_t earlier, size_t size, size_t lost)
{
    static CUdeviceptr blocks[ROOM / (16 * MIB)];
    size_t count = 0;
    allocate_each(blocks, 90 * PART / earlier, earlier);
    free_each(blocks, 90 * PART / earlier);
    REQUIRE(cuStreamSynchronize(stream));
    while (had_room(cuMemAllocAsync(&blocks[count], size, stream))) {
        count++;
    }
    SHOW(count * size >= must_fit_beside(1, lost));
    free_each(blocks, count);
    empty_pool();
}

void survivors(void)
{
    start_scene();
    keep_small_blocks_after_large_ones(1, 45 * PART, 17 * PART);
    keep_small_blocks_after_large_ones(6, 8 * PART, 4 * MIB);
    fill_after_another_size(64 * MIB, 34 * MIB, 0);
    fill_after_another_size(32 * MIB, 18 * MIB, 0);
    /* Each of gpumem's blocks has a last page that this size leaves almost unused. The simulator's
     * pool loses that page too. */
    bool is_simulated = dlsym(RTLD_DEFAULT, "gpumem_sim_hold") != NULL;
    fill_after_another_size(64 * MIB, 16 * MIB + KIB, is_simulated ? ROOM / 9 : 0);
}

void held_work(void)
{
    start_scene();
    use_once(90 * PART);
    hold(stream);
    use_once(90 * PART);
    SHOW(fits(20 * PART, stream));
    SHOW(!fits(97 * PART, stream));
    SHOW(!fits(97 * PART, other));
    SHOW(!fits_outside_pool(50 * PART));
    empty_pool();

    /* This stream has reached its free, though the device as a whole never comes to rest. */
    stream = new_stream(CU_STREAM_NON_BLOCKING);
    CUdeviceptr block = allocate(PART, stream);
    hold(other);
    REQUIRE(cuMemFreeAsync(block, stream));
    SHOW(fits(ROOM - GRANULE, new_stream(CU_STREAM_NON_BLOCKING)));
    let_go();
}

static bool joins_blocks_freed_after(void (*work)(CUstream), CUstream asker)
{
    CUdeviceptr blocks[16];
    allocate_each(blocks, 16, 5 * PART);
    work(stream);
    free_each(blocks, 16);
    bool is_joined = fits(70 * PART, asker);
    empty_pool();
    return is_joined;
}

void running_work(void)
{
    start_scene();
    SHOW(joins_blocks_freed_after(work_a_while, stream));
    SHOW(joins_blocks_freed_after(work_a_while, other));

    /* The driver serves the second block from the first, and gpumem from another allocation. */
    work_a_while(stream);
    use_once(45 * PART);
    use_once(30 * PART);
    SHOW(fits_outside_pool(50 * PART));
}

void endless_work(void)
{
    start_scene();
    SHOW(joins_blocks_freed_after(hold, stream));
}

/* The freed blocks fill the device, and their work does not end until all requests are served. */
void changing_sizes_under_held_work(void)
{
    size_t refused = 0;
    start_scene();
    hold(stream);
    for (size_t size = 30 * PART; size > PART; size -= PART / 16) {
        refused += !fits(size, stream);
    }
    SHOW(refused == 0);
    let_go();
}

/* Blocks of all sizes come and go, and now and then one takes all that they leave. */
void random_sizes(unsigned long seed, long fills, long steps_between_fills, bool is_host_ahead)
{
    enum { SLOTS = 8 };
    CUdeviceptr blocks[SLOTS];
    size_t sizes[SLOTS] = {0}, count = 0, bytes = 0, refused = 0;
    start_scene();
    seed_choices(seed);
    for (long step = 1; step <= fills * steps_between_fills; step++) {
        size_t slot = below(SLOTS), size = 1 + below((16 * PART) >> below(12));
        if (is_host_ahead) {
            REQUIRE(cuLaunchHostFunc(stream, sleep_for, (void *)100));
        }
        if (sizes[slot] > 0) {
            REQUIRE(cuMemFreeAsync(blocks[slot], stream));
            count--, bytes -= sizes[slot], sizes[slot] = 0;
        } else if (size <= must_fit_beside(count, bytes)) {
            blocks[slot] = allocate(size, stream);
            count++, bytes += size, sizes[slot] = size;
        }
        if (step % steps_between_fills == 0 && (size = must_fit_beside(count, bytes)) > 0) {
            /* The driver too cannot move memory that work may still use. */
            REQUIRE(is_host_ahead ? cuStreamSynchronize(stream) : CUDA_SUCCESS);
            refused += !fits(size, stream);
        }
    }
    SHOW(refused == 0);
}
