/* The job of a group's local rank 0: puts its steps in one order for all of its processes on the
 * machine. It starts a step only when every local rank has its input ready and the descriptions
 * agree, finds it a place in the staging ring, and votes for the machine. It runs on the mesh's
 * loop 0. */
#pragma once

#include "worker/lib/runtime.h"
#include "worker/lib/stage/stage.h"

struct sequencer;

/* `vote_lane` is NULL in a job that has no lanes. Commands go to `commands`, for all local ranks.
 */
enum status sequencer_create(const struct group_info *group, struct lane *vote_lane,
                             struct stage_board *board, struct local_sink commands,
                             struct sequencer **created, struct error *error);
void sequencer_destroy(struct sequencer *sequencer);

/* The first takes LOCAL_READY and LOCAL_REPORT, and the second LOCAL_WAIT. */
void sequencer_receive(struct sequencer *sequencer, const struct local_message *message);
void sequencer_note_wait(struct sequencer *sequencer, const struct local_message *message);
