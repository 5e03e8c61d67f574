/* Rank 0's output folder, and everything that it reports a step to. */
#pragma once

#include "worker/apps/bert/data/corpus.h"
#include "worker/apps/bert/train/output/metrics.h"
#include "worker/apps/bert/train/output/progress.h"

/* Within --output, for a rank that does not see rank 0's folder. It keeps that rank's checkpoint
 * apart from whatever else its machine has at the path. */
#define RESCUE_FOLDER "rescued"

struct output {
    const char *folder; /* the caller's, or `moved` */
    char moved[PATH_MAX];
    int lock;
    bool lacks_lock; /* a frozen predecessor still holds it */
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

static inline bool output_is_open(const struct output *output)
{
    return output->metrics.stream != NULL;
}

/* What a rank has when it becomes rank 0 of a running job. */
struct takeover {
    const char *folder;
    bool overwrites;
    const struct corpus *corpus;
    uint64_t run_id;
    int64_t step;
};

/* In place of output_claim() and output_open(). The folder may be the one that the job has been
 * writing to, and is then closed to the earlier rank 0. If it is another run's, that is left alone,
 * and this run goes on in its RESCUE_FOLDER. */
enum status output_take_over(struct output *output, const struct takeover *takeover,
                             const struct progress_setup *setup, struct error *error);

/* Call it before writing in `folder`. People rename or delete a run's folder and start another run
 * under its name, so it follows a rename, and takes a deleted folder again only if that is free.
 * It fails if a successor has taken over. */
enum status output_follow(struct output *output, struct error *error);

enum status output_publish(struct output *output, const struct record *record, struct error *error);

/* Makes the steps so far survive a power cut, and lets other text follow on the terminal. */
enum status output_flush(struct output *output, struct error *error);

void output_close(struct output *output);
