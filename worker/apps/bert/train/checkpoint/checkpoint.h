/* Saves and restores a run on one rank. A checkpoint is a Hugging Face folder that also holds the
 * optimizer's moments, any shared extras and a state.json. Notices go to stderr. */
#pragma once

#include "worker/apps/bert/data/corpus.h"
#include "worker/apps/bert/train/checkpoint/extras.h"
#include "worker/apps/bert/train/checkpoint/state.h"
#include "worker/apps/bert/train/options.h"
#include "worker/apps/bert/train/output/record.h"

struct checkpoint_run {
    const struct train_options *options;
    const struct bert_config *config;
    const struct corpus *corpus;
    struct bert_model *model;
    struct extras *extras;
    uint32_t draft; /* as for storage_begin() */
};

struct checkpoint_order {
    const char *folder;
    int64_t kept;    /* how many of the latest stay */
    int rank;        /* of the caller */
    uint64_t run_id; /* by which other ranks than 0 notice another run in the folder; or 0 */
    const struct position *position;
    const struct record *record; /* if the step's line may be missing from the metrics; or NULL */
};

/* Any ranks that see the folder may call it at once. They take turns, and one that finds the step
 * or a later one there has nothing to do. Older checkpoints go only once the new one is whole. */
enum status checkpoint_save(const struct checkpoint_run *run, const struct checkpoint_order *order,
                            struct error *error);

/* Loads the weights, moments and shared extras of the latest checkpoint that is whole. If the
 * output has no checkpoint at all, it succeeds and changes nothing. */
enum status checkpoint_resume(const struct checkpoint_run *run, struct position *position,
                              struct bert_optimizer_state *optimizer, struct error *error);

/* The parts of those two that a rank's own state has too. */
enum status checkpoint_describe(const struct checkpoint_run *run, const struct position *position,
                                struct checkpoint_state *state, struct error *error);
enum status checkpoint_write_moments(const struct checkpoint_run *run, const char *folder,
                                     struct error *error);
enum status checkpoint_read_planes(const struct checkpoint_run *run, const char *folder,
                                   struct error *error);
