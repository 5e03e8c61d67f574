/* The ways of summing gradients over all ranks, which --comm chooses among. A step starts each of
 * the model's buckets as the backward pass finishes it, and then waits for each in forward order.
 * One thread uses an exchange. */
#pragma once

#include "common/sum/feedback/feedback.h"
#include "worker/apps/baselines/baseline.h"
#include "worker/apps/bert/model/model.h"
#include "worker/apps/bert/train/checkpoint/extras.h"
#include "worker/apps/bert/train/job.h"

/* Each way embeds this in a struct of its own. */
struct exchange {
    const struct exchange_ops *ops;
};

/* The job, the back end, the model and the extras outlive the exchange. */
struct exchange_setup {
    struct job *job;
    struct bert_backend *backend;
    const struct bert_model *model;
    gradsum_wire wire;
    bool fifo; /* buckets travel in the order of their starts, even where priority is possible */
    enum comm_kind comm;
    struct extras *extras;
};

struct exchange_ops {
    /* Every rank calls it. If it has set `exchange`, that must be closed even after a failure. */
    enum status (*open)(const struct exchange_setup *setup, struct exchange **exchange,
                        struct error *error);

    /* Starts summing in place, after the work that is now on the back end's stream. */
    enum status (*start)(struct exchange *exchange, const struct bert_bucket *bucket, int64_t step,
                         struct error *error);

    /* Later work on the back end sees this bucket's sum. Called once all buckets have started. */
    enum status (*wait)(struct exchange *exchange, int bucket, struct error *error);

    /* May be NULL. The step whose sums were waited for is whole, and its update was not skipped. */
    void (*keep)(struct exchange *exchange);

    /* Called after job_leave() or job_regroup(), and before the model is destroyed. */
    void (*close)(struct exchange *exchange);
};

extern const struct exchange_ops push_pull_exchange, feedback_exchange, allreduce_exchange;

static inline const struct exchange_ops *exchange_for(const struct exchange_setup *setup)
{
    if (setup->comm != COMM_GRADSUM)
        return &allreduce_exchange;
    return wire_has_feedback((enum wire_format)setup->wire) ? &feedback_exchange
                                                            : &push_pull_exchange;
}

/* What the next forward pass needs first goes first. The backward pass starts them in reverse. */
static inline int32_t exchange_priority(const struct bert_bucket *bucket, bool fifo)
{
    return fifo ? bucket->index : -bucket->index;
}
