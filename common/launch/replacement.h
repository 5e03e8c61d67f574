/* Which of a job's nodes `gradsum run` starts again, and when. It goes by the workers' news, since
 * the scheduler's host may be gone. Statuses are as a shell gives them. */
#pragma once

#include "common/launch/family.h"

/* Zero all but the family. */
struct job_view {
    const struct family *family;
    bool has_begun, has_ended_well;
    int loss; /* the status of a lost worker, if the job should fail before another has joined */

    /* Since when the job has seemed to have failed, or 0. Unless members soon say that they go on,
     * it has. A scheduler's verdict is not enough, for it may be on the losing side of a split. */
    double doubted_at;
    bool has_verdict; /* that is why */
};

/* Of two failures, the status to report. */
static inline int status_prefer(int first, int second)
{
    return first > 1 || second == 0 ? first : second;
}

void replacement_hear(struct job_view *job, struct news news);

/* For a child that has just ended. True if that is no failure of the job's, at least so far. */
bool replacement_excuses(struct job_view *job, struct child *child, int status);

/* When a job that is doubted has failed. */
double replacement_end_of_doubt(const struct job_view *job);

/* The child to start again next, at its `due_at`; or NULL. */
struct child *replacement_next(const struct job_view *job);

/* A replacement that has not joined yet. */
bool replacement_is_waiting(const struct child *child);

/* A worker that has not heard of the job's good end. Unless it soon does, it had been dropped. */
bool replacement_is_straggler(const struct job_view *job, const struct child *child);
