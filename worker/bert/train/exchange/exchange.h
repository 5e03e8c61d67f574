/* The ways of summing gradients over all ranks, which --comm chooses among. A step starts each of
 * the model's buckets as the backward pass finishes it, and then finishes them all. One thread uses
 * an exchange. */
#pragma once

#include "worker/bert/model/model.h"
#include "worker/bert/train/job.h"

/* Each way embeds this in a struct of its own. */
struct exchange {
    const struct exchange_ops *ops;
};

struct exchange_ops {
    /* Every rank calls it. The job and the back end outlive the exchange. If it has set
     * `exchange`, that must be closed even after a failure. */
    enum status (*open)(struct job *job, const struct bert_backend *backend, int bucket_count,
                        struct exchange **exchange, struct error *error);

    /* Starts summing in place, after the work that is now on the back end's stream. */
    enum status (*start)(struct exchange *exchange, const struct bert_bucket *bucket,
                         struct error *error);

    /* Later work on the back end sees the sums of all buckets. */
    enum status (*finish)(struct exchange *exchange, struct error *error);

    /* Called after job_leave(), and before the model is destroyed. */
    void (*close)(struct exchange *exchange);
};

/* Both are indexed by --comm, and the names end with NULL. */
extern const char *const exchange_names[];
extern const struct exchange_ops *const exchange_ways[];

extern const struct exchange_ops push_pull_exchange, nccl_exchange;
