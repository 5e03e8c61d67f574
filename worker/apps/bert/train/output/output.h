/* Rank 0's output folder, and everything that it reports a step to. */
#pragma once

#include "worker/apps/bert/data/corpus.h"
#include "worker/apps/bert/train/output/metrics.h"
#include "worker/apps/bert/train/output/progress.h"

struct output {
    const char *folder; /* the caller's, or `moved` */
    char moved[PATH_MAX];
    int lock;
    struct metrics metrics;
    struct progress progress;
};

#define OUTPUT_CLOSED ((struct output){.lock = -1})

/* Holds the folder against other runs if it exists, but makes and changes nothing. */
enum status output_claim(struct output *output, const char *folder, struct error *error);

/* Fails if a new run would replace a model or checkpoints. */
enum status output_check_free(const char *folder, const struct corpus *corpus, struct error *error);

/* Removes an earlier run's model, checkpoints and events from the claimed folder. */
enum status output_clear(const char *folder, const struct corpus *corpus, struct error *error);

/* Drops what the claimed folder holds about steps after `step`, which this run will take. */
enum status output_open(struct output *output, int64_t step, const struct progress_setup *setup,
                        struct error *error);

/* Call it before writing in `folder`. People rename or delete a run's folder and start another run
 * under its name, so it follows a rename, and takes a deleted folder again only if that is free. */
enum status output_follow(struct output *output, struct error *error);

enum status output_publish(struct output *output, const struct record *record, struct error *error);

/* Makes the steps so far survive a power cut, and lets other text follow on the terminal. */
enum status output_flush(struct output *output, struct error *error);

void output_close(struct output *output);
