/* What is known of a step once it has ended on every rank. */
#pragma once

#include "worker/apps/bert/model/model.h"
#include "worker/apps/bert/train/position.h"

/* Above the number of every signal but the real-time ones. */
enum {
    SIGNAL_LIMIT = 32
};

/* These three hold only doubles, so that one allreduce sums each over the ranks. */
struct scores {
    struct bert_score masked, next;
};

/* Summed beside the gradients, so that whoever has a step's update also has its loss. */
struct step_sums {
    struct scores scores;
    double sequences, tokens, flops;
    double signals[SIGNAL_LIMIT]; /* the ranks that each has told to stop; 0 stands for none */
};

/* Summed after the step. If the job fails first, they stay this rank's own. */
struct step_times {
    double seconds, waiting_seconds;
};

struct record {
    struct position position; /* after the step */
    double steps_left;        /* in steps of this one's size */
    struct step_sums sums;
    struct step_times times;
    double seconds; /* by this rank's clock, without the held-out pass */
    double learning_rate, gradient_norm;
    bool skipped;
    float loss_scale;       /* for the next step */
    struct scores held_out; /* all zero unless it was measured */
};

static inline double score_loss(const struct bert_score *score)
{
    return score->loss / score->count;
}

/* A task may be off, and a small batch of long whole words may have no mask. */
static inline double scores_loss(const struct scores *scores)
{
    return (scores->masked.count > 0 ? score_loss(&scores->masked) : 0) +
           (scores->next.count > 0 ? score_loss(&scores->next) : 0);
}

static inline void score_add(struct bert_score *total, const struct bert_score *score)
{
    total->loss += score->loss;
    total->correct += score->correct;
    total->count += score->count;
}

static inline void scores_add(struct scores *total, const struct scores *scores)
{
    score_add(&total->masked, &scores->masked);
    score_add(&total->next, &scores->next);
}

static inline bool record_has_held_out(const struct record *record)
{
    return record->held_out.masked.count > 0;
}
