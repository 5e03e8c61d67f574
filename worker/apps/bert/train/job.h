/* The trainer's membership of a job, and the small exchanges by which ranks keep in step. In a job
 * of one, nothing is communicated. One thread uses a job. */
#pragma once

#include <stdbool.h>

#include "worker/lib/job_check.h"

enum {
    JOB_TERMS_SIZE = 2048,
    JOB_MOST_SUMS = 2,
    JOB_MOST_SUMMED = 64,
};

/* A failed operation may leave anything in its buffer, so that is not the caller's. */
struct job_sum {
    gradsum_handle *handle;
    double values[JOB_MOST_SUMMED];
    void *result;
    size_t size;
};

struct job {
    gradsum_context *context;
    int rank, size, local_rank, local_size;
    int min_size;                       /* 0 unless the job is elastic */
    int max_staleness;                  /* 0 unless training is asynchronous */
    struct job_sum sums[JOB_MOST_SUMS]; /* in flight */
    int sum_count;
};

enum job_exit {
    JOB_EXIT_TOGETHER, /* a failure ends the job, and every other rank fails with its cause */
    JOB_EXIT_ALONE,    /* an elastic job goes on without this machine */
};

static inline bool job_is_elastic(const struct job *job)
{
    return job->min_size > 0;
}

/* Whether it has other ranks, or may get some. */
static inline bool job_communicates(const struct job *job)
{
    return job->size > 1 || job_is_elastic(job);
}

enum status job_join(struct job *job, struct error *error);

/* Returns the first failure. By then, nothing in flight touches the caller's memory. */
enum status job_leave(struct job *job, enum job_exit how, enum status status, struct error *error);

/* As gradsum_commit(). In a job that is not elastic it does nothing. */
enum status job_commit(struct job *job, struct error *error);

/* After STATUS_REGROUPED. It takes the new context and ranks, and forgets the sums in flight. */
enum status job_regroup(struct job *job, struct error *error);

/* Fails if the job has ended or regrouped. */
enum status job_check_going(struct job *job, struct error *error);

enum status job_barrier(struct job *job, struct error *error);

/* `*all` gets each rank's `size` bytes, for the caller to free. It is NULL after a failure. */
enum status job_gather(struct job *job, const void *own, size_t size, void **all,
                       struct error *error);

/* `terms` are lines of "NAME VALUE", padded with zeros. Fails on every rank, naming the first line
 * that differs, unless all ranks give the same. In a job that `is_running`, it fails only on those
 * that differ from rank 0. */
enum status job_agree(struct job *job, const char terms[JOB_TERMS_SIZE], bool is_running,
                      struct error *error);

/* Every rank's bytes become those of rank 0, or of `root`. */
enum status job_broadcast(struct job *job, void *bytes, size_t size, struct error *error);
enum status job_broadcast_from(struct job *job, int root, void *bytes, size_t size,
                               struct error *error);

/* Sums `size` bytes of doubles over all ranks. They change only in job_finish_sums(), and only to
 * their sums. Up to JOB_MOST_SUMS may be in flight. */
enum status job_start_sum(struct job *job, void *doubles, size_t size, struct error *error);
enum status job_finish_sums(struct job *job, struct error *error);
