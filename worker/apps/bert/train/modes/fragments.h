/* Cuts the model's values into equal fragments, and averages one at a time over the ranks, in any
 * wire format. Error feedback's state changes only in fragments_keep(), so until then a fragment
 * can be sent again, to the same bits. */
#pragma once

#include "worker/apps/bert/train/checkpoint/extras.h"
#include "worker/apps/bert/train/job.h"

struct fragment {
    int index;
    uint64_t first, count;
};

struct fragments {
    struct job *job;
    gradsum_wire wire;
    int count;
    uint64_t value_count, room; /* of all, and of the largest */

    float *values; /* this rank's before fragments_start(), and the mean after fragments_await() */
    gradsum_handle *handle; /* NULL unless a fragment has started and is yet to be awaited */

    /* Only with error feedback. */
    struct extra *residuals, *histories;
    uint64_t history_room;
    gradsum_feedback feedback; /* with copies of a fragment's state; its count is 0 when unused */
};

/* Whatever the result, they must be closed: after job_leave() or job_regroup(). The job, the wire
 * format and the two counts are set already. */
enum status fragments_open(struct fragments *fragments, struct extras *extras, struct error *error);
void fragments_close(struct fragments *fragments);

struct fragment fragments_get(const struct fragments *fragments, int index);

/* `use_count` is as in gradsum_options. A mean that `is_last` has no later one to make up for its
 * error, so it travels as int8 in place of a format with feedback. */
enum status fragments_start(struct fragments *fragments, struct fragment part, uint32_t use_count,
                            bool is_last, struct error *error);

/* It does nothing if none has started. */
enum status fragments_await(struct fragments *fragments, struct error *error);

/* The mean of `part` is being applied. */
void fragments_keep(struct fragments *fragments, struct fragment part);
