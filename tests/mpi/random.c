/* A seeded random MPI program, which checks every byte that it receives.
 *
 *   random [--first-seed N] [--seeds N] [--steps N] [--patience SECONDS] [--verbose]
 *          [--without FEATURE_OR_KIND]...
 *
 * It prints "ok seed N" after each seed, and "stopped at seed N, step N" when it fails. A seed
 * takes the same steps alone as among others, given the same number of ranks and the same
 * --without. */
#include "random/choices.h"
#include "random/contents.h"
#include "random/kernels.h"
#include "random/traffic.h"

#include <getopt.h>
#include <gpumem/sim.h>
#include <inttypes.h>
#include <link.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

struct settings {
    uint64_t first_seed, seeds, steps, patience;
    bool is_verbose;
};

/* A rank lets go of a peer's freed memory in the background, so others may use that moment. */
static void keep_others_busy(const struct place *place)
{
    if (has_feature(KERNELS) && one_in(4) && rank != place->owner) {
        run_triggered_kernels();
    }
}

/* The driver may wait for the device to allocate or free any other kind. */
static bool never_waits(enum kind kind)
{
    return is_mapped_by_hand(kind) || kind == ASYNC || kind == HOST;
}

static void begin_allocation_step(const char *verb, const struct place *place, struct shape shape)
{
    begin_step("%s rank %d's place %d as %s: %d x %zu bytes, segments %#" PRIx64, verb,
               place->owner, place->number, kind_names[shape.kind], shape.capacity,
               shape.segment_size, shape.mapped);
}

static bool reallocate(void)
{
    struct place *place = any_place();
    if (busy_segments(place) != 0) {
        return false;
    }
    /* The same shape tends to get the same address. */
    struct shape shape = one_in(2) ? place->first_shape : any_shape();
    begin_allocation_step("free, and allocate", place, shape);
    bool may_wait = !never_waits(place->shape.kind) || !never_waits(shape.kind);
    allow_usual_waits(may_wait && rank == place->owner);
    free_place(place);
    allocate_place(place, shape);
    keep_others_busy(place);
    meet(false);
    return true;
}

static bool change_segments(struct place *place, segments_t unmapped, segments_t mapped)
{
    bool reserves = mapped & place->shape.unreserved;
    bool leaves_none = ((place->shape.mapped & ~unmapped) | mapped) == 0;
    if (!has_feature(CHANGES) || !is_mapped_by_hand(place->shape.kind) || leaves_none ||
        (unmapped | mapped) == 0 || unmapped & busy_segments(place)) {
        return false;
    }
    begin_step("in rank %d's place %d, with segments %#" PRIx64 ",%s unmap %#" PRIx64
               " and map %#" PRIx64,
               place->owner, place->number, place->shape.mapped,
               reserves ? " reserve by a hint," : "", unmapped, mapped);
    allow_usual_waits(false);
    if (reserves) {
        add_reservation(place);
    }
    unmap_segments(place, unmapped);
    map_segments(place, mapped);
    keep_others_busy(place);
    meet(false);
    return true;
}

static bool grow(void)
{
    struct place *place = any_place();
    segments_t mapped = place->shape.mapped, beside = mapped << 1 | mapped >> 1;
    beside |= one_in(3) ? beside << 1 : 0;
    return change_segments(place, 0, beside & ~mapped & segments_from(0, place->shape.capacity));
}

/* A range loses its end, or gets a hole. */
static bool shrink(void)
{
    struct place *place = any_place();
    int first = any_segment(place->shape.mapped);
    segments_t lost = segments_from(first, one_in(2) ? 1 : place->shape.capacity - first);
    return change_segments(place, lost & place->shape.mapped, 0);
}

static bool replace(void)
{
    struct place *place = any_place();
    segments_t mapped = place->shape.mapped;
    segments_t replaced = one_in(4) ? mapped : segments_from(any_segment(mapped), 1);
    replaced &= ~busy_segments(place);
    return change_segments(place, replaced, replaced);
}

static bool change_device_work(void)
{
    static const char *const verbs[] = {"starts a kernel", "makes a stream wait", "ends its work"};
    if (!has_feature(KERNELS)) {
        return false;
    }
    int owner = below(ranks);
    size_t choice = below(COUNT(verbs));
    begin_step("rank %d %s", owner, verbs[choice]);
    allow_usual_waits(false);
    if (rank == owner && choice <= WAITING_STREAM) {
        hold_device((enum hold)choice);
    } else if (rank == owner) {
        release_device();
    }
    meet(false);
    return true;
}

static bool take_any_step(void)
{
    static const struct {
        bool (*take)(void);
        size_t weight;
    } steps[] = {
        {begin_message, 14},  {repeat_message, 14},    {add_receiver, 3}, {advance_message, 8},
        {finish_message, 28}, {reallocate, 7},         {grow, 10},        {shrink, 4},
        {replace, 10},        {change_device_work, 4}, {use_window, 4},   {close_window, 1},
    };
    size_t total = 0, chosen = 0;
    for (size_t i = 0; i < COUNT(steps); i++) {
        total += steps[i].weight;
        chosen = below(total) < steps[i].weight ? i : chosen;
    }
    return steps[chosen].take();
}

static void allocate_all(void)
{
    for (int i = 0; i < ranks * PLACES_PER_RANK; i++) {
        struct place *place = &places[i % ranks][i / ranks];
        struct shape shape = any_shape();
        *place = (struct place){.owner = i % ranks, .number = i / ranks};
        begin_allocation_step("allocate", place, shape);
        allocate_place(place, shape);
    }
    meet(false);
}

static void free_all(void)
{
    while (finish_message() || close_window()) {
    }
    begin_step("free everything");
    release_device();
    for (int i = 0; i < PLACES_PER_RANK; i++) {
        free_place(&places[rank][i]);
    }
    meet(true);
}

static void run_seed(uint64_t seed, uint64_t steps)
{
    begin_seed(seed);
    start_dice(seed);
    start_traffic();
    allocate_all();
    for (uint64_t taken = 0; taken < steps;) {
        taken += take_any_step();
    }
    free_all();
    if (rank == 0) {
        printf("ok seed %" PRIu64 "\n", seed);
    }
}

static int print_if_transport(struct dl_phdr_info *library, size_t size, void *unused)
{
    (void)size, (void)unused;
    const char *name = basename(library->dlpi_name);
    if (strncmp(name, "libuc", 5) == 0 || strncmp(name, "libfabric", 9) == 0) {
        printf("rank %d loaded %s\n", rank, library->dlpi_name);
    }
    return 0;
}

/* These lines let the caller check that the job tested what it was meant to. */
static void print_surroundings(void)
{
    const char *(*ucx_version)(void) = dlsym(RTLD_DEFAULT, "ucp_get_version_string");
    printf("rank %d runs %s gpumem\n", rank, on_gpumem() ? "with" : "without");
    if (ucx_version != NULL) {
        printf("rank %d has UCX %s\n", rank, ucx_version());
    }
    dl_iterate_phdr(print_if_transport, NULL);
}

static void print_opened_handles(void)
{
    if (on_simulator()) {
        uint64_t opened = LOOK_UP(gpumem_sim_calls)("cuIpcOpenMemHandle") +
                          LOOK_UP(gpumem_sim_calls)("cuIpcOpenMemHandle_v2");
        printf("rank %d opened %" PRIu64 " handles\n", rank, opened);
    }
}

static uint64_t number(const char *text)
{
    char *end;
    uint64_t value = strtoull(text, &end, 10);
    if (end == text || *end != '\0') {
        fail("%s is not a number", text);
    }
    return value;
}

static struct settings read_settings(int argc, char **argv)
{
    static const struct option options[] = {
        {"first-seed", required_argument, NULL, 'f'},
        {"seeds", required_argument, NULL, 'n'},
        {"steps", required_argument, NULL, 's'},
        {"patience", required_argument, NULL, 'p'},
        {"without", required_argument, NULL, 'w'},
        {"verbose", no_argument, NULL, 'v'},
        {0},
    };
    struct settings settings = {.first_seed = 1, .seeds = 1, .steps = 100, .patience = 60};
    for (int option; (option = getopt_long(argc, argv, "", options, NULL)) != -1;) {
        switch (option) {
        case 'f':
            settings.first_seed = number(optarg);
            break;
        case 'n':
            settings.seeds = number(optarg);
            break;
        case 's':
            settings.steps = number(optarg);
            break;
        case 'p':
            settings.patience = number(optarg);
            break;
        case 'v':
            settings.is_verbose = true;
            break;
        case 'w':
            if (!leave_out(optarg)) {
                fail("%s cannot be left out", optarg);
            }
            break;
        default:
            fail("the options are at the top of random.c");
        }
    }
    return settings;
}

/* An MPI may need both ranks to connect them, and a step that posts a message moves only one. */
static void connect_all(void)
{
    for (int distance = 1; distance < ranks; distance++) {
        char byte = 0;
        MUST(MPI_Sendrecv_replace(&byte, 1, MPI_BYTE, (rank + distance) % ranks, 0,
                                  (rank + ranks - distance) % ranks, 0, MPI_COMM_WORLD,
                                  MPI_STATUS_IGNORE));
    }
}

int main(int argc, char **argv)
{
    struct settings settings = read_settings(argc, argv);
    start(&argc, &argv, MPI_THREAD_FUNNELED);
    start_lockstep(settings.patience, settings.is_verbose);
    start_kernels();
    start_contents();
    connect_all();
    print_surroundings();
    for (uint64_t i = 0; i < settings.seeds; i++) {
        run_seed(settings.first_seed + i, settings.steps);
    }
    print_opened_handles();
    begin_step("end MPI");
    MUST(MPI_Finalize());
    return 0;
}
