#include "worker/lib/operation.h"

#include <inttypes.h>
#include <string.h>

#include "common/control/describe.h"
#include "worker/lib/intake/host_buffer.h"
#include "worker/lib/order/cut.h"

#define MAX_BUFFER_BYTES ((uint64_t)1 << 56)

static enum status check_fields(const struct roster *roster, const struct operation *operation,
                                struct error *error)
{
    if (operation->dtype >= DTYPE_PUBLIC_COUNT)
        return FAIL(error, STATUS_ARGUMENT, "%d is not a gradsum_dtype", (int)operation->dtype);
    if (operation->op > REDUCE_MAX)
        return FAIL(error, STATUS_ARGUMENT, "%d is not a gradsum_op", (int)operation->op);
    if (operation->memory >= MEMORY_COUNT)
        return FAIL(error, STATUS_ARGUMENT, "%d is not a gradsum_memory", (int)operation->memory);
    if (operation->root < 0 || (uint32_t)operation->root >= roster_worker_count(roster))
        return FAIL(error, STATUS_ARGUMENT, "the root is %d, but ranks go from 0 to %u",
                    operation->root, roster_worker_count(roster) - 1);
    const char *name = operation->name;
    if (operation->collective == COLLECTIVE_PUSH_PULL &&
        (!name || !name[0] || strlen(name) > MAX_NAME_BYTES))
        return FAIL(error, STATUS_ARGUMENT, "a push_pull needs a name of 1 to %d bytes",
                    MAX_NAME_BYTES);
    return STATUS_OK;
}

static enum status check_wire(const struct operation *operation, struct error *error)
{
    if (operation->wire >= WIRE_COUNT)
        return FAIL(error, STATUS_ARGUMENT, "%d is not a gradsum_wire", (int)operation->wire);
    if (!wire_suits(operation->wire, operation->dtype, operation->op) ||
        (operation->wire != WIRE_EXACT && !collective_reduces(operation->collective)))
        return FAIL(error, STATUS_ARGUMENT, "only a sum or a mean of f32 can be sent as %s",
                    wire_name(operation->wire));
    return STATUS_OK;
}

static enum status check_shape(const struct operation *operation, struct error *error)
{
    if (operation->dimensions > 0 && !operation->shape)
        return FAIL(error, STATUS_ARGUMENT, "the shape is NULL, but has %u dimensions",
                    operation->dimensions);
    for (uint32_t i = 0; i < operation->dimensions; i++) {
        if (operation->shape[i] < 0)
            return FAIL(error, STATUS_ARGUMENT, "dimension %u of the shape has the size %" PRId64,
                        i, operation->shape[i]);
    }
    return STATUS_OK;
}

/* Results arrive while other parts of the input are still unsent, so a result may overwrite only
 * the input that it came from. */
static enum status check_overlap(const struct roster *roster, const struct request *request,
                                 const struct extent *extent, uint64_t block, struct error *error)
{
    uintptr_t input = (uintptr_t)request->input;
    uintptr_t output = (uintptr_t)request->output;
    bool apart = input + extent->input_blocks * block <= output ||
                 output + extent->output_blocks * block <= input;
    bool in_place = input + roster->self % extent->input_blocks * block ==
                    output + roster->self % extent->output_blocks * block;
    if (!apart && extent->input_blocks > 1 && extent->output_blocks > 1)
        return FAIL(error, STATUS_ARGUMENT, "the input and output of an all_to_all overlap");
    if (input && output && !apart && !in_place)
        return FAIL(error, STATUS_ARGUMENT,
                    "input and output overlap; in place, they must be equal, or the smaller must "
                    "be this rank's block of the larger");
    return STATUS_OK;
}

static enum status take_buffers(const struct roster *roster, const struct operation *operation,
                                struct request *request, struct error *error)
{
    struct extent extent = cut_extent(roster, &request->description);
    size_t size = dtype_size(operation->dtype);
    if (operation->count == 0)
        return STATUS_OK;
    if (operation->count > MAX_BUFFER_BYTES / size / extent.input_blocks / extent.output_blocks)
        return FAIL(error, STATUS_ARGUMENT, "a count of %" PRIu64 " is more than memory can hold",
                    operation->count);
    if ((extent.reads && !operation->input) || (extent.writes && !operation->output))
        return FAIL(error, STATUS_ARGUMENT, "the %s is NULL, but this rank needs it",
                    extent.reads && !operation->input ? "input" : "output");
    request->input = extent.reads ? operation->input : NULL;
    request->output = extent.writes ? operation->output : NULL;
    if (operation->memory == MEMORY_DEVICE &&
        ((uintptr_t)request->input | (uintptr_t)request->output) % size != 0)
        return FAIL(error, STATUS_ARGUMENT, "a GPU buffer of %s must be aligned to %zu bytes",
                    dtype_name(operation->dtype), size);
    uint64_t block = operation->count * size;
    TRY(check_overlap(roster, request, &extent, block, error));
    uint64_t input_bytes = extent.input_blocks * block, output_bytes = extent.output_blocks * block;
    request->claim = claim_of(request->input, input_bytes, request->output, output_bytes);
    if (operation->memory == MEMORY_DEVICE)
        return STATUS_OK;
    return host_buffers_check(request->input, input_bytes, request->output, output_bytes, error);
}

static enum status submit(struct pipeline *pipeline, const struct operation *operation,
                          struct request *request, struct error *error)
{
    struct intake *intake = &pipeline->intake;
    request->process = intake->group->runtime->process;
    request->description = (struct description){
        .count = operation->count,
        .subject = (uint32_t)operation->root,
        .collective = operation->collective,
        .dtype = (uint8_t)operation->dtype,
        .reduction = (uint8_t)operation->op,
        .memory = (uint8_t)operation->memory,
        .wire = (uint8_t)operation->wire,
        .shape = shape_pack(operation->shape, operation->dimensions),
    };
    request->is_polled =
        description_is_brief(&request->description) && loop_may_linger(intake->group->loop);
    request->use_count = operation->use_count;
    TRY(take_buffers(intake->group->roster, operation, request, error));
    TRY(stages_get(&pipeline->stages, operation->memory,
                   request->input ? request->input : request->output, &request->stage, error));
    if (request->stage->ops->capture)
        TRY(request->stage->ops->capture(request->stage, request->input, request->output,
                                         operation->stream, &request->ticket, error));
    return intake_submit(intake, request, operation->name, operation->priority, error);
}

enum status operation_start(struct pipeline *pipeline, const struct operation *operation,
                            struct request **started, struct error *error)
{
    TRY(check_fields(pipeline->group->roster, operation, error));
    TRY(check_wire(operation, error));
    TRY(check_shape(operation, error));
    struct request *request = request_create();
    if (!request)
        return FAIL_MEMORY(error, "an operation");
    enum status status = submit(pipeline, operation, request, error);
    if (status == STATUS_OK)
        *started = request;
    else
        request_release(request);
    return status;
}
