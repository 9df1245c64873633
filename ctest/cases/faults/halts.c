/* Other cases kill and stop peers at any moment, which must not stall the simulator itself. */
#include "support.h"

#include <pthread.h>

static void allocate_and_free(void)
{
    CHECK_OK(cudaFree(cuda_alloc(PAGE)));
}

static void *call_the_driver_for_ever(void *unused)
{
    use_device(0);
    for (;;) {
        free_device_bytes();
        allocate_and_free();
    }
    return unused;
}

static void step_keep_calling(void *state)
{
    (void)state;
    pthread_t thread;
    use_device(0);
    CHECK_OK(pthread_create(&thread, NULL, call_the_driver_for_ever, NULL));
}

static struct peer start_busy_peer(void)
{
    char nothing = 0;
    struct peer peer = peer_start(NULL);
    ON_PEER(peer, step_keep_calling, &nothing);
    return peer;
}

TEST(a_peer_killed_in_a_driver_call_stalls_nobody, .needs = SIMULATOR, .modes = INTERCEPT_ON,
     .timeout = 20)
{
    use_device(0);
    size_t before = free_device_bytes();
    for (long round = 0; round < rounds(20, 200); round++) {
        struct peer peer = start_busy_peer();
        sleep_ms(20);
        peer_kill(peer);
        allocate_and_free();
        CHECK_EQ(free_device_bytes(), before);
    }
}

TEST(a_peer_stopped_in_a_driver_call_stalls_nobody, .needs = SIMULATOR, .modes = INTERCEPT_ON,
     .timeout = 20)
{
    use_device(0);
    size_t before = free_device_bytes();
    struct peer peer = start_busy_peer();
    for (long round = 0; round < rounds(50, 1000); round++) {
        sleep_ms(2);
        peer_stop(peer);
        allocate_and_free();
        CHECK_LE(before - PAGE, free_device_bytes());
        peer_resume(peer);
    }
    peer_kill(peer);
}
