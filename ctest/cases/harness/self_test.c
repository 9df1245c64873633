/* The harness notices failures, and carries settings and state. */
#include "harness.h"

TEST(every_way_to_fail_is_reported, .modes = INTERCEPT_ON)
{
    static const char *const expected[][2] = {
        {"false_check", "got 2 (0x2) and 3 (0x3)"},
        {"crash", "abort"},
        {"hang", "still running"},
        {"unread_log_line", "unexpected log lines"},
        {"two_log_lines", "got 2 lines"},
        {"failing_peer", "peer 1: FAILED"},
    };
    for (size_t i = 0; i < COUNT(expected); i++) {
        char output[1024];
        doing("%s", expected[i][0]);
        CHECK_EQ(run_program(LIST(fixture("failing-cases"), expected[i][0]),
                             LIST("SUITE_WRAPPER", "SUITE_LONG", "SUITE_SLOWDOWN"), output,
                             sizeof output),
                 1);
        CHECK_CONTAINS(output, expected[i][1]);
    }
}

static void add_settings(void *state)
{
    CHECK(getenv("DROPPED") == NULL);
    *(int *)state += atoi(getenv("INHERITED")) + atoi(getenv("REPLACED"));
}

TEST(a_peer_has_its_own_settings, .modes = INTERCEPT_ON,
     .env = {"INHERITED=10", "REPLACED=100", "DROPPED=1"})
{
    int sum = 1;
    IN_NEW_PROCESS(LIST("REPLACED=200", "DROPPED"), add_settings, &sum);
    CHECK_EQ(sum, 211);
}
