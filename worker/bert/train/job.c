#include "worker/bert/train/job.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
    COMPUTER_ID_SIZE = 64
};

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
    gradsum_release(job->sum);
    return status;
}

/* On success the caller frees `*all`, which holds each rank's `size` bytes. */
static enum status gather(struct job *job, const char *own, size_t size, char **all,
                          struct error *error)
{
    *all = calloc((size_t)job->size, size);
    if (!*all)
        return FAIL_MEMORY(error, "comparing ranks");
    enum status status =
        job_check(gradsum_allgather(job->context, own, *all, size, GRADSUM_U8, NULL, NULL), error);
    if (status)
        free(*all);
    return status;
}

/* Containers on one computer have names of their own, but share its kernel's boot id. */
static void identify_computer(char id[COMPUTER_ID_SIZE])
{
    FILE *file = fopen("/proc/sys/kernel/random/boot_id", "re");
    if (!file || !fgets(id, COMPUTER_ID_SIZE, file))
        gethostname(id, COMPUTER_ID_SIZE - 1);
    if (file)
        fclose(file);
}

enum status job_count_neighbours(struct job *job, int *count, struct error *error)
{
    *count = 1;
    if (job->size == 1)
        return STATUS_OK;
    char own[COMPUTER_ID_SIZE] = "", *all;
    identify_computer(own);
    TRY(gather(job, own, sizeof own, &all, error));
    for (int rank = 0; rank < job->size; rank++)
        *count += rank != job->rank && memcmp(all + rank * sizeof own, own, sizeof own) == 0;
    free(all);
    return STATUS_OK;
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
    char *all;
    TRY(gather(job, terms, JOB_TERMS_SIZE, &all, error));
    enum status status = STATUS_OK;
    for (int rank = 1; rank < job->size && !status; rank++)
        status = compare_terms(all, all + (size_t)rank * JOB_TERMS_SIZE, rank, error);
    free(all);
    return status;
}

enum status job_broadcast(struct job *job, void *bytes, size_t size, struct error *error)
{
    if (job->size == 1)
        return STATUS_OK;
    return job_check(gradsum_broadcast(job->context, bytes, size, GRADSUM_U8, 0, NULL, NULL),
                     error);
}

enum status job_start_sum(struct job *job, void *doubles, size_t size, struct error *error)
{
    if (job->size == 1)
        return STATUS_OK;
    return job_check(gradsum_allreduce(job->context, doubles, doubles, size / sizeof(double),
                                       GRADSUM_F64, GRADSUM_SUM, NULL, &job->sum),
                     error);
}

enum status job_finish_sum(struct job *job, struct error *error)
{
    if (!job->sum)
        return STATUS_OK;
    enum status status = job_check(gradsum_wait(job->sum), error);
    gradsum_release(job->sum);
    job->sum = NULL;
    return status;
}
