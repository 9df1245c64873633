/* Descriptors that run out, or that the program closes. */
#include "support.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/resource.h>
#include <sys/socket.h>

static int hoard[128];
static size_t hoarded;

static void step_leave_descriptors(void *state)
{
    struct rlimit limit;
    CHECK_OK(getrlimit(RLIMIT_NOFILE, &limit));
    limit.rlim_cur = COUNT(hoard);
    CHECK_OK(setrlimit(RLIMIT_NOFILE, &limit));
    for (int copy; (copy = fcntl(STDERR_FILENO, F_DUPFD_CLOEXEC, 0)) >= 0;) {
        hoard[hoarded++] = copy;
    }
    for (size_t left = *(size_t *)state; left > 0 && hoarded > 0; left--) {
        close(hoard[--hoarded]);
    }
}

/* An exporter that cannot accept the connection cannot say why. */
static bool may_time_out;

/* True if it worked. A failure must say that descriptors are the cause. */
static bool worked_or_lacked_descriptors(int status)
{
    char log[1024];
    if (status != GPUMEM_SUCCESS) {
        CHECK_EQ(log_read(log, sizeof log), 1);
        CHECK(strstr(log, "open files") != NULL || strstr(log, "OPERATING_SYSTEM") != NULL ||
              (may_time_out && strstr(log, "GPUMEM_IPC_TIMEOUT") != NULL));
    }
    return status == GPUMEM_SUCCESS;
}

static void map_with_ever_more_descriptors(struct peer short_of_them, struct share *share)
{
    void *base;
    size_t left = 0;
    for (bool mapped = false; !mapped; left++) {
        doing("%zu free descriptors", left);
        CHECK_LE(left, 8);
        if (short_of_them.pid != 0) {
            ON_PEER(short_of_them, step_leave_descriptors, &left);
        } else {
            step_leave_descriptors(&left);
        }
        mapped = worked_or_lacked_descriptors(gpumem_ipc_map(&share->handle, 0, 0, &base, NULL));
    }
    CHECK_LE(2, left);
    CHECK_PATTERN(base, share->size, share->seed);
    left = COUNT(hoard);
    step_leave_descriptors(&left);
}

TEST(an_importer_without_descriptors_fails_and_recovers, .needs = SIMULATOR, .modes = INTERCEPT_ON)
{
    struct peer exporter = peer_start(NULL);
    struct share share = made_by(exporter, NCCL, PAGE, 1);
    use_device(0);
    start_mpl();
    map_with_ever_more_descriptors((struct peer){0}, &share);
    peer_finish(exporter);
}

TEST(an_exporter_without_descriptors_gives_an_error_and_recovers, .needs = SIMULATOR,
     .modes = INTERCEPT_ON, .env = {"GPUMEM_IPC_TIMEOUT=2s"})
{
    may_time_out = true;
    struct peer exporter = peer_start(NULL);
    struct share share = made_by(exporter, NCCL, PAGE, 1);
    map_with_ever_more_descriptors(exporter, &share);
    peer_finish(exporter);
}

TEST(a_first_export_without_descriptors_fails_and_recovers, .needs = SIMULATOR,
     .modes = INTERCEPT_ON)
{
    struct peer peer = peer_start(NULL);
    struct share share = {.kind = NCCL, .size = PAGE, .seed = 1, .ptr = nccl_alloc(PAGE)};
    write_pattern(share.ptr, PAGE, share.seed);
    size_t left = 0;
    do {
        CHECK_LE(left, 8);
        step_leave_descriptors(&left);
        left++;
    } while (!worked_or_lacked_descriptors(gpumem_ipc_export(share.ptr, &share.handle)));
    CHECK_LE(2, left);
    left = COUNT(hoard);
    step_leave_descriptors(&left);
    ON_PEER(peer, step_receive, &share);
    peer_finish(peer);
}

enum { MAX_FD = 256, OWN_SOCKETS = 24 };
static bool was_open[MAX_FD];

static void step_note_descriptors(void *unused)
{
    (void)unused;
    use_device(0);
    buffer_free(buffer_new(VMM, PAGE));
    for (int fd = 0; fd < MAX_FD; fd++) {
        was_open[fd] = fcntl(fd, F_GETFD) >= 0;
    }
}

/* Closes the sockets and the table that sharing has opened, and leaves the driver its own files. */
static void close_gpumems_descriptors(void)
{
    for (int fd = 0; fd < MAX_FD; fd++) {
        char target[64] = {0};
        if (!was_open[fd] && readlink(format_text("/proc/self/fd/%d", fd), target, 63) > 0 &&
            (strstr(target, "socket:") != NULL || strstr(target, "gpumem-exports") != NULL)) {
            close(fd);
        }
    }
}

static int own[OWN_SOCKETS];

static void check_own_sockets(void)
{
    for (int i = 0; i < OWN_SOCKETS; i++) {
        char text[8];
        CHECK_EQ(recv(own[i], text, sizeof text, MSG_PEEK), 1);
    }
}

static void step_replace_descriptors(void *unused)
{
    (void)unused;
    close_gpumems_descriptors();
    for (int i = 0; i < OWN_SOCKETS; i += 2) {
        CHECK_OK(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, &own[i]));
        CHECK(write(own[i], "x", 1) == 1 && write(own[i + 1], "y", 1) == 1);
    }
    pid_t child = fork();
    if (child == 0) {
        check_own_sockets();
        _exit(EXIT_SUCCESS);
    }
    CHECK_OK(wait_for_exit(child));
}

static void step_check_own_sockets(void *unused)
{
    (void)unused;
    sleep_ms(50);
    check_own_sockets();
}

TEST(a_program_that_closes_gpumems_descriptors_keeps_its_own_and_is_not_called_dead,
     .modes = INTERCEPT_ON)
{
    skip_if_emulated("robust futexes, by which a death shows");
    struct peer exporter = peer_start(NULL);
    void *base;
    ON_PEER(exporter, step_note_descriptors, &base);
    struct share held = made_by(exporter, NCCL, PAGE, 1);
    struct share freed = made_by(exporter, NCCL, PAGE, 2);
    struct share unopened = made_by(exporter, NCCL, PAGE, 3);
    held.flags = GPUMEM_MAP_HELD;
    step_map(&held);
    step_receive(&freed);
    /* The exporter closes its copy of a segment's descriptor just after it has sent it. */
    sleep_ms((unsigned)patience(300));
    ON_PEER(exporter, step_replace_descriptors, &base);
    ON_PEER(exporter, step_free_and_trim, &freed);

    CHECK_REFUSED(gpumem_ipc_map(&unopened.handle, 0, 0, &base, NULL), GPUMEM_ERR_PEER,
                  "closed gpumem's descriptors");
    WAIT_UNTIL(!driver_has_mapped(freed.mapped));
    step_check(&held);
    step_map(&held);
    ON_PEER(exporter, step_check_own_sockets, &base);
    peer_finish(exporter);
    WAIT_UNTIL(stats().mappings_in_use == 0);
}
