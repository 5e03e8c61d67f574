/* One pass over the text: the calling thread reads it in chunks, and a pool of threads does a
 * task on them. */
#pragma once

#include "worker/apps/bert/data/prepare/input/inputs.h"
#include "worker/apps/bert/data/prepare/input/pool.h"

/* Every input gives at least the chunk that ends it. Of several faults in the text, the first is
 * reported. */
enum status pass_run(const struct task *task, const struct inputs *inputs,
                     const struct prepare_options *options, struct error *error);
