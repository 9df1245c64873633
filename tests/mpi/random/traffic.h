/* Messages and windows. A function that gives a bool takes one step, or gives false if what the
 * dice chose cannot be done now. */
#ifndef RANDOM_TRAFFIC_H
#define RANDOM_TRAFFIC_H

#include "lockstep.h"
#include "places.h"

#define PLACES_PER_RANK 3

extern struct place places[MOST_RANKS][PLACES_PER_RANK];

void start_traffic(void);

/* Gives a place, which is often one of the latest message's, since an MPI remembers those. */
struct place *any_place(void);
/* Gives the segments that a message in flight or the window uses. */
segments_t busy_segments(const struct place *place);

/* Allows waits for the device if the step's own calls may make them, or an MPI without gpumem might
 * as it moves the messages in flight. */
void allow_usual_waits(bool step_may_wait);

bool begin_message(void);
bool repeat_message(void);
bool add_receiver(void);
bool advance_message(void);
bool finish_message(void);

bool use_window(void);
bool close_window(void);

#endif
