/* Worker processes: copies of this program that run its functions on request. */
#include "bench.h"

#include <dlfcn.h>
#include <errno.h>
#include <link.h>
#include <sched.h>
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

static struct worker *workers;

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
    const char *preload = setup->preload == NULL ? "" : library_path(setup->preload);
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
