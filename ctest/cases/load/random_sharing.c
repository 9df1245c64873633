/* Processes and threads allocate, share, check and free at random. */
#include "support.h"

#include <fcntl.h>
#include <pthread.h>
#include <sys/mman.h>

enum { PROCESSES = 4, THREADS = 8, SLOTS_EACH = 2, SLOTS = PROCESSES * THREADS * SLOTS_EACH };

/* Each buffer has this many checked bytes, at a random offset. */
enum { STAMP_WORDS = 32, STAMP_SIZE = STAMP_WORDS * sizeof(uint64_t) };

struct offer {
    struct buffer buffer;
    size_t offset;
    uint64_t stamp;
    gpumem_ipc_handle_t handle;
};

/* In memory that all the processes share. Each slot has one owning thread. */
static struct board {
    _Atomic long operations;
    struct slot {
        pthread_rwlock_t lock;
        struct offer offer;
        struct offer withdrawn;
    } slots[SLOTS];
} *board;

struct order {
    int process;
    long operations; /* run until the board has counted this many */
    struct usage usage;
    size_t heap;
};

static struct order order;

struct worker {
    uint64_t chance;
    cudaStream_t stream;
    uint64_t *staging;
};

static struct worker workers[THREADS];

static void open_board(void)
{
    int file = open(format_text("%s/board", scratch_dir()), O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    CHECK(file >= 0);
    CHECK_OK(ftruncate(file, sizeof *board));
    board = mmap(NULL, sizeof *board, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    CHECK(board != MAP_FAILED);
    close(file);
}

static void copy(struct worker *worker, void *to, const void *from)
{
    CHECK_OK(cudaMemcpyAsync(to, from, STAMP_SIZE, cudaMemcpyDefault, worker->stream));
    CHECK_OK(cudaStreamSynchronize(worker->stream));
}

static void check_stamp(struct worker *worker, const char *at, uint64_t stamp)
{
    copy(worker, worker->staging, at);
    for (uint64_t i = 0; i < STAMP_WORDS; i++) {
        CHECK_EQ(worker->staging[i], stamp * (i + 1));
    }
    board->operations++;
}

static void withdraw(struct slot *slot)
{
    if (slot->offer.buffer.ptr != NULL) {
        buffer_free(slot->offer.buffer);
        slot->withdrawn = slot->offer;
        slot->offer = (struct offer){0};
        board->operations++;
    }
}

static void replace(struct worker *worker, struct slot *slot)
{
    static const enum kind kinds[] = {NCCL, NCCL, NCCL, NCCL, NCCL, PLAIN, PLAIN, PLAIN, VMM, POOL};
    if (pthread_rwlock_trywrlock(&slot->lock) != 0) {
        return;
    }
    withdraw(slot);
    enum kind kind = kinds[random_below(&worker->chance, COUNT(kinds))];
    size_t largest = kind == POOL ? 64 * KIB : 2 * PAGE;
    size_t stamps = 1 + random_below(&worker->chance, largest / STAMP_SIZE);
    struct offer offer = {.buffer = buffer_new(kind, stamps * STAMP_SIZE)};
    offer.offset = random_below(&worker->chance, stamps) * STAMP_SIZE;
    offer.stamp = 1 + random_below(&worker->chance, UINT32_MAX);
    doing("a new buffer of %s memory", kind_name(kind));
    if (kind == NCCL) {
        check_stamp(worker, offer.buffer.ptr + offer.offset, 0);
    }
    for (uint64_t i = 0; i < STAMP_WORDS; i++) {
        worker->staging[i] = offer.stamp * (i + 1);
    }
    copy(worker, offer.buffer.ptr + offer.offset, worker->staging);
    CHECK_OK(gpumem_ipc_export(offer.buffer.ptr, &offer.handle));
    slot->offer = offer;
    board->operations += 2;
    CHECK_OK(pthread_rwlock_unlock(&slot->lock));
}

static void read_offer(struct worker *worker, const struct offer *offer, bool may_be_freed)
{
    void *base;
    doing("receiving %s memory", kind_name(offer->buffer.kind));
    int status = gpumem_ipc_map(&offer->handle, 0, 0, &base, NULL);
    board->operations++;
    if (status == GPUMEM_ERR_STALE_HANDLE && may_be_freed) {
        return;
    }
    if (status != GPUMEM_SUCCESS) {
        FAIL("the map gave %d: %s", status, gpumem_last_error());
    }
    CHECK_TYPE((char *)base + offer->offset, MPL_GPU_POINTER_DEV, 0);
    check_stamp(worker, (char *)base + offer->offset, offer->stamp);
    CHECK_OK(gpumem_ipc_unmap(base));
    board->operations += 2;
}

static void receive(struct worker *worker, size_t index)
{
    struct slot *slot = &board->slots[index];
    if (pthread_rwlock_tryrdlock(&slot->lock) != 0) {
        sched_yield();
        return;
    }
    struct offer offer = slot->offer;
    struct offer withdrawn = slot->withdrawn;
    /* Another process's block may be freed under its reader, who must still see its own bytes. */
    bool races = offer.buffer.kind == NCCL && (int)index / (SLOTS / PROCESSES) != order.process;
    if (offer.buffer.ptr != NULL && !races) {
        read_offer(worker, &offer, false);
    }
    CHECK_OK(pthread_rwlock_unlock(&slot->lock));
    if (offer.buffer.ptr != NULL && races) {
        read_offer(worker, &offer, true);
    }

    bool free_was_seen = intercept_mode() || withdrawn.buffer.kind <= PLAIN;
    if (withdrawn.buffer.ptr != NULL && free_was_seen && random_below(&worker->chance, 50) == 0) {
        void *base;
        CHECK_EQ(gpumem_ipc_map(&withdrawn.handle, 0, 0, &base, NULL), GPUMEM_ERR_STALE_HANDLE);
        board->operations++;
    }
}

static void work(int thread)
{
    struct worker *worker = &workers[thread];
    struct slot *own = &board->slots[(order.process * THREADS + thread) * SLOTS_EACH];
    CHECK_OK(cudaSetDevice(0));
    for (int i = 0; i < SLOTS_EACH; i++) {
        replace(worker, &own[i]);
    }
    while (board->operations < order.operations) {
        if (random_below(&worker->chance, 100) < 3) {
            replace(worker, &own[random_below(&worker->chance, SLOTS_EACH)]);
        } else {
            receive(worker, random_below(&worker->chance, SLOTS));
        }
    }
    for (int i = 0; i < SLOTS_EACH; i++) {
        CHECK_OK(pthread_rwlock_wrlock(&own[i].lock));
        withdraw(&own[i]);
        CHECK_OK(pthread_rwlock_unlock(&own[i].lock));
    }
}

static void step_prepare(void *state)
{
    order = *(struct order *)state;
    open_board();
    use_device(0);
    for (int thread = 0; thread < THREADS; thread++) {
        workers[thread].chance = random_start((uint64_t)(order.process * THREADS + thread));
        workers[thread].stream = new_stream();
        workers[thread].staging = (uint64_t *)buffer_new(PINNED, STAMP_SIZE).ptr;
    }
}

static void step_work(void *state)
{
    order = *(struct order *)state;
    run_threads(THREADS, work);
}

static void step_measure(void *state)
{
    struct order *result = state;
    result->usage = usage_now();
    result->heap = heap_bytes();
}

static void step_compare(void *state)
{
    const struct order *before = state;
    struct usage usage = before->usage;
    /* The warm-up may not have reached every peer's pool. */
    usage.descriptors += PROCESSES;
    CHECK_NO_LEAKS(usage);
    printf("heap: %zu bytes before, %zu after\n", before->heap, heap_bytes());
    CHECK_LE(heap_bytes(), before->heap + 4 * MIB);
}

static struct peer peers[PROCESSES];
static struct order orders[PROCESSES];

static void on_all(step_fn *step, long operations)
{
    for (int i = 0; i < PROCESSES; i++) {
        orders[i].operations = operations;
        PEER_BEGIN(peers[i], step, &orders[i]);
    }
    for (int i = 0; i < PROCESSES; i++) {
        PEER_WAIT(peers[i], &orders[i]);
    }
}

static void step_free_bytes(void *state)
{
    *(size_t *)state = free_device_bytes();
}

static size_t free_bytes(void)
{
    size_t bytes = 0;
    ON_PEER(peers[0], step_free_bytes, &bytes);
    return bytes;
}

static void load(long operations)
{
    const long warm_up = 4000;
    pthread_rwlockattr_t shared;
    CHECK_OK(pthread_rwlockattr_init(&shared));
    CHECK_OK(pthread_rwlockattr_setpshared(&shared, PTHREAD_PROCESS_SHARED));
    open_board();
    for (size_t i = 0; i < SLOTS; i++) {
        CHECK_OK(pthread_rwlock_init(&board->slots[i].lock, &shared));
    }
    for (int i = 0; i < PROCESSES; i++) {
        peers[i] = peer_start(NULL);
        orders[i].process = i;
    }
    on_all(step_prepare, 0);
    on_all(step_work, warm_up);
    on_all(step_trim, 0);
    on_all(step_measure, 0);
    size_t free_before = free_bytes();

    double started = now();
    on_all(step_work, warm_up + operations);
    printf("%ld operations in %.1f s\n", board->operations - warm_up, now() - started);
    on_all(step_trim, 0);
    on_all(step_compare, 0);
    printf("free device memory: %zu bytes before, %zu after\n", free_before, free_bytes());
    /* The real driver keeps some page tables. */
    WAIT_UNTIL(free_bytes() + (on_simulator() ? 0 : 16 * MIB) >= free_before);
    for (int i = 0; i < PROCESSES; i++) {
        peer_finish(peers[i]);
    }
}

TEST(four_processes_of_eight_threads, .modes = INTERCEPT_ON, .exclusive = true,
     .env = {"GPUMEM_LOG=off"})
{
    load(rounds(20000, 1000000));
}

TEST(four_processes_without_interception, .needs = SIMULATOR, .modes = INTERCEPT_OFF,
     .env = {"GPUMEM_LOG=off"})
{
    load(rounds(20000, 1000000));
}
