/* Ending a case early, and saying why. */
#include "internal.h"

#include <stdarg.h>

static _Thread_local char activity[256];

void doing(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(activity, sizeof activity, format, arguments);
    va_end(arguments);
}

void fail_at(const char *file, int line, const char *format, ...)
{
    char message[4096];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    fprintf(stderr, "FAILED %s:%d: %s\n", basename(file), line, message);
    if (activity[0] != '\0') {
        fprintf(stderr, "  at: %s\n", activity);
    }
    _exit(EXIT_FAILURE);
}

void skip(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    fputs("skipped: ", stderr);
    vfprintf(stderr, format, arguments);
    fputs("\n", stderr);
    va_end(arguments);
    _exit(EXIT_SKIPPED);
}

void check_contains_at(const char *file, int line, const char *text, const char *part)
{
    if (strcasestr(text, part) == NULL) {
        fail_at(file, line, "\"%s\" is missing from \"%s\"", part, text);
    }
}
