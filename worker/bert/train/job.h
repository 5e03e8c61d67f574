/* The trainer's membership of a job, and the small exchanges by which ranks keep in step. In a job
 * of one, nothing is communicated. One thread uses a job. */
#pragma once

#include "worker/job_check.h"

enum {
    JOB_TERMS_SIZE = 2048
};

struct job {
    gradsum_context *context;
    int rank, size, local_rank, local_size;
    gradsum_handle *sum; /* in flight, or NULL */
};

enum status job_join(struct job *job, struct error *error);

/* If `status` is a failure, every other rank fails with its cause. Returns the first failure. Once
 * it has returned, nothing in flight touches the caller's memory. */
enum status job_leave(struct job *job, enum status status, struct error *error);

/* How many ranks, this one among them, run on this computer's cores. */
enum status job_count_neighbours(struct job *job, int *count, struct error *error);

/* `terms` are lines of "NAME VALUE", padded with zeros. Fails on every rank, naming the first line
 * that differs, unless all ranks give the same. */
enum status job_agree(struct job *job, const char terms[JOB_TERMS_SIZE], struct error *error);

/* Every rank's bytes become those of rank 0. */
enum status job_broadcast(struct job *job, void *bytes, size_t size, struct error *error);

/* Sums `size` bytes of doubles over all ranks, in place. One sum is in flight at a time. */
enum status job_start_sum(struct job *job, void *doubles, size_t size, struct error *error);
enum status job_finish_sum(struct job *job, struct error *error);
