#include "scheduler/tensors.h"

#include <search.h>
#include <stdlib.h>
#include <string.h>

#include "common/control/describe.h"

struct tensor {
    char name[MAX_NAME_BYTES + 1]; /* first, so that a name can stand for a tensor in a search */
    uint32_t id;
    int32_t priority;
    struct description description;
    const char *declared_by;
    uint32_t rank_count;
    const struct tensor *older;
};

static int compare_names(const void *one, const void *other)
{
    return strcmp(one, other);
}

static enum status add(struct tensors *tensors, const struct tensor *wanted, struct tensor **added,
                       struct error *error)
{
    if (wanted->id >= MAX_TENSORS)
        return FAIL(error, STATUS_UNSUPPORTED,
                    "%s submitted \"%s\", but a job has at most %d names", wanted->declared_by,
                    wanted->name, MAX_TENSORS);
    struct tensor *tensor = malloc(sizeof *tensor);
    if (tensor)
        *tensor = *wanted;
    if (!tensor || !tsearch(tensor, &tensors->by_name, compare_names)) {
        free(tensor);
        return FAIL_MEMORY(error, "the scheduler's tensor names");
    }
    tensors->count = (uint32_t)max_u64(tensors->count, tensor->id + 1);
    tensor->older = tensors->newest;
    tensors->newest = *added = tensor;
    return STATUS_OK;
}

enum status tensors_declare(struct tensors *tensors, const char *who, const Gs__Declare *declare,
                            Gs__TensorId *answer, struct error *error)
{
    struct tensor wanted = {.id = declare->known_id ? declare->known_id - 1 : tensors->count,
                            .priority = declare->priority,
                            .declared_by = who};
    if (strlen(declare->name) > MAX_NAME_BYTES ||
        declare->description.len != sizeof wanted.description)
        return FAIL(error, STATUS_PEER, "%s sent a malformed declaration", who);
    memcpy(wanted.name, declare->name, strlen(declare->name));
    memcpy(&wanted.description, declare->description.data, sizeof wanted.description);

    struct tensor **found = tfind(&wanted, &tensors->by_name, compare_names);
    struct tensor *tensor = found ? *found : NULL;
    if (!tensor)
        TRY(add(tensors, &wanted, &tensor, error));
    if (memcmp(&tensor->description, &wanted.description, sizeof wanted.description) != 0)
        return FAIL(error, STATUS_MISMATCH, "%s submitted \"%s\" as %s, but %s as %s%s", who,
                    tensor->name, describe(&wanted.description).text, tensor->declared_by,
                    describe(&tensor->description).text,
                    describe_shapes(&wanted.description, &tensor->description).text);

    tensor->rank_count++;
    answer->name = tensor->name;
    answer->id = tensor->id;
    answer->priority = tensor->priority;
    return STATUS_OK;
}

enum status tensors_check_shared(const struct tensors *tensors, uint32_t rank_count,
                                 struct error *error)
{
    const struct tensor *least = NULL;
    for (const struct tensor *tensor = tensors->newest; tensor; tensor = tensor->older)
        if (!least || tensor->rank_count <= least->rank_count)
            least = tensor;
    if (least && least->rank_count < rank_count)
        return FAIL(error, STATUS_MISMATCH,
                    "every rank has left, but only %u of %u submitted \"%s\", among them %s",
                    least->rank_count, rank_count, least->name, least->declared_by);
    return STATUS_OK;
}

void tensors_free(struct tensors *tensors)
{
    tdestroy(tensors->by_name, free);
}
