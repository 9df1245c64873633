/* Cases that must not pass. */
#include "harness.h"

TEST(false_check)
{
    CHECK_EQ(1 + 1, 3);
}

TEST(crash)
{
    abort();
}

TEST(hang, .timeout = 1)
{
    pause();
}

TEST(unread_log_line)
{
    fputs("gpumem[pid 1] warning: surprise\n", stderr);
}

TEST(two_log_lines)
{
    fputs("gpumem[pid 1] error: cause\ngpumem[pid 1] error: cause\n", stderr);
    CHECK_LOGGED("error", "cause");
}

static void fail_in_peer(void *state)
{
    CHECK_EQ(*(int *)state, 2);
}

TEST(failing_peer)
{
    int number = 1;
    IN_NEW_PROCESS(NULL, fail_in_peer, &number);
}
