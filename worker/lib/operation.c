#include "worker/lib/operation.h"

#include <inttypes.h>
#include <stdlib.h>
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
    if (operation->op >= REDUCE_COUNT)
        return FAIL(error, STATUS_ARGUMENT, "%d is not a gradsum_op", (int)operation->op);
    if (!reduction_suits(operation->op, operation->dtype))
        return FAIL(error, STATUS_ARGUMENT, "a bitwise %s takes integers, not %s",
                    reduction_name(operation->op), dtype_name(operation->dtype));
    if (operation->memory >= MEMORY_COUNT)
        return FAIL(error, STATUS_ARGUMENT, "%d is not a gradsum_memory", (int)operation->memory);
    bool takes_any = operation->collective == COLLECTIVE_RECEIVE && operation->root == ANY_SOURCE;
    if (!takes_any && (uint32_t)operation->root >= roster_worker_count(roster))
        return FAIL(error, STATUS_ARGUMENT, "the %s is %d, but ranks go from 0 to %u",
                    operation->collective >= COLLECTIVE_SEND ? "peer" : "root", operation->root,
                    roster_worker_count(roster) - 1);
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
    if (wire_codec(operation->wire)->is_for_hosts && operation->memory == MEMORY_DEVICE)
        return FAIL(error, STATUS_ARGUMENT, "only host memory can be sent as %s",
                    wire_name(operation->wire));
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
                                 uint64_t input_bytes, uint64_t output_bytes, struct error *error)
{
    uintptr_t input = (uintptr_t)request->input;
    uintptr_t output = (uintptr_t)request->output;
    if (!input || !output || input + input_bytes <= output || output + output_bytes <= input)
        return STATUS_OK;
    if (request->description.collective == COLLECTIVE_ALL_TO_ALL)
        return FAIL(error, STATUS_ARGUMENT, "the input and output of an all_to_all overlap");
    uint64_t own_block = roster->self * min_u64(input_bytes, output_bytes);
    if (input + own_block % input_bytes != output + own_block % output_bytes)
        return FAIL(error, STATUS_ARGUMENT,
                    "input and output overlap; in place, they must be equal, or the smaller must "
                    "be this rank's block of the larger");
    return STATUS_OK;
}

static uint64_t block_count(const struct operation *operation, const uint64_t *counts,
                            uint32_t rank)
{
    return counts ? counts[rank] : operation->count;
}

/* The bytes in a buffer of so many blocks. */
static enum status measure(const struct operation *operation, const uint64_t *counts,
                           uint64_t blocks, uint64_t *bytes, struct error *error)
{
    size_t size = dtype_size(operation->dtype);
    *bytes = 0;
    for (uint32_t rank = 0; rank < blocks; rank++) {
        uint64_t count = block_count(operation, counts, rank);
        if (count > (MAX_BUFFER_BYTES - *bytes) / size)
            return FAIL(error, STATUS_ARGUMENT,
                        "a count of %" PRIu64 " is more than memory can hold", count);
        *bytes += count * size;
    }
    return STATUS_OK;
}

static struct extent extent_of(const struct roster *roster, const struct description *description)
{
    switch (description->collective) {
    case COLLECTIVE_SEND:
        return (struct extent){true, false, 1, 1};
    case COLLECTIVE_RECEIVE:
        return (struct extent){false, true, 1, 1};
    case COLLECTIVE_ALL_TO_ALL:
        return (struct extent){true, true, roster_worker_count(roster),
                               roster_worker_count(roster)};
    default:
        return cut_extent(roster, description);
    }
}

static enum status take_buffers(const struct roster *roster, const struct operation *operation,
                                struct request *request, struct submission *submission,
                                struct error *error)
{
    struct extent extent = extent_of(roster, &request->description);
    size_t size = dtype_size(operation->dtype);
    uint64_t input_bytes = 0, output_bytes = 0;
    TRY(measure(operation, operation->input_counts, extent.input_blocks, &input_bytes, error));
    TRY(measure(operation, operation->output_counts, extent.output_blocks, &output_bytes, error));
    bool reads = extent.reads && input_bytes > 0, writes = extent.writes && output_bytes > 0;
    if ((reads && !operation->input) || (writes && !operation->output))
        return FAIL(error, STATUS_ARGUMENT, "the %s is NULL, but this rank needs it",
                    reads && !operation->input ? "input" : "output");
    request->input = reads ? operation->input : NULL;
    request->output = writes ? operation->output : NULL;
    *submission = (struct submission){
        .input = request->input,
        .output = request->output,
        .stream = operation->stream,
        .ring = request_is_message(request) ? NO_RING : (int)request_order(request),
        .travels_as_messages =
            request_is_message(request) || operation->collective == COLLECTIVE_ALL_TO_ALL,
        .input_bytes = input_bytes,
        .output_bytes = output_bytes,
        .host_input = request->input,
        .host_output = request->output,
    };
    if (operation->memory == MEMORY_DEVICE &&
        ((uintptr_t)request->input | (uintptr_t)request->output) % size != 0)
        return FAIL(error, STATUS_ARGUMENT, "a GPU buffer of %s must be aligned to %zu bytes",
                    dtype_name(operation->dtype), size);
    TRY(check_overlap(roster, request, input_bytes, output_bytes, error));
    request->claim = claim_of(request->input, input_bytes, request->output, output_bytes);
    if (operation->memory == MEMORY_DEVICE)
        return STATUS_OK;
    return host_buffers_check(request->input, input_bytes, request->output, output_bytes, error);
}

static struct message message_with(const struct group_info *group,
                                   const struct operation *operation, bool is_send, uint32_t rank,
                                   uint64_t count, const char *data)
{
    return (struct message){
        .is_send = is_send,
        .of_collective = operation->collective == COLLECTIVE_ALL_TO_ALL,
        .dtype = operation->dtype,
        .peer = rank == ANY_PEER ? ANY_PEER : group->roster->nodes[rank].index,
        .header = {count, operation->tag, group->id, group->roster->self},
        .roster = group->roster,
        .data = (char *)data,
    };
}

/* Each rank starts with the one after it, so that all links are busy from the first. */
static void address_blocks(const struct group_info *group, const struct operation *operation,
                           bool is_send, const char *data, struct message *messages)
{
    const uint64_t *counts = is_send ? operation->input_counts : operation->output_counts;
    uint32_t size = roster_worker_count(group->roster);
    for (uint32_t rank = 0; rank < size; rank++) {
        struct message *message = &messages[(rank + size - 1 - group->roster->self) % size];
        *message = message_with(group, operation, is_send, rank,
                                block_count(operation, counts, rank), data);
        data = data ? data + message_bytes(message) : NULL;
    }
}

static enum status make_messages(const struct group_info *group, const struct operation *operation,
                                 const struct submission *submission, struct request *request,
                                 struct error *error)
{
    uint32_t size = roster_worker_count(group->roster);
    bool is_send = operation->collective == COLLECTIVE_SEND;
    request->message_count = request_is_message(request) ? 1 : 2 * size;
    if (!(request->messages = malloc(request->message_count * sizeof *request->messages)))
        return FAIL_MEMORY(error, "an operation");
    if (request_is_message(request)) {
        *request->messages =
            message_with(group, operation, is_send, request->description.subject, operation->count,
                         is_send ? submission->host_input : submission->host_output);
    } else {
        address_blocks(group, operation, true, submission->host_input, request->messages);
        address_blocks(group, operation, false, submission->host_output, request->messages + size);
    }
    return STATUS_OK;
}

static enum status capture(struct pipeline *pipeline, struct submission *submission,
                           struct request *request, struct error *error)
{
    request->stream = submission->stream;
    request->is_awaited_on_host = pipeline->group->roster->geometry.min_machines > 0;
    request->waits = submission->ring == ORDER_CALL ? &pipeline->waits : NULL;
    request->sealed = request->description.collective == COLLECTIVE_SEND;
    return request->stage->ops->capture(request->stage, submission, &request->ticket, error);
}

static enum status submit(struct pipeline *pipeline, const struct operation *operation,
                          struct request *request, struct error *error)
{
    struct intake *intake = &pipeline->intake;
    request->process = intake->group->runtime->process;
    request->description = (struct description){
        .count = operation->collective == COLLECTIVE_ALL_TO_ALL ? 0 : operation->count,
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
    request->source = operation->source;
    struct submission submission;
    TRY(take_buffers(intake->group->roster, operation, request, &submission, error));
    TRY(stages_get(&pipeline->stages, operation->memory,
                   request->input ? request->input : request->output, &request->stage, error));
    if (request->stage->ops->capture)
        TRY(capture(pipeline, &submission, request, error));
    if (submission.travels_as_messages)
        TRY(make_messages(intake->group, operation, &submission, request, error));
    return intake_submit(intake, request, operation->name, operation->priority, error);
}

enum status operation_start(struct pipeline *pipeline, const struct operation *operation,
                            struct request **started, struct error *error)
{
    TRY(check_fields(pipeline->group->roster, operation, error));
    TRY(check_wire(operation, error));
    TRY(check_shape(operation, error));
    TRY(intake_check(&pipeline->intake, error));
    struct request *request = request_create();
    if (!request)
        return FAIL_MEMORY(error, "an operation");
    enum status status = submit(pipeline, operation, request, error);
    if (status == STATUS_OK) {
        *started = request;
        return STATUS_OK;
    }
    request_release(request);
    if (status == STATUS_DEVICE) /* the job's failure may be what stopped the GPU */
        TRY(member_check(pipeline->group->runtime->member, error));
    return status;
}
