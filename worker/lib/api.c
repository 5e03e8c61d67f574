/* The public interface: checks what callers pass, and turns errors into statuses with a message. */
#include "gradsum.h"

#include <math.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/base/descriptors.h"
#include "common/sum/feedback/feedback.h"
#include "worker/lib/context.h"
#include "worker/lib/operation.h"

#define SAME(public, private) _Static_assert((int)(public) == (int)(private), #public)
SAME(GRADSUM_PENDING, STATUS_PENDING);
SAME(GRADSUM_ERROR_MISMATCH, STATUS_MISMATCH);
SAME(GRADSUM_ERROR_DEVICE, STATUS_DEVICE);
SAME(GRADSUM_REGROUPED, STATUS_REGROUPED);
SAME(GRADSUM_BF16, DTYPE_BF16);
SAME(GRADSUM_U8, DTYPE_U8);
SAME(GRADSUM_PRODUCT, REDUCE_PRODUCT);
SAME(GRADSUM_ANY_SOURCE, ANY_SOURCE);
SAME(GRADSUM_MEMORY_CUDA, MEMORY_DEVICE);
SAME(GRADSUM_WIRE_INT8, WIRE_INT8);
SAME(GRADSUM_WIRE_TOPK, WIRE_TOPK);

static _Thread_local struct error last_error;

/* Every call compares it, and getpid() is a system call. */
static pid_t own_process;

static void note_process(void)
{
    own_process = getpid();
}

__attribute__((constructor)) static void follow_forks(void)
{
    note_process();
    pthread_atfork(NULL, NULL, note_process);
    pthread_atfork(NULL, NULL, descriptors_close_private);
}

static struct group *group_of(const gradsum_context *context)
{
    return (struct group *)context;
}

static gradsum_status publish(enum status status, const struct error *error)
{
    if (status != STATUS_OK && status != STATUS_PENDING)
        last_error = *error;
    return (gradsum_status)status;
}

const char *gradsum_version(void)
{
    return GRADSUM_VERSION_STRING;
}

const char *gradsum_status_name(gradsum_status status)
{
    static const char *const names[] = {
        [GRADSUM_OK] = "ok",
        [GRADSUM_PENDING] = "pending",
        [GRADSUM_ERROR_ARGUMENT] = "bad argument",
        [GRADSUM_ERROR_SETTING] = "bad setting",
        [GRADSUM_ERROR_MEMORY] = "out of memory",
        [GRADSUM_ERROR_SYSTEM] = "system error",
        [GRADSUM_ERROR_TIMEOUT] = "timeout",
        [GRADSUM_ERROR_MISMATCH] = "mismatch",
        [GRADSUM_ERROR_PEER] = "lost peer",
        [GRADSUM_ERROR_UNSUPPORTED] = "unsupported",
        [GRADSUM_ERROR_ABORTED] = "aborted",
        [GRADSUM_ERROR_DEVICE] = "device error",
        [GRADSUM_REGROUPED] = "regrouped",
    };
    return (size_t)status < COUNT_OF(names) ? names[status] : "unknown status";
}

const char *gradsum_last_error(void)
{
    return last_error.message;
}

/* Copies an option struct of an older or newer program into a zeroed one of ours. */
static enum status read_options(void *ours, size_t size, const void *given, struct error *error)
{
    enum {
        LARGEST = 4096
    };
    if (!given)
        return STATUS_OK;
    size_t given_size = *(const size_t *)given;
    if (given_size < sizeof given_size || given_size > LARGEST)
        return FAIL(error, STATUS_ARGUMENT, "options must have struct_size set, not %zu",
                    given_size);
    for (size_t i = size; i < given_size; i++) {
        if (((const char *)given)[i])
            return FAIL(error, STATUS_UNSUPPORTED, "an option is set that gradsum %s does not have",
                        gradsum_version());
    }
    memcpy(ours, given, min_u64(size, given_size));
    return STATUS_OK;
}

static enum status check_interrupted(void *owner, struct error *error)
{
    const gradsum_init_options *options = owner;
    if (options->interrupted && options->interrupted(options->user))
        return FAIL(error, STATUS_ABORTED, "was interrupted while joining the job");
    return STATUS_OK;
}

static size_t count_strings(const char *const *strings)
{
    size_t count = 0;
    while (strings && strings[count])
        count++;
    return count;
}

static enum status init(const gradsum_init_options *given, gradsum_context **context,
                        struct error *error)
{
    gradsum_init_options options = {0};
    if (!context)
        return FAIL(error, STATUS_ARGUMENT, "gradsum_init() needs a place for the context");
    *context = NULL;
    TRY(read_options(&options, sizeof options, given, error));

    size_t own = count_strings(options.settings);
    size_t inherited = count_strings((const char *const *)environ);
    char **environment = calloc(own + inherited + 1, sizeof *environment);
    if (!environment)
        return FAIL_MEMORY(error, "the settings");
    for (size_t i = 0; i < own + inherited; i++)
        environment[i] = i < own ? (char *)options.settings[i] : environ[i - own];
    struct group *job = NULL;
    enum status status =
        context_open(environment, (struct interrupt){check_interrupted, &options}, &job, error);
    *context = status == STATUS_OK ? (gradsum_context *)job : NULL;
    free(environment);
    return status;
}

gradsum_status gradsum_init(const gradsum_init_options *options, gradsum_context **context)
{
    struct error error;
    return publish(init(options, context, &error), &error);
}

static enum status check_context(const gradsum_context *context, struct error *error)
{
    if (!context)
        return FAIL(error, STATUS_ARGUMENT, "the context is NULL");
    if (group_of(context)->info.runtime->process != own_process)
        return FAIL(error, STATUS_ARGUMENT, "a forked child cannot use its parent's context");
    return STATUS_OK;
}

static enum status create_group(gradsum_context *context, const int *ranks, int count,
                                const gradsum_group_options *given, gradsum_context **created,
                                struct error *error)
{
    gradsum_group_options options = {0};
    struct group *group = NULL;
    if (!created)
        return FAIL(error, STATUS_ARGUMENT, "gradsum_group_create() needs a place for the group");
    *created = NULL;
    TRY(check_context(context, error));
    TRY(read_options(&options, sizeof options, given, error));
    const char *name = options.name ? options.name : "";
    if (!ranks || count < 1)
        return FAIL(error, STATUS_ARGUMENT, "a group needs at least one rank");
    if (strlen(name) > MAX_NAME_BYTES)
        return FAIL(error, STATUS_ARGUMENT, "a group's name has at most %d bytes", MAX_NAME_BYTES);
    if (!(options.stall_timeout >= 0 && isfinite(options.stall_timeout)))
        return FAIL(error, STATUS_ARGUMENT, "a group's stall timeout cannot be %g",
                    options.stall_timeout);
    double timeout = options.stall_timeout > 0
                         ? options.stall_timeout
                         : instance_of(group_of(context))->settings.stall_timeout;
    TRY(context_open_group(group_of(context), ranks, count, name, timeout, &group, error));
    *created = (gradsum_context *)group;
    return STATUS_OK;
}

gradsum_status gradsum_group_create(gradsum_context *context, const int *ranks, int count,
                                    const gradsum_group_options *options, gradsum_context **group)
{
    struct error error;
    return publish(create_group(context, ranks, count, options, group, &error), &error);
}

gradsum_status gradsum_finalize(gradsum_context *context)
{
    struct error error;
    enum status status = check_context(context, &error);
    return publish(status == STATUS_OK ? context_close(group_of(context), &error) : status, &error);
}

void gradsum_abort(gradsum_context *context, const char *cause)
{
    struct error error;
    if (check_context(context, &error) == STATUS_OK)
        context_abort(group_of(context), cause ? cause : "no cause was given");
}

gradsum_status gradsum_check(gradsum_context *context)
{
    struct error error;
    enum status status = check_context(context, &error);
    return publish(status == STATUS_OK ? context_check(group_of(context), &error) : status, &error);
}

static const struct roster *job_roster(const gradsum_context *context)
{
    return instance_of(group_of(context))->worker.generations.callers_job->info.roster;
}

int gradsum_max_staleness(const gradsum_context *context)
{
    return (int)job_roster(context)->geometry.max_staleness;
}

int gradsum_min_size(const gradsum_context *context)
{
    const struct roster *job = job_roster(context);
    return (int)(job->geometry.min_machines * job->local_size);
}

gradsum_status gradsum_commit(gradsum_context *context)
{
    struct error error;
    enum status status = check_context(context, &error);
    return publish(status == STATUS_OK ? context_commit(group_of(context), &error) : status,
                   &error);
}

gradsum_status gradsum_regroup(gradsum_context **context)
{
    struct error error;
    enum status status = check_context(context ? *context : NULL, &error);
    if (status != STATUS_OK)
        return publish(status, &error);
    struct group *job = group_of(*context);
    status = context_regroup(&job, &error);
    *context = (gradsum_context *)job;
    return publish(status, &error);
}

gradsum_status gradsum_leave(gradsum_context *context)
{
    struct error error;
    enum status status = check_context(context, &error);
    return publish(status == STATUS_OK ? context_depart(group_of(context), &error) : status,
                   &error);
}

void gradsum_abort_machine(gradsum_context *context, const char *cause)
{
    struct error error;
    if (check_context(context, &error) != STATUS_OK)
        return;
    error_set(&error, STATUS_PEER, "gave up: %s", cause ? cause : "no cause was given");
    member_fail(group_of(context)->info.runtime->member, &error);
}

static enum status set_stall_timeout(gradsum_context *context, double seconds, struct error *error)
{
    TRY(check_context(context, error));
    if (!(seconds > 0 && isfinite(seconds)))
        return FAIL(error, STATUS_ARGUMENT, "a group's stall timeout cannot be %g", seconds);
    group_of(context)->info.stall_timeout = seconds;
    return STATUS_OK;
}

gradsum_status gradsum_set_stall_timeout(gradsum_context *context, double seconds)
{
    struct error error;
    return publish(set_stall_timeout(context, seconds, &error), &error);
}

int gradsum_rank(const gradsum_context *context)
{
    return (int)group_of(context)->info.roster->self;
}

int gradsum_size(const gradsum_context *context)
{
    return (int)roster_worker_count(group_of(context)->info.roster);
}

int gradsum_local_rank(const gradsum_context *context)
{
    return (int)roster_own_local_rank(group_of(context)->info.roster);
}

int gradsum_local_size(const gradsum_context *context)
{
    return (int)group_of(context)->info.roster->local_size;
}

static enum status allocate(gradsum_context *context, size_t bytes, void **memory,
                            struct error *error)
{
    if (!memory)
        return FAIL(error, STATUS_ARGUMENT, "gradsum_alloc() needs a place for the address");
    *memory = NULL;
    TRY(check_context(context, error));
    struct instance *instance = instance_of(group_of(context));
    return allocator_take(&instance->allocator, instance->worker.member.mesh.fabric, bytes, memory,
                          error);
}

gradsum_status gradsum_alloc(gradsum_context *context, size_t bytes, void **memory)
{
    struct error error;
    return publish(allocate(context, bytes, memory, &error), &error);
}

static enum status deallocate(gradsum_context *context, void *memory, struct error *error)
{
    TRY(check_context(context, error));
    if (!memory)
        return STATUS_OK;
    struct instance *instance = instance_of(group_of(context));
    size_t bytes = allocator_block_bytes(&instance->allocator, memory);
    TRY(context_check_unused(instance, memory, bytes, error));
    return allocator_give_back(&instance->allocator, memory, error);
}

gradsum_status gradsum_free(gradsum_context *context, void *memory)
{
    struct error error;
    return publish(deallocate(context, memory, &error), &error);
}

static enum status start(gradsum_context *context, struct operation *operation,
                         const gradsum_options *given, struct request **request,
                         struct error *error)
{
    gradsum_options options = {0};
    TRY(check_context(context, error));
    TRY(read_options(&options, sizeof options, given, error));
    operation->priority = options.priority;
    operation->memory = options.memory;
    operation->stream = options.stream;
    operation->wire = options.wire;
    operation->use_count = options.use_count;
    operation->shape = options.shape;
    operation->dimensions = options.dimensions;
    return operation_start(&group_of(context)->pipeline, operation, request, error);
}

static gradsum_status run(gradsum_context *context, struct operation operation,
                          const gradsum_options *options, gradsum_handle **handle)
{
    struct error error;
    struct request *request = NULL;
    enum status status = start(context, &operation, options, &request, &error);
    if (handle) {
        *handle = (gradsum_handle *)request;
    } else if (status == STATUS_OK) {
        status = request_wait(request, INFINITY, &error);
        request_release(request);
    }
    return publish(status, &error);
}

gradsum_status gradsum_push_pull(gradsum_context *context, const char *name, const void *input,
                                 void *output, uint64_t count, gradsum_dtype dtype, gradsum_op op,
                                 const gradsum_options *options, gradsum_handle **handle)
{
    struct operation operation = {COLLECTIVE_PUSH_PULL, input, output, count, dtype, op,
                                  .name = name};
    return run(context, operation, options, handle);
}

gradsum_status gradsum_allreduce(gradsum_context *context, const void *input, void *output,
                                 uint64_t count, gradsum_dtype dtype, gradsum_op op,
                                 const gradsum_options *options, gradsum_handle **handle)
{
    struct operation operation = {COLLECTIVE_ALLREDUCE, input, output, count, dtype, .op = op};
    return run(context, operation, options, handle);
}

gradsum_status gradsum_reduce(gradsum_context *context, const void *input, void *output,
                              uint64_t count, gradsum_dtype dtype, gradsum_op op, int root,
                              const gradsum_options *options, gradsum_handle **handle)
{
    struct operation operation = {COLLECTIVE_REDUCE, input, output, count, dtype, op, .root = root};
    return run(context, operation, options, handle);
}

gradsum_status gradsum_reduce_scatter(gradsum_context *context, const void *input, void *output,
                                      uint64_t count, gradsum_dtype dtype, gradsum_op op,
                                      const gradsum_options *options, gradsum_handle **handle)
{
    struct operation operation = {COLLECTIVE_REDUCE_SCATTER, input, output, count, dtype, .op = op};
    return run(context, operation, options, handle);
}

gradsum_status gradsum_broadcast(gradsum_context *context, void *buffer, uint64_t count,
                                 gradsum_dtype dtype, int root, const gradsum_options *options,
                                 gradsum_handle **handle)
{
    struct operation operation = {COLLECTIVE_BROADCAST, buffer, buffer, count, dtype, .root = root};
    return run(context, operation, options, handle);
}

gradsum_status gradsum_allgather(gradsum_context *context, const void *input, void *output,
                                 uint64_t count, gradsum_dtype dtype,
                                 const gradsum_options *options, gradsum_handle **handle)
{
    struct operation operation = {COLLECTIVE_ALLGATHER, input, output, count, .dtype = dtype};
    return run(context, operation, options, handle);
}

gradsum_status gradsum_gather(gradsum_context *context, const void *input, void *output,
                              uint64_t count, gradsum_dtype dtype, int root,
                              const gradsum_options *options, gradsum_handle **handle)
{
    struct operation operation = {COLLECTIVE_GATHER, input, output, count, dtype, .root = root};
    return run(context, operation, options, handle);
}

gradsum_status gradsum_scatter(gradsum_context *context, const void *input, void *output,
                               uint64_t count, gradsum_dtype dtype, int root,
                               const gradsum_options *options, gradsum_handle **handle)
{
    struct operation operation = {COLLECTIVE_SCATTER, input, output, count, dtype, .root = root};
    return run(context, operation, options, handle);
}

gradsum_status gradsum_all_to_all(gradsum_context *context, const void *input, void *output,
                                  uint64_t count, gradsum_dtype dtype,
                                  const gradsum_options *options, gradsum_handle **handle)
{
    struct operation operation = {COLLECTIVE_ALL_TO_ALL, input, output, count, .dtype = dtype};
    return run(context, operation, options, handle);
}

gradsum_status gradsum_all_to_all_uneven(gradsum_context *context, const void *input,
                                         const uint64_t *input_counts, void *output,
                                         const uint64_t *output_counts, gradsum_dtype dtype,
                                         const gradsum_options *options, gradsum_handle **handle)
{
    struct operation operation = {
        COLLECTIVE_ALL_TO_ALL,         input, output, .dtype = dtype, .input_counts = input_counts,
        .output_counts = output_counts};
    return run(context, operation, options, handle);
}

gradsum_status gradsum_barrier(gradsum_context *context, const gradsum_options *options,
                               gradsum_handle **handle)
{
    return run(context, (struct operation){.collective = COLLECTIVE_BARRIER}, options, handle);
}

gradsum_status gradsum_send(gradsum_context *context, const void *input, uint64_t count,
                            gradsum_dtype dtype, int peer, int64_t tag,
                            const gradsum_options *options, gradsum_handle **handle)
{
    struct operation operation = {COLLECTIVE_SEND, input,        NULL,      count,
                                  dtype,           .root = peer, .tag = tag};
    return run(context, operation, options, handle);
}

/* NOLINTBEGIN(readability-non-const-parameter): the progress thread writes `source`. */
gradsum_status gradsum_recv(gradsum_context *context, void *output, uint64_t count,
                            gradsum_dtype dtype, int peer, int64_t tag, int *source,
                            const gradsum_options *options, gradsum_handle **handle)
{
    struct operation operation = {COLLECTIVE_RECEIVE, NULL,       output,          count, dtype,
                                  .root = peer,       .tag = tag, .source = source};
    return run(context, operation, options, handle);
}
/* NOLINTEND(readability-non-const-parameter) */

static enum status check_handle(const gradsum_handle *handle, struct error *error)
{
    if (!handle)
        return FAIL(error, STATUS_ARGUMENT, "the handle is NULL");
    if (((const struct request *)handle)->process != own_process)
        return FAIL(error, STATUS_ARGUMENT, "a forked child cannot use its parent's handle");
    return STATUS_OK;
}

gradsum_status gradsum_wait_for(gradsum_handle *handle, double seconds)
{
    struct error error;
    if (check_handle(handle, &error) != STATUS_OK)
        return publish(error.status, &error);
    return publish(request_wait((struct request *)handle, seconds, &error), &error);
}

gradsum_status gradsum_test(gradsum_handle *handle)
{
    return gradsum_wait_for(handle, 0);
}

gradsum_status gradsum_wait(gradsum_handle *handle)
{
    return gradsum_wait_for(handle, INFINITY);
}

gradsum_status gradsum_stream_wait(gradsum_handle *handle, void *stream)
{
    struct error error;
    if (check_handle(handle, &error) != STATUS_OK)
        return publish(error.status, &error);
    return publish(request_stream_wait((struct request *)handle, stream, &error), &error);
}

void gradsum_release(gradsum_handle *handle)
{
    if (handle)
        request_release((struct request *)handle);
}

static enum status check_wire(gradsum_wire wire, struct error *error)
{
    if ((unsigned)wire >= WIRE_COUNT)
        return FAIL(error, STATUS_ARGUMENT, "%d is not a gradsum_wire", (int)wire);
    return STATUS_OK;
}

static enum status count_feedback(gradsum_wire wire, uint64_t count, uint64_t *history_count,
                                  uint64_t *message_count, struct error *error)
{
    TRY(check_wire(wire, error));
    if (!history_count || !message_count)
        return FAIL(error, STATUS_ARGUMENT, "gradsum_feedback_counts() needs places for both");
    struct feedback_layout layout = feedback_layout_of((enum wire_format)wire, count);
    *history_count = layout.history_count;
    *message_count = layout.history_count ? layout.message_count : 0;
    return STATUS_OK;
}

gradsum_status gradsum_feedback_counts(gradsum_wire wire, uint64_t count, uint64_t *history_count,
                                       uint64_t *message_count)
{
    struct error error;
    return publish(count_feedback(wire, count, history_count, message_count, &error), &error);
}

static enum status read_feedback(struct feedback *ours, const gradsum_feedback *given,
                                 const float *tensor, struct error *error)
{
    gradsum_feedback copy = {0};
    TRY(read_options(&copy, sizeof copy, given, error));
    TRY(check_wire(copy.wire, error));
    *ours = (struct feedback){(enum wire_format)copy.wire, copy.count, copy.residual, copy.history,
                              copy.message};
    if (!wire_has_feedback(ours->wire))
        return FAIL(error, STATUS_ARGUMENT, "the wire format %s has no error feedback",
                    wire_name(ours->wire));
    if (!copy.history || (copy.count && !(tensor && copy.residual && copy.message)))
        return FAIL(error, STATUS_ARGUMENT,
                    "error feedback needs a tensor, a residual, a history and a message");
    return STATUS_OK;
}

static enum status encode(const gradsum_feedback *given, const float *input,
                          gradsum_options *options, struct error *error)
{
    struct feedback feedback;
    TRY(read_feedback(&feedback, given, input, error));
    if (!options || options->struct_size < offsetof(gradsum_options, shape))
        return FAIL(error, STATUS_ARGUMENT,
                    "gradsum_feedback_encode() needs options, from GRADSUM_OPTIONS_INIT");
    options->use_count = feedback_encode(&feedback, input);
    options->wire = (gradsum_wire)feedback.wire;
    options->memory = GRADSUM_MEMORY_HOST;
    return STATUS_OK;
}

gradsum_status gradsum_feedback_encode(const gradsum_feedback *feedback, const float *input,
                                       gradsum_options *options)
{
    struct error error;
    return publish(encode(feedback, input, options, &error), &error);
}

gradsum_status gradsum_feedback_decode(const gradsum_feedback *feedback, float *output)
{
    struct error error;
    struct feedback ours;
    enum status status = read_feedback(&ours, feedback, output, &error);
    if (status == STATUS_OK)
        feedback_decode(&ours, output);
    return publish(status, &error);
}
