/* The optimizer's settings from step to step. */
#pragma once

#include "worker/apps/bert/train/options.h"

/* `step` counts from 0. */
struct bert_update schedule_update(const struct train_options *options, int64_t step);
