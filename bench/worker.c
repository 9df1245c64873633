/* Worker processes: copies of this program that run its functions on request. */
#include "bench.h"

#include <dlfcn.h>
#include <errno.h>
#include <link.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

const struct setup without_gpumem = {0};
const struct setup with_gpumem = {.preload = "libgpumem.so.1"};
const struct setup with_preload_cache = {.preload = "libgpumem-preload.so"};

struct worker {
    const struct setup *setup;
    pid_t pid;
    int socket;
    struct worker *next;
};

struct request {
    ptrdiff_t task;
    struct message message;
};

struct other_setup {
    struct setup setup;
    const struct setup *original;
    const char *folder;
    struct other_setup *next;
};

static struct worker *workers;
static struct other_setup *other_setups;

const struct setup *setup_from(const struct setup *setup, const char *folder)
{
    struct other_setup *other = other_setups;
    while (other != NULL && other->original != setup) {
        other = other->next;
    }
    if (other == NULL) {
        char *preload;
        other = malloc(sizeof *other);
        OK(other == NULL || asprintf(&preload, "%s/%s", folder, setup->preload) < 0);
        if (access(preload, R_OK) != 0) {
            fail("cannot read %s: %m", preload);
        }
        *other = (struct other_setup){{preload, setup->setting, NULL}, setup, folder, other_setups};
        other_setups = other;
    }
    return &other->setup;
}

/* `NULL` for a setup of this build. */
static const char *folder_of(const struct setup *setup)
{
    const struct other_setup *other = other_setups;
    while (other != NULL && &other->setup != setup) {
        other = other->next;
    }
    return other == NULL ? NULL : other->folder;
}

/* Each process loads the program at another address, so functions travel as offsets. */
static ptrdiff_t offset_of(void *function)
{
    return (char *)function - (char *)serve;
}

static void *function_at(ptrdiff_t offset)
{
    return (char *)serve + offset;
}

/* The dynamic linker's answer, which prefers LD_LIBRARY_PATH to this program's own install. */
static const char *library_path(const char *name)
{
    struct link_map *map;
    void *library = dlopen(name, RTLD_LAZY);
    if (library == NULL || dlinfo(library, RTLD_DI_LINKMAP, &map) != 0) {
        return NULL;
    }
    return map->l_name;
}

static void become_worker(const struct setup *setup, const char *preload, int socket)
{
    dup2(socket, STDIN_FILENO);
    setenv("LD_PRELOAD", preload, 1);
    /* The other build's libraries find each other, and its worker's own workers find them. */
    if (folder_of(setup) != NULL) {
        char *path;
        OK(asprintf(&path, "%s:%s", folder_of(setup), getenv("LD_LIBRARY_PATH") ?: "/") < 0);
        setenv("LD_LIBRARY_PATH", path, 1);
    }
    if (setup->setting != NULL) {
        putenv((char *)setup->setting);
    }
    execl("/proc/self/exe", "gpumem-bench", "--worker", setup->peer, (char *)NULL);
    _exit(127);
}

struct worker *worker_for(const struct setup *setup)
{
    for (struct worker *worker = workers; worker != NULL; worker = worker->next) {
        if (worker->setup == setup) {
            return worker;
        }
    }
    const char *preload = setup->preload == NULL    ? ""
                          : folder_of(setup) != NULL ? setup->preload
                                                     : library_path(setup->preload);
    if (preload == NULL) {
        return NULL;
    }
    int sockets[2];
    OK(socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, sockets));
    struct worker *worker = malloc(sizeof *worker);
    pid_t pid = worker == NULL ? -1 : fork();
    if (pid < 0) {
        fail("cannot start a worker: %s", strerror(errno));
    }
    if (pid == 0) {
        become_worker(setup, preload, sockets[1]);
    }
    close(sockets[1]);
    *worker = (struct worker){setup, pid, sockets[0], workers};
    workers = worker;
    return worker;
}

bool worker_call(struct worker *worker, task_fn *task, struct message *message)
{
    struct request request = {offset_of(task), *message};
    return send(worker->socket, &request, sizeof request, MSG_NOSIGNAL) == sizeof request &&
           recv(worker->socket, message, sizeof *message, 0) == sizeof *message;
}

/* Cores differ in speed, so every worker measures on the same one. The thread stays where it is
 * put while it keeps running; a lasting pin would pass to the threads that gpumem starts. */
static void move_to_shared_cpu(void)
{
    cpu_set_t allowed;
    cpu_set_t last;
    if (sched_getaffinity(0, sizeof allowed, &allowed) != 0) {
        return;
    }
    int cpu = CPU_SETSIZE - 1;
    while (!CPU_ISSET(cpu, &allowed)) {
        cpu--;
    }
    CPU_ZERO(&last);
    CPU_SET(cpu, &last);
    OK(sched_setaffinity(0, sizeof last, &last));
    OK(sched_setaffinity(0, sizeof allowed, &allowed));
}

static void run_measure(struct message *message)
{
    move_to_shared_cpu();
    measure_fn *measure = function_at(message->measure);
    message->value = measure(message->argument);
}

bool worker_measure(struct worker *worker, measure_fn *measure, size_t argument, double *value)
{
    struct message message = {.measure = offset_of(measure), .argument = argument};
    bool answered = worker_call(worker, run_measure, &message);
    *value = message.value;
    return answered;
}

void stop_workers(void)
{
    for (struct worker *worker = workers; worker != NULL; worker = worker->next) {
        close(worker->socket);
    }
    while (workers != NULL) {
        struct worker *worker = workers;
        workers = worker->next;
        waitpid(worker->pid, NULL, 0);
        free(worker);
    }
}

int serve(const char *peer)
{
    load_libraries(peer);
    struct request request;
    while (recv(STDIN_FILENO, &request, sizeof request, 0) == sizeof request) {
        task_fn *task = function_at(request.task);
        task(&request.message);
        send(STDIN_FILENO, &request.message, sizeof request.message, MSG_NOSIGNAL);
    }
    stop_workers();
    return 0;
}
