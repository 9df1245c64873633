/* Cases, checks, logs and peer processes. Links neither CUDA nor gpumem. */
#ifndef SUITE_HARNESS_H
#define SUITE_HARNESS_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/types.h>
#include <unistd.h>

#define KIB ((size_t)1 << 10)
#define MIB ((size_t)1 << 20)
#define GIB ((size_t)1 << 30)
#define COUNT(array) (sizeof(array) / sizeof((array)[0]))

/* A NULL-terminated list: arguments, or settings ("NAME=value" sets, "NAME" unsets). */
#define LIST(...) ((const char *const[]){__VA_ARGS__, NULL})

/* Cases */

enum backend { ANY_BACKEND, SIMULATOR, GPU };

/* The values of GPUMEM_INTERCEPT that the runner tries. */
enum modes { BOTH_MODES, INTERCEPT_ON, INTERCEPT_OFF };

struct test_case {
    const char *name;
    void (*body)(void);
    enum backend needs;
    enum modes modes;
    int devices;    /* the simulator provides this many; a smaller machine skips the case */
    bool exclusive; /* measures or exhausts free device memory, so runs alone on a GPU */
    bool keeps_all; /* GPUMEM_CACHE_KEEP=always, so that the first free fills a cache */
    int idle_ms;    /* GPUMEM_CACHE_IDLE, stretched as time limits are */
    int timeout;    /* seconds; 0 means 60 */
    const char *env[8];
    struct test_case *next;
};

void register_case(struct test_case *test);

#define TEST(id, ...)                                                                   \
    static void body_##id(void);                                                        \
    __attribute__((constructor)) static void register_##id(void)                        \
    {                                                                                   \
        static struct test_case test = {.name = #id, .body = body_##id, ##__VA_ARGS__}; \
        register_case(&test);                                                           \
    }                                                                                   \
    static void body_##id(void)

/* Checks. A failure ends the process, from any thread. */

_Noreturn void fail_at(const char *file, int line, const char *format, ...)
    __attribute__((format(printf, 3, 4)));
_Noreturn void skip(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* Says what this thread is doing; a failure prints it. */
void doing(const char *format, ...) __attribute__((format(printf, 1, 2)));

#define FAIL(...) fail_at(__FILE__, __LINE__, __VA_ARGS__)
#define CHECK(condition) ((condition) ? (void)0 : FAIL("%s is false", #condition))

#define CHECK_RELATION(left, op, right, text)                                              \
    do {                                                                                   \
        long left_ = (long)(left);                                                         \
        long right_ = (long)(right);                                                       \
        if (!(left_ op right_)) {                                                          \
            FAIL("%s: got %ld (%#lx) and %ld (%#lx)", text, left_, left_, right_, right_); \
        }                                                                                  \
    } while (0)
#define CHECK_EQ(left, right) CHECK_RELATION(left, ==, right, #left " == " #right)
#define CHECK_NE(left, right) CHECK_RELATION(left, !=, right, #left " != " #right)
#define CHECK_LE(left, right) CHECK_RELATION(left, <=, right, #left " <= " #right)

/* Success is 0 in CUDA, NCCL, MPL, gpumem and POSIX alike. */
#define CHECK_OK(call) CHECK_RELATION(call, ==, 0, #call " succeeds")

void check_contains_at(const char *file, int line, const char *text, const char *part);
#define CHECK_CONTAINS(text, part) check_contains_at(__FILE__, __LINE__, text, part)

/* Polls for something that another thread or process will do. */
#define WAIT_UNTIL(condition)                               \
    do {                                                    \
        double deadline_ = now() + patience(10);            \
        while (!(condition)) {                              \
            if (now() > deadline_) {                        \
                FAIL("gave up waiting for %s", #condition); \
            }                                               \
            sleep_ms(1);                                    \
        }                                                   \
    } while (0)

/* This process's gpumem log. A line that is still unread at the end fails the case. */

/* Reads the new lines and returns how many there were. */
int log_read(char *text, size_t capacity);
void log_discard(void);
void check_logged_at(const char *file, int line, const char *level, const char *part);
void check_quiet_at(const char *file, int line);

/* Exactly one new line, of that level, which holds `part` in any letter case. */
#define CHECK_LOGGED(level, part) check_logged_at(__FILE__, __LINE__, level, part)
#define CHECK_QUIET() check_quiet_at(__FILE__, __LINE__)
#define CHECK_REFUSED(call, code, cause)                    \
    do {                                                    \
        CHECK_RELATION(call, ==, code, #call " == " #code); \
        CHECK_LOGGED("error", cause);                       \
    } while (0)

/* Peers: fresh copies of this program that run its functions on request. */

struct peer {
    pid_t pid;
    int socket;
};

/* `state` travels to the peer and back. Pointers in it mean something only where they were made. */
typedef void step_fn(void *state);

struct peer peer_start(const char *const *env);
void peer_begin(struct peer peer, step_fn *step, const void *state, size_t size);
void peer_wait_at(const char *file, int line, struct peer peer, void *state, size_t size);
void peer_finish(struct peer peer);
void peer_kill(struct peer peer);
void peer_stop(struct peer peer);
void peer_resume(struct peer peer);

/* Starts the peer's program afresh under the same process id. */
void peer_replace(struct peer peer);

#define PEER_BEGIN(peer, step, state) peer_begin(peer, step, state, sizeof *(state))
#define PEER_WAIT(peer, state) peer_wait_at(__FILE__, __LINE__, peer, state, sizeof *(state))
#define ON_PEER(peer, step, state)     \
    do {                               \
        PEER_BEGIN(peer, step, state); \
        PEER_WAIT(peer, state);        \
    } while (0)

/* Runs one step in a process of its own, for settings that are read once. */
#define IN_NEW_PROCESS(env, step, state)     \
    do {                                     \
        struct peer peer_ = peer_start(env); \
        ON_PEER(peer_, step, state);         \
        peer_finish(peer_);                  \
    } while (0)

/* Other programs */

/* Returns the exit status, or 128 plus the signal; `output` gets stdout and stderr. */
int run_program(const char *const *argv, const char *const *env, char *output, size_t capacity);
int wait_for_exit(pid_t pid);

/* The path of a program or library that was built beside this one. */
const char *fixture(const char *name);

/* An empty directory, removed after the case. It is also HOME and TMPDIR. */
const char *scratch_dir(void);

/* Formats into memory that lasts as long as the process. */
const char *format_text(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* The surroundings */

bool on_simulator(void);
bool intercept_mode(void);

/* Under qemu-user, skips the case, which needs `what`. */
void skip_if_emulated(const char *what);

/* A function of libcuda.so.1 that the program does not link, with its declared type. */
void *driver_symbol(const char *name);
#define DRIVER_SYMBOL(name) driver_symbol(#name)
#define DRIVER(name) ((__typeof__(name) *)DRIVER_SYMBOL(name))
#define SIM(control) DRIVER(gpumem_sim_##control)

int files_in(const char *path);
int open_descriptors(void);
int running_threads(void);
size_t heap_bytes(void);

double now(void);
void sleep_ms(unsigned milliseconds);

/* Stretches a time limit by SUITE_SLOWDOWN. */
double patience(double seconds);

/* `quick` by default and `full` under SUITE_LONG=1. */
long rounds(long quick, long full);

/* The same for rounds that map or unmap memory, which is slow while other cases make contexts on
 * the GPU: there, the default is an eighth. */
long heavy_rounds(long quick, long full);

/* A generator's state, from SUITE_SEED and `stream`. */
uint64_t random_start(uint64_t stream);
uint64_t random_below(uint64_t *state, uint64_t bound);

/* Runs body(0) to body(count - 1) at once, each on its own thread, and waits for them. */
void run_threads(int count, void (*body)(int index));

#endif
