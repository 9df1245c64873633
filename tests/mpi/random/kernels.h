/* Work on this rank's device that waits for the host, as a collective waits for a peer. */
#ifndef RANDOM_KERNELS_H
#define RANDOM_KERNELS_H

#include <stdbool.h>

enum hold {
    RUNNING_KERNEL,
    WAITING_STREAM,
};

void start_kernels(void);

/* Ends the earlier hold, if there is one, and begins another. */
void hold_device(enum hold hold);
void release_device(void);

/* Some calls wait for the device without gpumem too, such as cudaFree. While this is set, a thread
 * ends the hold soon. While it is not, a call that waits for the device never returns. */
void allow_device_waits(bool is_allowed);

/* Repeats a wait for a flag, a launch, the flag's change and a wait for the stream. A thread that
 * blocks launches until the device is idle deadlocks with it. */
void run_triggered_kernels(void);

/* Lets all work end before the process does, which MPS needs. A signal handler may call it. */
void abandon_kernels(void);

#endif
