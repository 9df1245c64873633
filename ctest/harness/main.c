/* The command line of every cases-* program. */
#include "internal.h"

static struct test_case *first_case;

void register_case(struct test_case *test)
{
    struct test_case **end = &first_case;
    for (; *end != NULL; end = &(*end)->next) {
        if (strcmp((*end)->name, test->name) == 0) {
            FAIL("two cases are called %s", test->name);
        }
    }
    *end = test;
}

static const struct test_case *find_case(const char *name)
{
    for (const struct test_case *test = first_case; test != NULL; test = test->next) {
        if (strcmp(test->name, name) == 0) {
            return test;
        }
    }
    FAIL("no case is called %s", name);
}

static void list_cases(void)
{
    static const char *const modes[] = {"both", "on", "off"};
    for (const struct test_case *test = first_case; test != NULL; test = test->next) {
        bool alone = test->exclusive && test->needs != SIMULATOR;
        printf("%s %s %s\n", test->name, modes[test->modes], alone ? "exclusive" : "shared");
    }
}

int main(int argc, char **argv)
{
    if (argc == 2 && strcmp(argv[1], "--list") == 0) {
        list_cases();
    } else if (argc == 2 && argv[1][0] != '-') {
        return launch(find_case(argv[1]));
    } else if (argc == 3 && strcmp(argv[1], "--body") == 0) {
        log_open();
        find_case(argv[2])->body();
        CHECK_QUIET();
    } else if (argc == 3 && strcmp(argv[1], "--peer") == 0) {
        log_open();
        serve_steps(atoi(argv[2]));
        CHECK_QUIET();
    } else {
        fprintf(stderr, "usage: %s --list | CASE\n", argv[0]);
        return 2;
    }
    return EXIT_SUCCESS;
}
