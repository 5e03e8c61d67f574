#include "worker/apps/bert/train/job.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>

enum status job_join(struct job *job, struct error *error)
{
    *job = (struct job){0};
    TRY(job_check(gradsum_init(NULL, &job->context), error));
    job->rank = gradsum_rank(job->context);
    job->size = gradsum_size(job->context);
    job->local_rank = gradsum_local_rank(job->context);
    job->local_size = gradsum_local_size(job->context);
    return STATUS_OK;
}

enum status job_leave(struct job *job, enum status status, struct error *error)
{
    if (status)
        gradsum_abort(job->context, error->message);
    gradsum_status left = gradsum_finalize(job->context);
    if (!status)
        status = job_check(left, error);
    while (job->sum_count > 0)
        gradsum_release(job->sums[--job->sum_count]);
    return status;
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

enum status job_agree(struct job *job, const char terms[JOB_TERMS_SIZE], struct error *error)
{
    if (job->size == 1)
        return STATUS_OK;
    void *all;
    TRY(job_gather(job, terms, JOB_TERMS_SIZE, &all, error));
    enum status status = STATUS_OK;
    for (int rank = 1; rank < job->size && !status; rank++)
        status = compare_terms(all, (char *)all + (size_t)rank * JOB_TERMS_SIZE, rank, error);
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
    assert(job->sum_count < JOB_MOST_SUMS);
    TRY(job_check(gradsum_allreduce(job->context, doubles, doubles, size / sizeof(double),
                                    GRADSUM_F64, GRADSUM_SUM, NULL, &job->sums[job->sum_count]),
                  error));
    job->sum_count++;
    return STATUS_OK;
}

enum status job_finish_sums(struct job *job, struct error *error)
{
    for (; job->sum_count > 0; job->sum_count--) {
        TRY(job_check(gradsum_wait(job->sums[job->sum_count - 1]), error));
        gradsum_release(job->sums[job->sum_count - 1]);
    }
    return STATUS_OK;
}
