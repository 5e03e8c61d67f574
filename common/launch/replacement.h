/* Which of a job's nodes `gradsum run` starts again, and when. It goes by the workers' news, since
 * the scheduler's host may be gone. Statuses are as a shell gives them. */
#pragma once

#include "common/launch/family.h"

/* Zero all but the family. */
struct job_view {
    const struct family *family;
    bool has_begun, has_ended_well;
    int loss; /* the status of a lost worker, if the job should fail before another has joined */

    /* Since when the scheduler's verdict of failure has stood, or 0. It may have been on the losing
     * side of a split, so members that go on without it overturn that. */
    double condemned_at;
};

/* What a member says sooner after a verdict may be older than that. */
#define SECONDS_FOR_NEWS 2.0

/* Of two failures, the status to report. */
static inline int status_prefer(int first, int second)
{
    return first > 1 || second == 0 ? first : second;
}

void replacement_hear(struct job_view *job, struct news news);

/* For a child that has just ended. True if that is no failure of the job's, at least so far. */
bool replacement_excuses(struct job_view *job, struct child *child, int status);

/* The child to start again next, at its `due_at`; or NULL. */
struct child *replacement_next(const struct job_view *job);

/* A replacement that has not joined yet. */
bool replacement_is_waiting(const struct child *child);

/* A worker that has not heard of the job's good end. Unless it soon does, it had been dropped. */
bool replacement_is_straggler(const struct job_view *job, const struct child *child);
