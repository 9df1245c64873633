/* The back end, the process's resources, time and chance. */
#include "internal.h"

#include <dirent.h>
#include <dlfcn.h>
#include <malloc.h>
#include <pthread.h>
#include <stdarg.h>
#include <time.h>

static void *find_in_driver(const char *name)
{
    void *driver = dlopen("libcuda.so.1", RTLD_LAZY);
    if (driver == NULL) {
        FAIL("no driver: put the simulator's directory in LD_LIBRARY_PATH (%s)", dlerror());
    }
    return dlsym(driver, name);
}

void *driver_symbol(const char *name)
{
    void *symbol = find_in_driver(name);
    if (symbol == NULL) {
        FAIL("the driver has no %s", name);
    }
    return symbol;
}

bool on_simulator(void)
{
    const char *known = getenv("SUITE_BACKEND");
    return known != NULL ? strcmp(known, "simulator") == 0
                         : find_in_driver("gpumem_sim_counts") != NULL;
}

bool intercept_mode(void)
{
    const char *mode = getenv("GPUMEM_INTERCEPT");
    return mode == NULL || strcmp(mode, "off") != 0;
}

int files_in(const char *path)
{
    DIR *directory = opendir(path);
    CHECK(directory != NULL);
    int count = 0;
    for (struct dirent *entry; (entry = readdir(directory)) != NULL;) {
        count += strcmp(entry->d_name, ".") != 0 && strcmp(entry->d_name, "..") != 0;
    }
    closedir(directory);
    return count;
}

int open_descriptors(void)
{
    /* One of them is the listing's own. */
    return files_in("/proc/self/fd") - 1;
}

int running_threads(void)
{
    /* qemu has one thread of its own. */
    return files_in("/proc/self/task") - (getenv("SUITE_EMULATOR") != NULL);
}

size_t heap_bytes(void)
{
#if __GLIBC_PREREQ(2, 33)
    struct mallinfo2 heap = mallinfo2();
#else
    struct mallinfo heap = mallinfo();
#endif
    return (size_t)heap.uordblks + (size_t)heap.hblkhd;
}

double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec * 1e-9;
}

void sleep_ms(unsigned milliseconds)
{
    struct timespec left = {milliseconds / 1000, milliseconds % 1000 * 1000000L};
    while (nanosleep(&left, &left) != 0) {
    }
}

static long number_setting(const char *name, long fallback)
{
    const char *value = getenv(name);
    return value != NULL ? strtol(value, NULL, 0) : fallback;
}

double patience(double seconds)
{
    return seconds * (double)number_setting("SUITE_SLOWDOWN", 1);
}

long rounds(long quick, long full)
{
    return number_setting("SUITE_LONG", 0) != 0 ? full : quick;
}

long heavy_rounds(long quick, long full)
{
    return rounds(on_simulator() ? quick : (quick + 7) / 8, full);
}

uint64_t random_start(uint64_t stream)
{
    return (uint64_t)number_setting("SUITE_SEED", 1) << 32 ^ stream;
}

/* SplitMix64 */
uint64_t random_below(uint64_t *state, uint64_t bound)
{
    *state += 0x9e3779b97f4a7c15;
    uint64_t bits = *state;
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
    return (bits ^ bits >> 31) % bound;
}

const char *format_text(const char *format, ...)
{
    static char arena[256 * KIB];
    static _Atomic size_t used;
    va_list arguments;
    va_start(arguments, format);
    size_t size = (size_t)vsnprintf(NULL, 0, format, arguments) + 1;
    va_end(arguments);
    size_t end = used += size;
    CHECK(end <= sizeof arena);
    va_start(arguments, format);
    vsnprintf(arena + end - size, size, format, arguments);
    va_end(arguments);
    return arena + end - size;
}

struct worker {
    pthread_t thread;
    void (*body)(int index);
    int index;
};

static void *run_worker(void *argument)
{
    struct worker *worker = argument;
    worker->body(worker->index);
    return NULL;
}

void run_threads(int count, void (*body)(int index))
{
    struct worker workers[count];
    for (int i = 0; i < count; i++) {
        workers[i] = (struct worker){.body = body, .index = i};
        CHECK_OK(pthread_create(&workers[i].thread, NULL, run_worker, &workers[i]));
    }
    for (int i = 0; i < count; i++) {
        CHECK_OK(pthread_join(workers[i].thread, NULL));
    }
}
