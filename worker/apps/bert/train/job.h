/* The trainer's membership of a job, and the small exchanges by which ranks keep in step. In a job
 * of one, nothing is communicated. One thread uses a job. */
#pragma once

#include "worker/lib/job_check.h"

enum {
    JOB_TERMS_SIZE = 2048,
    JOB_MOST_SUMS = 2,
};

struct job {
    gradsum_context *context;
    int rank, size, local_rank, local_size;
    gradsum_handle *sums[JOB_MOST_SUMS]; /* in flight */
    int sum_count;
};

enum status job_join(struct job *job, struct error *error);

/* If `status` is a failure, every other rank fails with its cause. Returns the first failure. Once
 * it has returned, nothing in flight touches the caller's memory. */
enum status job_leave(struct job *job, enum status status, struct error *error);

/* Fails if the job has ended. */
enum status job_check_going(struct job *job, struct error *error);

enum status job_barrier(struct job *job, struct error *error);

/* `*all` gets each rank's `size` bytes, for the caller to free. It is NULL after a failure. */
enum status job_gather(struct job *job, const void *own, size_t size, void **all,
                       struct error *error);

/* `terms` are lines of "NAME VALUE", padded with zeros. Fails on every rank, naming the first line
 * that differs, unless all ranks give the same. */
enum status job_agree(struct job *job, const char terms[JOB_TERMS_SIZE], struct error *error);

/* Every rank's bytes become those of rank 0, or of `root`. */
enum status job_broadcast(struct job *job, void *bytes, size_t size, struct error *error);
enum status job_broadcast_from(struct job *job, int root, void *bytes, size_t size,
                               struct error *error);

/* Sums `size` bytes of doubles over all ranks, in place. Up to JOB_MOST_SUMS may be in flight. */
enum status job_start_sum(struct job *job, void *doubles, size_t size, struct error *error);
enum status job_finish_sums(struct job *job, struct error *error);
