/* A peer is this same program, so a function's offset names it in both processes. */
#include "internal.h"

#include <errno.h>
#include <signal.h>
#include <sys/socket.h>
#include <sys/wait.h>

struct request {
    intptr_t step_offset;
    size_t size;
};

static void send_all(int socket, const void *data, size_t size)
{
    for (size_t done = 0; done < size;) {
        ssize_t sent = send(socket, (const char *)data + done, size - done, MSG_NOSIGNAL);
        CHECK(sent > 0 || errno == EINTR);
        done += sent > 0 ? (size_t)sent : 0;
    }
}

static bool receive_all(int socket, void *data, size_t size)
{
    for (size_t done = 0; done < size;) {
        ssize_t received = recv(socket, (char *)data + done, size - done, 0);
        if (received > 0) {
            done += (size_t)received;
        } else if (received == 0 || errno != EINTR) {
            return false;
        }
    }
    return true;
}

static int parent_socket;

void serve_steps(int socket)
{
    parent_socket = socket;
    struct request request;
    while (receive_all(socket, &request, sizeof request)) {
        void *state = malloc(request.size);
        CHECK(state != NULL && receive_all(socket, state, request.size));
        step_fn *step = (step_fn *)((intptr_t)serve_steps + request.step_offset);
        step(state);
        send_all(socket, state, request.size);
        free(state);
    }
}

struct peer peer_start(const char *const *env)
{
    int sockets[2];
    char number[16];
    CHECK_OK(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, sockets));
    snprintf(number, sizeof number, "%d", sockets[1]);
    pid_t pid = spawn_logged(LIST(own_path(), "--peer", number), env, sockets[1]);
    close(sockets[1]);
    return (struct peer){.pid = pid, .socket = sockets[0]};
}

void peer_begin(struct peer peer, step_fn *step, const void *state, size_t size)
{
    struct request request = {(intptr_t)step - (intptr_t)serve_steps, size};
    send_all(peer.socket, &request, sizeof request);
    send_all(peer.socket, state, size);
}

void peer_wait_at(const char *file, int line, struct peer peer, void *state, size_t size)
{
    if (receive_all(peer.socket, state, size)) {
        return;
    }
    int status = wait_for_exit(peer.pid);
    if (status == EXIT_SKIPPED) {
        _exit(EXIT_SKIPPED);
    }
    fail_at(file, line, "the peer ended with status %d", status);
}

void peer_finish(struct peer peer)
{
    CHECK_OK(shutdown(peer.socket, SHUT_WR));
    CHECK_OK(wait_for_exit(peer.pid));
    close(peer.socket);
}

void peer_kill(struct peer peer)
{
    CHECK_OK(kill(peer.pid, SIGKILL));
    CHECK_EQ(wait_for_exit(peer.pid), 128 + SIGKILL);
    close(peer.socket);
}

/* A peer that is stopped with the simulator's memory locked would stall the whole case. */
static bool stalls_the_simulator(struct peer peer)
{
    int holder = 0;
    if (on_simulator()) {
        int (*lock_holder)(int *pid) = driver_symbol("gpumem_sim_lock_holder");
        CHECK_OK(lock_holder(&holder));
    }
    return holder == peer.pid;
}

void peer_stop(struct peer peer)
{
    for (int status;; sleep_ms(1)) {
        CHECK_OK(kill(peer.pid, SIGSTOP));
        CHECK_EQ(waitpid(peer.pid, &status, WUNTRACED), peer.pid);
        CHECK(WIFSTOPPED(status));
        if (!stalls_the_simulator(peer)) {
            return;
        }
        peer_resume(peer);
    }
}

void peer_resume(struct peer peer)
{
    CHECK_OK(kill(peer.pid, SIGCONT));
}

static void start_over(void *state)
{
    send_all(parent_socket, state, 1);
    replace_program(LIST(own_path(), "--peer", format_text("%d", parent_socket)));
}

void peer_replace(struct peer peer)
{
    char nothing = 0;
    ON_PEER(peer, start_over, &nothing);
}
