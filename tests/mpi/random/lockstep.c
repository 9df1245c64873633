#include "lockstep.h"

#include "kernels.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <linux/futex.h>
#include <signal.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

int ranks;

static atomic_uint *arrivals;
static unsigned patience_seconds, step;
static bool prints_steps;
static uint64_t current_seed;
static char position[320];
static struct sigaction earlier_actions[NSIG];

/* A signal handler calls this, so it only writes a line that is ready. */
static void say_position(void)
{
    abandon_kernels();
    if (write(STDOUT_FILENO, position, strlen(position)) < 0) {
        _exit(1);
    }
}

static void on_signal(int number)
{
    static const char late[] = "a step does not end\n";
    say_position();
    if (number == SIGALRM) {
        _exit(write(STDOUT_FILENO, late, sizeof late - 1) < 0 ? 2 : 1);
    }
    sigaction(number, &earlier_actions[number], NULL);
    raise(number);
}

static void share_arrivals(void)
{
    char name[64];
    snprintf(name, sizeof name, "/gpumem-random-%d-%ld", getpid(), (long)time(NULL));
    MUST(MPI_Bcast(name, sizeof name, MPI_CHAR, 0, MPI_COMM_WORLD));
    int file = shm_open(name, O_RDWR | O_CREAT, 0600);
    MUST(ftruncate(file, sizeof *arrivals));
    arrivals = mmap(NULL, sizeof *arrivals, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    MUST(arrivals == MAP_FAILED);
    close(file);
    MUST(MPI_Barrier(MPI_COMM_WORLD));
    if (rank == 0) {
        MUST(shm_unlink(name));
    }
}

void start_lockstep(unsigned patience, bool is_verbose)
{
    static const int endings[] = {SIGABRT, SIGALRM, SIGBUS, SIGSEGV, SIGTERM};
    MUST(MPI_Comm_size(MPI_COMM_WORLD, &ranks));
    if (ranks < 2 || ranks > MOST_RANKS) {
        fail("the job needs 2 to %d ranks", MOST_RANKS);
    }
    patience_seconds = patience;
    prints_steps = is_verbose && rank == 0;
    after_failure = say_position;
    for (size_t i = 0; i < COUNT(endings); i++) {
        struct sigaction action = {.sa_handler = on_signal, .sa_flags = SA_ONSTACK};
        MUST(sigaction(endings[i], &action, &earlier_actions[endings[i]]));
    }
    share_arrivals();
}

void begin_seed(uint64_t seed)
{
    current_seed = seed;
    step = 0;
}

void begin_step(const char *format, ...)
{
    char text[224];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    snprintf(position, sizeof position, "stopped at seed %" PRIu64 ", step %u: %s\n", current_seed,
             ++step, text);
    if (prints_steps) {
        printf("step %u: %s\n", step, text);
    }
    alarm(patience_seconds);
}

void move_messages(void)
{
    int found;
    MUST(MPI_Iprobe(MPI_ANY_SOURCE, MPI_ANY_TAG, MPI_COMM_WORLD, &found, MPI_STATUS_IGNORE));
}

void meet(bool moves_messages)
{
    static unsigned expected;
    expected += ranks;
    if (atomic_fetch_add(arrivals, 1) + 1 == expected) {
        syscall(SYS_futex, arrivals, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
        return;
    }
    /* An MPI may need any rank's help in any call, so each helps after a while. The length of that
     * while changes the order of events, and never the right result. */
    struct timespec pause = {.tv_nsec = moves_messages ? 50000 : 100000000};
    for (unsigned seen; (seen = atomic_load(arrivals)) < expected;) {
        if (syscall(SYS_futex, arrivals, FUTEX_WAIT, seen, &pause, NULL, 0) != 0 &&
            errno == ETIMEDOUT) {
            move_messages();
            pause.tv_nsec = 50000;
        }
    }
}
