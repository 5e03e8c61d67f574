/* Sends a vocabulary that rank 0 has read to the other ranks. */
#pragma once

#include "worker/apps/bert/text/vocabulary.h"
#include "worker/apps/bert/train/job.h"

/* Every rank calls it. The others' `vocabulary` is zeroed, and stays so if rank 0's is. Whatever
 * the result, it must be freed. */
enum status vocabulary_broadcast(struct job *job, struct vocabulary *vocabulary,
                                 struct error *error);
