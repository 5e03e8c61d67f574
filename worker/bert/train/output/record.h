/* What is known of a step once it has ended on every rank. */
#pragma once

#include "worker/bert/model/model.h"

/* These two hold only doubles, so that one allreduce sums them over the ranks. */
struct scores {
    struct bert_score masked, next;
};

struct step_sums {
    struct scores scores;
    double tokens, flops;
    double seconds, waiting_seconds;
};

struct record {
    int64_t step; /* steps done, this one among them */
    struct step_sums sums;
    double seconds; /* by this rank's clock, without the held-out pass */
    double epoch;   /* passes over the corpus so far */
    double learning_rate, gradient_norm;
    bool skipped;
    struct scores held_out; /* all zero unless it was measured */
};

static inline double score_loss(const struct bert_score *score)
{
    return score->loss / score->count;
}

static inline double scores_loss(const struct scores *scores)
{
    return score_loss(&scores->masked) + score_loss(&scores->next);
}

static inline bool record_has_held_out(const struct record *record)
{
    return record->held_out.masked.count > 0;
}
