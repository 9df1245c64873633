/* Reads gpumem's lines back from the file that is this process's stderr. */
#include "internal.h"

static FILE *log_file;

void log_open(void)
{
    log_file = fopen(getenv("SUITE_LOG"), "re");
    CHECK(log_file != NULL);
}

int log_read(char *text, size_t capacity)
{
    char line[4096];
    size_t used = 0;
    int count = 0;
    text[0] = '\0';
    clearerr(log_file);
    while (fgets(line, sizeof line, log_file) != NULL) {
        if (strncmp(line, "gpumem[", strlen("gpumem[")) != 0) {
            continue;
        }
        count++;
        if (used < capacity) {
            used += (size_t)snprintf(text + used, capacity - used, "%s", line);
        }
    }
    return count;
}

void log_discard(void)
{
    char nothing[1];
    log_read(nothing, sizeof nothing);
}

void check_logged_at(const char *file, int line, const char *level, const char *part)
{
    char text[2048];
    char label[32];
    int count = log_read(text, sizeof text);
    if (count != 1) {
        fail_at(file, line, "expected one %s about \"%s\", got %d lines", level, part, count);
    }
    snprintf(label, sizeof label, "] %s: ", level);
    check_contains_at(file, line, text, label);
    check_contains_at(file, line, strstr(text, label) + strlen(label), part);
}

void check_quiet_at(const char *file, int line)
{
    char text[2048];
    if (log_read(text, sizeof text) != 0) {
        fail_at(file, line, "unexpected log lines:\n%s", text);
    }
}
