/* What the harness's files and the runner share. */
#ifndef SUITE_INTERNAL_H
#define SUITE_INTERNAL_H

#include "harness.h"

enum { EXIT_SKIPPED = 77, MAX_ARGUMENTS = 72 };

const char *own_path(void);
void apply_settings(const char *const *env);

/* Starts a program that dies with this process. `output` takes its stdout and stderr. */
pid_t spawn(const char *const *argv, const char *const *env, int output, int inherited);

/* The same, with a new log file in the case's directory as its output. */
pid_t spawn_logged(const char *const *argv, const char *const *env, int inherited);

_Noreturn void replace_program(const char *const *argv);

/* Copies `argv` to `command`, behind the emulator if the program needs it. `env` may lose entries
 * to the emulator's arguments. */
void make_command(const char *const *argv, const char **env, const char **command);

void log_open(void);
void serve_steps(int socket);
int launch(const struct test_case *test);

#endif
