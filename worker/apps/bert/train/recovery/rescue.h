/* Keeps a run's training when its job fails. Every rank has the whole model, and none can tell
 * which others are left, so each makes sure that the folder it sees has the last whole step. */
#pragma once

#include "worker/apps/bert/train/trainer.h"

/* Every rank calls it before origin_start(). If any has a checkpoint in RESCUE_FOLDER that is later
 * than rank 0's, that is moved to rank 0's output folder. The others there are removed, but those
 * of another run are only renamed. A later one in the output folder of a rank that once became
 * rank 0 is fetched too, and stays there. */
enum status rescue_hand_over(struct job *job, const struct train_options *options,
                             struct error *error);

/* Every rank calls it after origin_start(). It learns whether it sees rank 0's output folder, and
 * gets what a checkpoint needs and only rank 0 has read. */
enum status rescue_prepare(struct trainer *trainer, struct error *error);

/* After any failure, once the rank has left the job. Its own failure is only logged. */
void rescue_save(struct trainer *trainer);
