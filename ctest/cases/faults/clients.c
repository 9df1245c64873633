/* Clients that misbehave towards this case's own exporter. */
#include "support.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/socket.h>
#include <sys/un.h>

/* Each case first shows that a proper request works, so a new protocol cannot go unnoticed. */
enum { EXPORTER_AT = 8, TOKEN_AT = 32, TOKEN_SIZE = 16, SUBSCRIBE = 1, FETCH = 2 };

struct request {
    uint32_t operation;
    uint32_t zero;
    uint64_t offset;
    gpumem_ipc_handle_t handle;
};

static int connect_to_exporter(const gpumem_ipc_handle_t *handle)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    uint64_t exporter;
    memcpy(&exporter, handle->bytes + EXPORTER_AT, sizeof exporter);
    int length = sprintf(address.sun_path + 1, "gpumem-%016lx", (unsigned long)exporter);
    int client = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
    CHECK(client >= 0);
    CHECK_OK(connect(client, (struct sockaddr *)&address,
                     (socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1 + (size_t)length)));
    return client;
}

/* Sends one message on a new connection. True if a descriptor comes back. */
static bool gets_descriptor(const struct share *share, const void *message, size_t size)
{
    char reply[256];
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(int))];
    struct iovec data = {reply, sizeof reply};
    struct msghdr header = {.msg_iov = &data, .msg_iovlen = 1};
    header.msg_control = control;
    header.msg_controllen = sizeof control;
    int client = connect_to_exporter(&share->handle);
    bool granted = send(client, message, size, MSG_NOSIGNAL) >= 0 &&
                   recvmsg(client, &header, 0) > 0 && CMSG_FIRSTHDR(&header) != NULL;
    if (granted) {
        close(*(int *)CMSG_DATA(CMSG_FIRSTHDR(&header)));
    }
    close(client);
    return granted;
}

static bool is_granted(const struct share *share, struct request request)
{
    return gets_descriptor(share, &request, sizeof request);
}

static struct share start_exporter(struct peer *exporter, const char *const *env)
{
    struct share share = {.kind = NCCL, .size = PAGE, .seed = 1};
    *exporter = peer_start(env);
    ON_PEER(*exporter, step_create, &share);
    CHECK(is_granted(&share, (struct request){FETCH, 0, 1, share.handle}));
    return share;
}

TEST(a_wrong_token_or_message_gets_nothing, .needs = SIMULATOR, .modes = INTERCEPT_ON)
{
    static char oversized[64 * KIB];
    struct peer exporter;
    struct share share = start_exporter(&exporter, NULL);
    struct request proper = {FETCH, 0, 1, share.handle};
    struct usage before = {0};
    ON_PEER(exporter, step_count_usage, &before);

    for (size_t bit = 0; bit < 8 * TOKEN_SIZE; bit++) {
        struct request wrong = proper;
        wrong.handle.bytes[TOKEN_AT + bit / 8] ^= (unsigned char)(1 << bit % 8);
        wrong.operation = bit % 2 ? FETCH : SUBSCRIBE;
        CHECK(!is_granted(&share, wrong));
    }

    doing("the token of another buffer");
    struct share other = share;
    ON_PEER(exporter, step_create, &other);
    struct request mixed = proper;
    memcpy(mixed.handle.bytes + TOKEN_AT, other.handle.bytes + TOKEN_AT, TOKEN_SIZE);
    CHECK(!is_granted(&share, mixed));
    ON_PEER(exporter, step_free, &other);

    doing("malformed messages");
    CHECK(!is_granted(&share, (struct request){FETCH, UINT32_MAX, 1, share.handle}));
    CHECK(!is_granted(&share, (struct request){99, 0, 1, share.handle}));
    CHECK(!gets_descriptor(&share, &proper, 0));
    CHECK(!gets_descriptor(&share, &proper, sizeof proper - 1));
    memcpy(oversized, &proper, sizeof proper);
    CHECK(!gets_descriptor(&share, oversized, sizeof oversized));

    ON_PEER(exporter, step_expect_no_leaks, &before);
    step_receive(&share);
    peer_finish(exporter);
}

TEST(silent_clients_hold_nobody_up_and_are_dropped, .needs = SIMULATOR, .modes = INTERCEPT_ON)
{
    int silent[300];
    struct peer exporter;
    char byte;
    struct share share = start_exporter(&exporter, LIST("GPUMEM_IPC_TIMEOUT=1h"));
    for (size_t i = 0; i < COUNT(silent); i++) {
        silent[i] = connect_to_exporter(&share.handle);
    }
    step_receive(&share);
    struct usage usage = {0};
    ON_PEER(exporter, step_count_usage, &usage);
    CHECK_LE(usage.descriptors, COUNT(silent) / 2);
    CHECK_EQ(recv(silent[0], &byte, 1, 0), 0);
    peer_finish(exporter);

    doing("after the timeout");
    share = start_exporter(&exporter, LIST(format_text("GPUMEM_IPC_TIMEOUT=%.1fs", patience(0.5))));
    CHECK_EQ(recv(connect_to_exporter(&share.handle), &byte, 1, 0), 0);
    peer_finish(exporter);
}

static void step_map_as_another_user(void *state)
{
    const uid_t nobody = 65534;
    struct share *share = state;
    use_device(0);
    if (seteuid(nobody) != 0) {
        skip("needs the right to become another user: %s", strerror(errno));
    }
    CHECK(!is_granted(share, (struct request){FETCH, 0, 2, share->handle}));
    CHECK(!is_granted(share, (struct request){SUBSCRIBE, 0, 2, share->handle}));
    share->status = GPUMEM_ERR_PEER;
    step_refused(share);
    CHECK_CONTAINS(gpumem_last_error(), "another user");
    CHECK_OK(seteuid(getuid()));
    step_receive(share);
}

TEST(another_user_is_refused_even_with_the_handle, .needs = SIMULATOR, .modes = INTERCEPT_ON)
{
    struct peer exporter;
    struct share share = start_exporter(&exporter, NULL);
    IN_NEW_PROCESS(NULL, step_map_as_another_user, &share);
    peer_finish(exporter);
}

static void share_between(const char *const *env, bool kill_exporter)
{
    struct peer exporter;
    struct share share = start_exporter(&exporter, env);
    IN_NEW_PROCESS(env, step_receive, &share);
    (kill_exporter ? peer_kill : peer_finish)(exporter);
}

TEST(nothing_is_left_on_disk, .needs = SIMULATOR, .modes = INTERCEPT_ON)
{
    doing("by default, even after a kill");
    share_between(NULL, true);
    CHECK_EQ(files_in(scratch_dir()), 0);

    doing("a killed exporter's socket goes with the next job");
    const char *const *in_directory = LIST(format_text("GPUMEM_SOCKET_DIR=%s", scratch_dir()));
    share_between(in_directory, true);
    CHECK_EQ(files_in(scratch_dir()), 1);
    share_between(in_directory, false);
    CHECK_EQ(files_in(scratch_dir()), 0);
}
