#include "worker/apps/bert/train/ranks/drift.h"

#include <stdlib.h>
#include <xxhash.h>

bool drift_check_is_due(int64_t step)
{
    return step == 3 || step == 30 || step == 300 || step % 1000 == 0;
}

static enum status digest_parameter(struct bert_model *model, int index, uint64_t *digest,
                                    struct error *error)
{
    const struct bert_parameter *parameter = bert_model_parameter(model, index);
    float *values = calloc(parameter->count, sizeof *values);
    if (!values)
        return FAIL_MEMORY(error, parameter->name);
    enum status status =
        bert_model_read(model, parameter->name, BERT_WEIGHTS, values, parameter->count, error);
    *digest = XXH3_64bits(values, parameter->count * sizeof *values);
    free(values);
    return status;
}

static enum status compare(const struct bert_model *model, const uint64_t *digests, int ranks,
                           struct error *found)
{
    int parameters = bert_model_parameter_count(model), count = parameters + 1;
    for (int rank = 1; rank < ranks; rank++) {
        for (int i = 0; i < count; i++) {
            if (digests[(size_t)rank * count + i] != digests[i])
                return FAIL(found, STATUS_MISMATCH, "rank %d's \"%s\" differs from rank 0's", rank,
                            i < parameters ? bert_model_parameter(model, i)->name : "extras");
        }
    }
    return STATUS_OK;
}

enum status drift_find(struct job *job, struct bert_model *model, const struct extras *extras,
                       struct error *found, struct error *error)
{
    found->status = STATUS_OK;
    if (job->size == 1)
        return STATUS_OK;
    int parameters = bert_model_parameter_count(model), count = parameters + 1;
    uint64_t *own = calloc((size_t)count, sizeof *own);
    if (!own)
        return FAIL_MEMORY(error, "comparing ranks");
    own[parameters] = extras_digest(extras);
    void *all = NULL;
    enum status status = STATUS_OK;
    for (int i = 0; !status && !extras->anchor && i < parameters; i++)
        status = digest_parameter(model, i, &own[i], error);
    if (!status)
        status = job_gather(job, own, count * sizeof *own, &all, error);
    if (!status)
        compare(model, all, job->size, found);
    free(all);
    free(own);
    return status;
}
