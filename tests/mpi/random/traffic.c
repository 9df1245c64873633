#include "traffic.h"

#include "choices.h"
#include "contents.h"
#include "kernels.h"

#include <sched.h>
#include <stdio.h>
#include <sys/param.h>

enum { MOST_IN_FLIGHT = 5, POLLS_IN_A_STEP = 4 };

struct message {
    int tag;
    struct span source;
    pattern_t pattern;
    struct landing landing;
    bool is_sent, is_awaited;
    /* It is the send's on the sender, and the receive's on the receiver. */
    MPI_Request request;
};

struct place places[MOST_RANKS][PLACES_PER_RANK];

static struct message in_flight[MOST_IN_FLIGHT], latest;
static size_t flying;
static bool has_window;
static MPI_Win window;
static struct span exposed[MOST_RANKS];

void start_traffic(void)
{
    latest = (struct message){0};
}

static struct place *place_of(int owner)
{
    return &places[owner][below(PLACES_PER_RANK)];
}

static int peer_of(int other)
{
    return (other + between(1, ranks - 1)) % ranks;
}

struct place *any_place(void)
{
    if (latest.tag == 0 || one_in(3)) {
        return place_of(below(ranks));
    }
    return one_in(2) ? latest.source.place : latest.landing.span.place;
}

/* Fills the array with the spans in use, and gives their number. */
static size_t list_busy(struct span busy[2 * MOST_IN_FLIGHT + MOST_RANKS])
{
    size_t count = 0;
    for (size_t i = 0; i < flying; i++) {
        busy[count++] = in_flight[i].source;
        busy[count++] = in_flight[i].landing.with_margins;
    }
    for (int i = 0; has_window && i < ranks; i++) {
        busy[count++] = add_margins(exposed[i]);
    }
    return count;
}

segments_t busy_segments(const struct place *place)
{
    struct span busy[2 * MOST_IN_FLIGHT + MOST_RANKS];
    segments_t segments = 0;
    for (size_t i = 0, count = list_busy(busy); i < count; i++) {
        segments |= busy[i].place == place ? segments_of(busy[i]) : 0;
    }
    return segments;
}

/* The span may come from an earlier shape of its place. */
static bool is_free(struct span span)
{
    struct span busy[2 * MOST_IN_FLIGHT + MOST_RANKS];
    const struct shape *shape = &span.place->shape;
    if (span.offset + span.size > shape->capacity * shape->segment_size) {
        return false;
    }
    segments_t segments = segments_of(span);
    if (segments & ~shape->mapped || (!has_feature(SPANS) && segments & (segments - 1))) {
        return false;
    }
    span = add_margins(span);
    for (size_t i = 0, count = list_busy(busy); i < count; i++) {
        if (busy[i].place == span.place && busy[i].offset < span.offset + span.size &&
            span.offset < busy[i].offset + busy[i].size) {
            return false;
        }
    }
    return true;
}

static struct span any_run(struct place *place)
{
    return run_around(place, any_segment(place->shape.mapped));
}

/* The sizes lie on both sides of those at which the MPIs change protocol. */
static size_t any_size(size_t room)
{
    static const size_t limits[] = {256, 16 * KIB, 256 * KIB, 256 * KIB,
                                    MIB, MIB,      3 * MIB,   5 * MIB};
    if (one_in(6)) {
        size_t most = one_in(2) ? LARGEST_MESSAGE : 4 * MIB;
        return MIN(room, most);
    }
    size_t limit = limits[below(COUNT(limits))];
    limit = MIN(limit, room);
    return between((limit + 3) / 4, limit);
}

/* The span often starts or ends with the run, or lies across a border of two segments. */
static struct span span_within(struct span run, size_t size)
{
    size_t slack = run.size - size, segment = run.place->shape.segment_size;
    size_t borders = run.size / segment > 0 ? run.size / segment - 1 : 0, offset = 0;
    if (borders > 0 && one_in(2)) {
        size_t border = between(1, borders) * segment, before = below(size);
        offset = MIN(border - MIN(before, border), slack);
    } else if (one_in(2)) {
        offset = one_in(2) ? slack : below(slack + 1);
    }
    return (struct span){run.place, run.offset + offset, size};
}

static char *address_of(struct span span)
{
    return span.place->base + span.offset;
}

struct text {
    char chars[80];
};

static struct text describe(struct span span)
{
    struct text text;
    snprintf(text.chars, sizeof text.chars, "rank %d's place %d (%s) at %#zx", span.place->owner,
             span.place->number, kind_names[span.place->shape.kind], span.offset);
    return text;
}

/* An MPI closes its stale mappings of cudaMalloc memory, and the driver may load a kernel to copy
 * managed memory. Both wait for the device. */
static bool may_wait_for_device(struct span span)
{
    return span.place->shape.kind == PLAIN || span.place->shape.kind == MANAGED;
}

void allow_usual_waits(bool step_may_wait)
{
    for (size_t i = 0; i < flying; i++) {
        step_may_wait |= !has_feature(HELD_MESSAGES) || may_wait_for_device(in_flight[i].source) ||
                         may_wait_for_device(in_flight[i].landing.span);
    }
    allow_device_waits(step_may_wait);
}

static bool takes_part(const struct message *message)
{
    return rank == message->source.place->owner || rank == message->landing.span.place->owner;
}

static void begin_message_step(const char *verb, const struct message *message)
{
    begin_step("%s message %d, of %zu bytes from %s to %s", verb, message->tag,
               message->source.size, describe(message->source).chars,
               describe(message->landing.span).chars);
    allow_usual_waits(false);
}

/* Posts the send or the receive, whichever has not been posted. */
static void post_half(struct message *message)
{
    struct span from = message->source, to = message->landing.span;
    bool sends = !message->is_sent && (message->is_awaited || one_in(2));
    message->is_sent |= sends;
    message->is_awaited |= !sends;
    if (sends && rank == from.place->owner) {
        MUST(MPI_Isend(address_of(from), (int)from.size, MPI_BYTE, to.place->owner, message->tag,
                       MPI_COMM_WORLD, &message->request));
    } else if (!sends && rank == to.place->owner) {
        MUST(MPI_Irecv(address_of(to), (int)to.size, MPI_BYTE, from.place->owner, message->tag,
                       MPI_COMM_WORLD, &message->request));
    }
}

static bool is_posted(const struct message *message)
{
    return message->is_sent && message->is_awaited;
}

static bool takes_a_message(const struct place *place)
{
    bool is_vmm = is_mapped_by_hand(place->shape.kind) || place->shape.kind == NCCL;
    return has_feature(BUSY_RANGES) || !is_vmm || busy_segments(place) == 0;
}

/* A source that another message is sending comes with its pattern, and any other with NULL. */
static bool launch(struct span source, pattern_t pattern, struct span target)
{
    if (flying == MOST_IN_FLIGHT || !takes_a_message(source.place) ||
        !takes_a_message(target.place)) {
        return false;
    }
    if ((pattern == NULL && !is_free(source)) || !is_free(target)) {
        return false;
    }
    struct message *message = &in_flight[flying++];
    *message = (struct message){.tag = latest.tag + 1, .source = source, .landing.span = target};
    begin_message_step("begin", message);
    message->pattern = pattern != NULL ? pattern : new_pattern();
    if (pattern == NULL) {
        fill_span(source, message->pattern);
    }
    message->landing = prepare_landing(target);
    post_half(message);
    latest = *message;
    meet(false);
    return true;
}

bool begin_message(void)
{
    struct span one = any_run(any_place());
    struct span other = any_run(place_of(peer_of(one.place->owner)));
    size_t size = any_size(MIN(one.size, other.size));
    one = span_within(one, size);
    other = span_within(other, size);
    return one_in(2) ? launch(one, NULL, other) : launch(other, NULL, one);
}

/* The same addresses travel again, often after their memory has changed. */
bool repeat_message(void)
{
    return latest.tag != 0 && launch(latest.source, NULL, latest.landing.span);
}

bool add_receiver(void)
{
    if (flying == 0) {
        return false;
    }
    const struct message *message = &in_flight[below(flying)];
    struct span run = any_run(place_of(peer_of(message->source.place->owner)));
    return run.size >= message->source.size &&
           launch(message->source, message->pattern, span_within(run, message->source.size));
}

/* One side moves alone, which leaves the protocol half done. */
bool advance_message(void)
{
    if (flying == 0) {
        return false;
    }
    struct message *message = &in_flight[below(flying)];
    begin_message_step("advance", message);
    if (!is_posted(message)) {
        post_half(message);
    } else if (rank == (one_in(2) ? message->source : message->landing.span).place->owner) {
        for (int i = 0; i < POLLS_IN_A_STEP; i++) {
            move_messages();
        }
    }
    meet(false);
    return true;
}

/* MPI_Wait may spin, which is slow where ranks outnumber cores. */
static void await(MPI_Request *request)
{
    for (int is_done = false; !is_done; sched_yield()) {
        MUST(MPI_Test(request, &is_done, MPI_STATUS_IGNORE));
    }
}

/* libfabric's shm completes a rank's sends in order, so none may lack its receive while the rank
 * waits. This gives true on the ranks that those sends go to. */
static bool receive_all_sent_by(int sender)
{
    bool is_receiver = false;
    for (struct message *message = in_flight; message < in_flight + flying; message++) {
        if (message->source.place->owner != sender || !message->is_sent) {
            continue;
        }
        if (!message->is_awaited) {
            post_half(message);
        }
        is_receiver |= rank == message->landing.span.place->owner;
    }
    return is_receiver;
}

bool finish_message(void)
{
    if (flying == 0) {
        return false;
    }
    struct message *message = &in_flight[below(flying)];
    begin_message_step("finish", message);
    if (!is_posted(message)) {
        post_half(message);
    }
    bool is_receiver = receive_all_sent_by(message->source.place->owner);
    if (takes_part(message)) {
        await(&message->request);
        check_landing(&message->landing, message->pattern);
    }
    meet(takes_part(message) || is_receiver);
    *message = in_flight[--flying];
    return true;
}

static bool open_window(void)
{
    for (int owner = 0; owner < ranks; owner++) {
        struct span run = any_run(place_of(owner));
        exposed[owner] = span_within(run, any_size(run.size));
        if (!is_free(exposed[owner])) {
            return false;
        }
    }
    begin_step("open a window, from %s and %s", describe(exposed[0]).chars,
               describe(exposed[1]).chars);
    allow_usual_waits(true);
    MUST(MPI_Win_create(address_of(exposed[rank]), exposed[rank].size, 1, MPI_INFO_NULL,
                        MPI_COMM_WORLD, &window));
    has_window = true;
    meet(true);
    return true;
}

static void transfer(bool puts, struct span local, struct span remote)
{
    int target = remote.place->owner, size = (int)local.size;
    MPI_Aint offset = remote.offset - exposed[target].offset;
    MUST(MPI_Win_fence(0, window));
    if (rank == local.place->owner && puts) {
        MUST(MPI_Put(address_of(local), size, MPI_BYTE, target, offset, size, MPI_BYTE, window));
    } else if (rank == local.place->owner) {
        MUST(MPI_Get(address_of(local), size, MPI_BYTE, target, offset, size, MPI_BYTE, window));
    }
    MUST(MPI_Win_fence(0, window));
}

bool use_window(void)
{
    if (!has_window) {
        return has_feature(WINDOWS) && one_in(4) && open_window();
    }
    struct span run = any_run(any_place()), remote = exposed[peer_of(run.place->owner)];
    struct span local = span_within(run, any_size(MIN(run.size, remote.size)));
    if (!is_free(local)) {
        return false;
    }
    remote.offset += below(remote.size - local.size + 1);
    remote.size = local.size;
    bool puts = one_in(2);
    begin_step("%s %zu bytes, between %s and the window on %s", puts ? "put" : "get", local.size,
               describe(local).chars, describe(remote).chars);
    allow_usual_waits(true);
    pattern_t pattern = new_pattern();
    fill_span(puts ? local : remote, pattern);
    struct landing landing = prepare_landing(puts ? remote : local);
    transfer(puts, local, remote);
    check_landing(&landing, pattern);
    meet(true);
    return true;
}

bool close_window(void)
{
    if (!has_window) {
        return false;
    }
    begin_step("close the window");
    allow_usual_waits(true);
    MUST(MPI_Win_free(&window));
    has_window = false;
    meet(true);
    return true;
}
