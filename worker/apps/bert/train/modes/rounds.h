/* The background rounds of asynchronous training. A thread sums whatever changes in weights the
 * ranks have made since the last round, zeros included, and adds them to the *shared* weights.
 *
 * A rank trains on a forecast of those, in which the others have moved as it has since then.
 * Otherwise all ranks would correct the same error, and together overshoot.
 *
 * The work is numbered *tickets*, one for each of a rank's steps. A rank holds at most the job's
 * staleness of them, and gets a new one for each that a round has merged. So fast ranks take more,
 * each is taken once, and no rank gets further ahead of the shared weights than that.
 *
 * Until rounds_close(), only the thread makes collectives, and only the caller uses the model. */
#pragma once

#include "worker/apps/bert/train/job.h"
#include "worker/apps/bert/train/output/record.h"

/* Of some tickets. It holds only doubles, so that one allreduce sums it. */
struct ticket_sums {
    struct step_sums sums;
    struct step_times times;
    double gradient_norm, skipped, loss_scale;
};

static inline void ticket_sums_add(struct ticket_sums *total, const struct ticket_sums *more,
                                   double factor)
{
    double to[sizeof *total / sizeof(double)], from[COUNT_OF(to)];
    memcpy(to, total, sizeof to);
    memcpy(from, more, sizeof from);
    for (size_t i = 0; i < COUNT_OF(to); i++)
        to[i] += factor * from[i];
    memcpy(total, to, sizeof to);
}

struct rounds_setup {
    struct job *job;
    struct bert_model *model;
    gradsum_wire wire;

    /* A multiple of the job's size. Once a rank reports a signal, they end at the next one. */
    int64_t ticket_count;

    /* Called on the thread after each round, alike on all ranks. A failure ends the rounds. */
    enum status (*merged)(void *user, const struct ticket_sums *sums, int64_t tickets,
                          struct error *error);
    void *user;
};

struct rounds;

/* Every rank calls it, with equal weights. If it has set `rounds`, that must be closed. */
enum status rounds_open(const struct rounds_setup *setup, struct rounds **rounds,
                        struct error *error);

/* Waits for a ticket, and brings the model's weights up to date. It gives -1 once every rank's
 * tickets have been merged. */
enum status rounds_take(struct rounds *rounds, int64_t *ticket, struct error *error);

/* Hands in what has changed in the model's weights since then. */
enum status rounds_give(struct rounds *rounds, const struct ticket_sums *sums, struct error *error);

/* Leaves the shared weights in the model. Returns the first failure, of which `status` is one. */
enum status rounds_close(struct rounds *rounds, enum status status, struct error *error);
