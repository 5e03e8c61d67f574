/* Which samples each step takes, and which of them are this rank's. A run has one phase, or ends
 * with a second one at a longer length. One thread uses a feed. */
#pragma once

#include "worker/apps/bert/data/loader.h"
#include "worker/apps/bert/train/options.h"
#include "worker/apps/bert/train/position.h"

struct phase {
    uint64_t global_batch;
    int micro_batch;
    struct sampler training, held_out;
    struct loader *loader; /* of training batches */
};

struct feed {
    struct corpus training, held_out;
    struct phase phases[2];
    int phase_count;
    int64_t steps, first_phase_steps;
    int rank, ranks;
    bool steps_alone; /* a rank's loss is the mean over its own share */
};

/* This rank's part of some samples, in nearly equal micro-batches. */
struct share {
    struct sample_range samples;
    uint64_t micro_batches; /* at least 1, so that a rank with no samples takes part in the sums */
};

struct plan {
    int64_t step; /* from 0 */
    const struct phase *phase;
    struct share share;
    uint64_t masked_total, next_total;
    struct position after;
};

/* Whatever the result, the feed must be closed. */
enum status feed_open(struct feed *feed, const struct train_options *options, int rank, int ranks,
                      struct error *error);

/* Also takes a zeroed feed. */
void feed_close(struct feed *feed);

/* Chooses the fewest equal micro-batches of at most `most` sequences, or of as many tokens in the
 * second phase. Returns room for those of either phase. */
struct bert_limits feed_fit(struct feed *feed, int most);

/* Starts the loaders, after the last feed_fit(). */
enum status feed_start(struct feed *feed, struct error *error);

/* Steps count from 0. */
const struct phase *feed_phase(const struct feed *feed, int64_t step);

/* Plans the step that follows `position`, and has its batches loaded ahead. */
struct plan feed_plan(const struct feed *feed, const struct position *position);

/* Its two halves, for any rank's part. Any thread may call the first. */
struct plan feed_plan_part(const struct feed *feed, const struct position *position, int rank);
void feed_expect(const struct plan *plan);

struct share feed_share(const struct feed *feed, const struct phase *phase,
                        struct sample_range samples);
struct sample_range share_micro_batch(const struct share *share, uint64_t index);

/* The work that remains after a planned step, in steps of its size. */
double feed_steps_left(const struct feed *feed, const struct plan *plan);
