#include "worker/apps/bert/train/job.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>

static void read_ranks(struct job *job)
{
    job->rank = gradsum_rank(job->context);
    job->size = gradsum_size(job->context);
    job->local_rank = gradsum_local_rank(job->context);
    job->local_size = gradsum_local_size(job->context);
    job->min_size = gradsum_min_size(job->context);
    job->max_staleness = job_communicates(job) ? gradsum_max_staleness(job->context) : 0;
}

static void forget_sums(struct job *job)
{
    while (job->sum_count > 0)
        gradsum_release(job->sums[--job->sum_count].handle);
}

enum status job_join(struct job *job, struct error *error)
{
    *job = (struct job){0};
    TRY(job_check(gradsum_init(NULL, &job->context), error));
    read_ranks(job);
    return STATUS_OK;
}

enum status job_leave(struct job *job, enum job_exit how, enum status status, struct error *error)
{
    bool alone = how == JOB_EXIT_ALONE;
    if (status)
        (alone ? gradsum_abort_machine : gradsum_abort)(job->context, error->message);
    gradsum_status left = (alone && !status ? gradsum_leave : gradsum_finalize)(job->context);
    if (!status)
        status = job_check(left, error);
    forget_sums(job);
    return status;
}

enum status job_commit(struct job *job, struct error *error)
{
    return job_is_elastic(job) ? job_check(gradsum_commit(job->context), error) : STATUS_OK;
}

enum status job_regroup(struct job *job, struct error *error)
{
    TRY(job_check(gradsum_regroup(&job->context), error));
    forget_sums(job);
    read_ranks(job);
    return STATUS_OK;
}

enum status job_check_going(struct job *job, struct error *error)
{
    return job_check(gradsum_check(job->context), error);
}

enum status job_barrier(struct job *job, struct error *error)
{
    return job->size == 1 ? STATUS_OK : job_check(gradsum_barrier(job->context, NULL, NULL), error);
}

enum status job_gather(struct job *job, const void *own, size_t size, void **all,
                       struct error *error)
{
    *all = calloc((size_t)job->size, size);
    if (!*all)
        return FAIL_MEMORY(error, "comparing ranks");
    enum status status =
        job_check(gradsum_allgather(job->context, own, *all, size, GRADSUM_U8, NULL, NULL), error);
    if (status) {
        free(*all);
        *all = NULL;
    }
    return status;
}

static enum status compare_terms(const char *first, const char *other, int rank,
                                 struct error *error)
{
    size_t line = 0;
    for (size_t i = 0; i < JOB_TERMS_SIZE; i++) {
        if (first[i] != other[i])
            return FAIL(error, STATUS_MISMATCH,
                        "rank %d has %.*s, but rank 0 has %.*s; all ranks need the same data and "
                        "options",
                        rank, (int)strcspn(other + line, "\n"), other + line,
                        (int)strcspn(first + line, "\n"), first + line);
        if (first[i] == '\n')
            line = i + 1;
    }
    return STATUS_OK;
}

enum status job_agree(struct job *job, const char terms[JOB_TERMS_SIZE], bool is_running,
                      struct error *error)
{
    if (job->size == 1)
        return STATUS_OK;
    void *all;
    TRY(job_gather(job, terms, JOB_TERMS_SIZE, &all, error));
    enum status status = STATUS_OK;
    for (int rank = 1; rank < job->size && !status; rank++) {
        if (!is_running || rank == job->rank)
            status = compare_terms(all, (char *)all + (size_t)rank * JOB_TERMS_SIZE, rank, error);
    }
    free(all);
    return status;
}

enum status job_broadcast(struct job *job, void *bytes, size_t size, struct error *error)
{
    return job_broadcast_from(job, 0, bytes, size, error);
}

enum status job_broadcast_from(struct job *job, int root, void *bytes, size_t size,
                               struct error *error)
{
    if (job->size == 1)
        return STATUS_OK;
    return job_check(gradsum_broadcast(job->context, bytes, size, GRADSUM_U8, root, NULL, NULL),
                     error);
}

enum status job_start_sum(struct job *job, void *doubles, size_t size, struct error *error)
{
    if (job->size == 1)
        return STATUS_OK;
    assert(job->sum_count < JOB_MOST_SUMS && size <= sizeof job->sums->values);
    struct job_sum *sum = &job->sums[job->sum_count];
    *sum = (struct job_sum){.result = doubles, .size = size};
    memcpy(sum->values, doubles, size);
    TRY(job_check(gradsum_allreduce(job->context, sum->values, sum->values, size / sizeof(double),
                                    GRADSUM_F64, GRADSUM_SUM, NULL, &sum->handle),
                  error));
    job->sum_count++;
    return STATUS_OK;
}

enum status job_finish_sums(struct job *job, struct error *error)
{
    for (; job->sum_count > 0; job->sum_count--) {
        struct job_sum *sum = &job->sums[job->sum_count - 1];
        TRY(job_check(gradsum_wait(sum->handle), error));
        gradsum_release(sum->handle);
        memcpy(sum->result, sum->values, sum->size);
    }
    return STATUS_OK;
}
