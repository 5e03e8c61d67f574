/* The training log on stderr: a line every few seconds, and on a terminal a bar between lines. */
#pragma once

#include "worker/apps/bert/train/output/record.h"

struct progress_setup {
    int64_t steps;
    int ranks;
    bool on_gpus;
};

struct progress {
    struct progress_setup run;
    bool terminal, bar_shown;
    double line_time, bar_time;
    int64_t skipped_in_all;

    /* Of the steps since the last line. */
    struct step_sums sums;
    struct step_times times;
    double seconds;
    int64_t steps_summed, steps_skipped;
};

void progress_init(struct progress *progress, const struct progress_setup *setup);
void progress_add(struct progress *progress, const struct record *record);

/* Wipes the bar, so that other text can follow. Also takes a zeroed progress. */
void progress_clear(struct progress *progress);
