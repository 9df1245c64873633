/* Running under qemu-user, which SUITE_EMULATOR names. Without binfmt_misc the kernel cannot start
 * the suite's programs, so the harness starts each through the emulator. */
#include "internal.h"

#include <elf.h>
#include <fcntl.h>

void skip_if_emulated(const char *what)
{
    if (getenv("SUITE_EMULATOR") != NULL) {
        skip("needs %s, which the emulator lacks", what);
    }
}

static int architecture_of(const char *program)
{
    Elf64_Ehdr header;
    int file = open(program, O_RDONLY | O_CLOEXEC);
    if (file < 0) {
        return EM_NONE;
    }
    bool whole = read(file, &header, sizeof header) == sizeof header;
    close(file);
    return whole ? header.e_machine : EM_NONE;
}

/* Returns the entry that it removed, or NULL. */
static const char *take_setting(const char **env, const char *start)
{
    while (*env != NULL && strncmp(*env, start, strlen(start)) != 0) {
        env++;
    }
    const char *taken = *env;
    for (; *env != NULL; env++) {
        env[0] = env[1];
    }
    return taken;
}

void make_command(const char *const *argv, const char **env, const char **command)
{
    size_t count = 0;
    const char *emulator = getenv("SUITE_EMULATOR");
    if (emulator != NULL && architecture_of(argv[0]) == architecture_of(own_path())) {
        command[count++] = emulator;
        /* The emulator's own loader would complain about the library. */
        const char *preload = take_setting(env, "LD_PRELOAD=");
        if (preload != NULL) {
            command[count++] = "-E";
            command[count++] = preload;
        }
    }
    for (; *argv != NULL; argv++) {
        CHECK(count < MAX_ARGUMENTS);
        command[count++] = *argv;
    }
    command[count] = NULL;
}
