#include "worker/lib/pipeline.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/clock.h"
#include "common/base/fifo.h"
#include "common/net/verbs/fabric.h"
#include "worker/lib/intake/watchdog.h"
#include "worker/lib/observe/trace.h"
#include "worker/lib/order/local.h"
#include "worker/lib/order/sequencer.h"
#include "worker/lib/partition_state.h"

/* A GPU cannot wake a thread cheaply, so it is polled for as long as it has work of ours. The
 * period grows with the wait, which it thus lengthens by a few percent at most. */
static const double shortest_poll = 20e-6, longest_poll = 1e-3, polls_per_wait = 32;

/* The open steps of one order. */
struct flow {
    struct partition_state states[MAX_OPEN_STEPS];
    struct segment *segments;
    uint64_t started[PHASE_COUNT];
    uint64_t reported[PHASE_COUNT];
};

struct pipeline {
    struct task task;
    struct mesh *mesh;
    const struct roster *roster;
    const struct lanes *lanes;
    struct intake *intake;
    bool halted;

    struct local *local;         /* NULL for a machine's only process */
    struct sequencer *sequencer; /* NULL but on local rank 0 */
    struct stage *host_stage;
    struct stage *device_stage; /* NULL until it is needed */
    pthread_mutex_t device_mutex;

    /* Requests that have been announced and have partitions left to start. */
    struct request_list collectives;
    struct request **tensors; /* by id */
    size_t tensor_capacity;

    struct fifo commands;
    struct flow flows[ORDER_COUNT];
    struct timer poll;
    double waiting_since; /* for a GPU; 0 after any progress */
    struct watchdog watchdog;
    struct trace *trace; /* NULL without BYTEPS_TRACE_ON */
};

static void wake(struct pipeline *pipeline)
{
    loop_post(pipeline->mesh->loops[0], &pipeline->task);
}

static void halt(struct pipeline *pipeline, struct error *error)
{
    pipeline->halted = true;
    error_prefix(error, "%s failed: ", roster_own_label(pipeline->roster));
    fault_report(pipeline->mesh->faults, error);
}

static void queue_command(struct pipeline *pipeline, const struct local_message *message)
{
    struct local_message *queued = fifo_push(&pipeline->commands);
    if (queued)
        *queued = *message;
    else
        halt(pipeline,
             &(struct error){STATUS_MEMORY, .message = "out of memory for pending steps"});
    wake(pipeline);
}

static void hear_sequencer(void *owner, const struct local_message *message)
{
    struct pipeline *pipeline = owner;
    if (pipeline->local)
        local_send(pipeline->local, message);
    queue_command(pipeline, message);
}

static void hear_sibling(void *owner, const struct local_message *message)
{
    struct pipeline *pipeline = owner;
    if (pipeline->sequencer)
        sequencer_receive(pipeline->sequencer, message);
    else
        queue_command(pipeline, message);
}

static void tell_sequencer(struct pipeline *pipeline, struct local_message message)
{
    pipeline->waiting_since = 0;
    message.from = (uint8_t)roster_own_local_rank(pipeline->roster);
    if (pipeline->sequencer)
        sequencer_receive(pipeline->sequencer, &message);
    else
        local_send(pipeline->local, &message);
}

static enum status keep_tensor(struct pipeline *pipeline, struct request *request,
                               struct error *error)
{
    size_t id = request->description.subject;
    if (id >= pipeline->tensor_capacity) {
        struct request **grown = realloc(pipeline->tensors, 2 * (id + 1) * sizeof *grown);
        if (!grown)
            return FAIL_MEMORY(error, "pending tensors");
        for (size_t i = pipeline->tensor_capacity; i < 2 * (id + 1); i++)
            grown[i] = NULL;
        pipeline->tensors = grown;
        pipeline->tensor_capacity = 2 * (id + 1);
    }
    pipeline->tensors[id] = request;
    return STATUS_OK;
}

/* This and the two like it below give STATUS_PENDING while they wait for a GPU. */
static enum status announce_ready(struct pipeline *pipeline, struct error *error)
{
    struct request_list ready = {0};
    enum status status = intake_take_ready(pipeline->intake, &ready, error);
    for (struct request *request; (request = request_list_take(&ready, NULL));) {
        counters_note_ready(&pipeline->intake->counters);
        if (pipeline->trace)
            trace_note_ready(pipeline->trace, request);
        if (request->name)
            TRY(keep_tensor(pipeline, request, error));
        else
            request_list_add(&pipeline->collectives, request);
        tell_sequencer(pipeline, (struct local_message){
                                     .type = LOCAL_READY,
                                     .order = request_order(request),
                                     .priority = request->name ? request->name->priority : 0,
                                     .description = request->description,
                                 });
    }
    return status;
}

/* Obeying it would give a wrong sum, or touch memory that is not ours. */
static enum status refuse_command(struct error *error)
{
    return FAIL(error, STATUS_PEER,
                "its machine's first process started a step that is not due here; do both run "
                "the same release?");
}

static struct request *next_request(const struct pipeline *pipeline,
                                    const struct local_message *command)
{
    size_t id = command->description.subject;
    if (command->order == ORDER_CALL)
        return pipeline->collectives.first;
    return id < pipeline->tensor_capacity ? pipeline->tensors[id] : NULL;
}

static enum status plan_step(struct pipeline *pipeline, struct partition_state *state,
                             const struct local_message *command, struct error *error)
{
    const struct roster *roster = pipeline->roster;
    const struct description *description = &command->description;
    struct request *request = next_request(pipeline, command);
    if (!request || memcmp(&request->description, description, sizeof *description) != 0)
        return refuse_command(error);
    partition_state_plan(state, roster, request, command->staging_offset);
    if (command->staging_offset + cut_footprint(roster, description, state->step.count) >
        cut_staging_bytes(roster, description->memory))
        return refuse_command(error);
    if (!state->partition.is_last)
        return STATUS_OK;
    if (command->order == ORDER_CALL)
        request_list_take(&pipeline->collectives, NULL);
    else
        pipeline->tensors[description->subject] = NULL;
    return STATUS_OK;
}

static bool may_start(const struct flow *flow, enum phase phase)
{
    if (phase == PHASE_ENTER)
        return flow->started[phase] - flow->reported[PHASE_LEAVE] < MAX_OPEN_STEPS;
    return flow->started[phase] < flow->reported[phase - 1];
}

static enum status carry_out(struct pipeline *pipeline, const struct local_message *command,
                             struct error *error)
{
    struct flow *flow = &pipeline->flows[command->order];
    uint64_t number = flow->started[command->phase];
    struct partition_state *state = &flow->states[number % MAX_OPEN_STEPS];
    if (!may_start(flow, command->phase))
        return refuse_command(error);
    if (!state->request)
        TRY(plan_step(pipeline, state, command, error));

    struct stage *stage = state->request->stage;
    trace_stamp(state, &state->times.started[command->phase]);
    if (command->phase == PHASE_ENTER) {
        TRY(stage->ops->enter(stage, &state->step, error));
    } else if (command->phase == PHASE_COMBINE) {
        TRY(stage->ops->combine(stage, &state->step, error));
        trace_stamp(state, &state->times.sent);
        partition_state_send(state, pipeline->roster, pipeline->lanes, number);
    } else {
        TRY(stage->ops->leave(stage, &state->step, error));
        if (state->partition.is_last)
            TRY(intake_seal(pipeline->intake, state->request, error));
    }
    if (command->phase != PHASE_COMBINE && !stage->ops->test)
        trace_stamp(state, &state->times.ended[command->phase]);
    flow->started[command->phase]++;
    pipeline->waiting_since = 0;
    return STATUS_OK;
}

static enum status obey_commands(struct pipeline *pipeline, struct error *error)
{
    for (struct local_message *command; (command = fifo_front(&pipeline->commands));) {
        TRY(carry_out(pipeline, command, error));
        fifo_pop(&pipeline->commands);
    }
    return STATUS_OK;
}

static void finish_step(struct pipeline *pipeline, struct partition_state *state)
{
    counters_note_partition(&pipeline->intake->counters,
                            state->step.count * dtype_size(state->step.dtype),
                            state->partition.is_last);
    if (state->request->traced_step)
        trace_note_partition(pipeline->trace, state);
    if (state->partition.is_last)
        intake_finish(pipeline->intake, state->request);
    state->request = NULL;
}

static enum status report_phase(struct pipeline *pipeline, enum order order, enum phase phase,
                                struct error *error)
{
    struct flow *flow = &pipeline->flows[order];
    for (; flow->reported[phase] < flow->started[phase]; flow->reported[phase]++) {
        struct partition_state *state = &flow->states[flow->reported[phase] % MAX_OPEN_STEPS];
        struct stage *stage = state->request->stage;
        if (phase == PHASE_COMBINE && state->open_segments > 0)
            break;
        if (phase != PHASE_COMBINE && stage->ops->test)
            TRY(stage->ops->test(stage, &state->step, error));
        if (phase == PHASE_COMBINE || stage->ops->test)
            trace_stamp(state, &state->times.ended[phase]);

        tell_sequencer(
            pipeline, (struct local_message){.type = LOCAL_REPORT, .order = order, .phase = phase});
        if (phase == PHASE_LEAVE)
            finish_step(pipeline, state);
    }
    return STATUS_OK;
}

static void poll_later(struct pipeline *pipeline)
{
    double now = clock_now();
    if (pipeline->waiting_since == 0)
        pipeline->waiting_since = now;
    double period = (now - pipeline->waiting_since) / polls_per_wait;
    timer_arm(&pipeline->poll, fmin(fmax(period, shortest_poll), longest_poll));
}

static void act_on(struct pipeline *pipeline, enum status status, struct error *error)
{
    if (status == STATUS_PENDING)
        poll_later(pipeline);
    else if (status != STATUS_OK)
        halt(pipeline, error);
}

/* Callers get their buffers back only when neither a thread nor a GPU can touch them. */
static void wind_down(struct pipeline *pipeline)
{
    mesh_stop(pipeline->mesh);
    pthread_mutex_lock(&pipeline->device_mutex);
    if (pipeline->device_stage)
        pipeline->device_stage->ops->abort(pipeline->device_stage);
    pthread_mutex_unlock(&pipeline->device_mutex);
    intake_fail_all(pipeline->intake);
}

static void progress(struct task *task)
{
    struct pipeline *pipeline = CONTAINER_OF(task, struct pipeline, task);
    struct error error;
    if (intake_check(pipeline->intake, &error) != STATUS_OK) {
        wind_down(pipeline);
        return;
    }
    watchdog_wake(&pipeline->watchdog);
    if (!pipeline->halted)
        act_on(pipeline, announce_ready(pipeline, &error), &error);
    if (!pipeline->halted)
        act_on(pipeline, obey_commands(pipeline, &error), &error);
    for (int order = 0; order < ORDER_COUNT; order++) {
        for (int phase = 0; phase < PHASE_COUNT && !pipeline->halted; phase++)
            act_on(pipeline, report_phase(pipeline, order, phase, &error), &error);
    }
}

static void poll_expired(struct timer *timer)
{
    wake(CONTAINER_OF(timer, struct pipeline, poll));
}

static struct stage_params stage_params_for(const struct pipeline *pipeline, enum memory memory)
{
    return (struct stage_params){
        .local_rank = roster_own_local_rank(pipeline->roster),
        .local_size = pipeline->roster->local_size,
        .has_lanes = roster_has_lanes(pipeline->roster),
        .has_rdma = pipeline->mesh->fabric != NULL,
        .ring_count = ORDER_COUNT,
        .staging_bytes = cut_staging_bytes(pipeline->roster, memory),
        .max_step_bytes = cut_largest_footprint(pipeline->roster, memory),
        .board = pipeline->local ? local_memory(pipeline->local) : NULL,
    };
}

static enum status register_stage(const struct pipeline *pipeline, const struct stage *stage,
                                  struct error *error)
{
    struct fabric *fabric = pipeline->mesh->fabric;
    TRY(fabric_register(fabric, stage->outbound, stage->outbound_bytes, error));
    return fabric_expose(fabric, stage->inbound, stage->inbound_bytes, error);
}

static void close_stage(const struct pipeline *pipeline, struct stage *stage)
{
    if (!stage)
        return;
    fabric_withdraw(pipeline->mesh->fabric, stage->outbound);
    fabric_withdraw(pipeline->mesh->fabric, stage->inbound);
    stage->ops->destroy(stage);
}

static enum status open_device_stage(struct pipeline *pipeline, const void *pointer,
                                     struct error *error)
{
    struct stage_params params = stage_params_for(pipeline, MEMORY_DEVICE);
    struct stage *stage = NULL;
    TRY(device_stage_open(&params, pointer, &stage, error));
    enum status status = register_stage(pipeline, stage, error);
    if (status == STATUS_OK)
        pipeline->device_stage = stage;
    else
        close_stage(pipeline, stage);
    return status;
}

enum status pipeline_stage(struct pipeline *pipeline, enum memory memory, const void *pointer,
                           struct stage **stage, struct error *error)
{
    *stage = pipeline->host_stage;
    if (memory == MEMORY_HOST)
        return STATUS_OK;

    enum status status = STATUS_OK;
    pthread_mutex_lock(&pipeline->device_mutex);
    if (!pipeline->device_stage)
        status = open_device_stage(pipeline, pointer, error);
    *stage = pipeline->device_stage;
    pthread_mutex_unlock(&pipeline->device_mutex);
    return status;
}

static enum status open_flow(struct pipeline *pipeline, struct flow *flow, struct error *error)
{
    uint64_t lanes_per_order = pipeline->roster->geometry.lanes_per_order;
    flow->segments = calloc(MAX_OPEN_STEPS * lanes_per_order, sizeof *flow->segments);
    if (!flow->segments)
        return FAIL_MEMORY(error, "pending steps");
    for (size_t i = 0; i < MAX_OPEN_STEPS; i++) {
        flow->states[i].segments = &flow->segments[i * lanes_per_order];
        flow->states[i].loop = pipeline->mesh->loops[0];
        flow->states[i].task = &pipeline->task;
    }
    return STATUS_OK;
}

/* The machine's shared memory holds the board, and then the host stage's areas. */
static enum status open_host_stage(struct pipeline *pipeline, struct member *member,
                                   struct error *error)
{
    struct stage_params params = stage_params_for(pipeline, MEMORY_HOST);
    if (params.local_size == 1)
        return host_stage_open(&params, NULL, &pipeline->host_stage, error);

    struct local_params meeting = {
        .mesh = pipeline->mesh,
        .shared_bytes = STAGE_BOARD_BYTES + host_stage_shared_bytes(&params),
        /* The others may spend their whole patience on connecting first. */
        .timeout = 2 * member_patience(member),
        .interrupt = member_interrupt(member),
        .arrivals = {hear_sibling, pipeline},
    };
    TRY(local_open(&meeting, &pipeline->local, error));
    return host_stage_open(&params, local_memory(pipeline->local) + STAGE_BOARD_BYTES,
                           &pipeline->host_stage, error);
}

enum status pipeline_open(struct member *member, const struct lanes *lanes, struct intake *intake,
                          struct pipeline **created, struct error *error)
{
    struct mesh *mesh = &member->mesh;
    struct pipeline *pipeline = *created = calloc(1, sizeof *pipeline);
    if (!pipeline)
        return FAIL_MEMORY(error, "pending steps");
    pipeline->task.run = progress;
    pipeline->mesh = mesh;
    pipeline->roster = mesh->roster;
    pipeline->lanes = lanes;
    pipeline->intake = intake;
    pipeline->commands = FIFO_OF(struct local_message);
    pthread_mutex_init(&pipeline->device_mutex, NULL);

    for (int order = 0; order < ORDER_COUNT; order++)
        TRY(open_flow(pipeline, &pipeline->flows[order], error));
    TRY(open_host_stage(pipeline, member, error));
    TRY(register_stage(pipeline, pipeline->host_stage, error));
    if (roster_own_local_rank(mesh->roster) == 0)
        TRY(sequencer_create(mesh, lanes->vote, (struct local_sink){hear_sequencer, pipeline},
                             &pipeline->sequencer, error));
    TRY(timer_open(&pipeline->poll, mesh->loops[0], poll_expired, error));
    TRY(watchdog_open(&pipeline->watchdog, intake, mesh, member->settings->stall_timeout, error));
    if (member->settings->trace)
        TRY(trace_open(member, &pipeline->trace, error));
    intake->notes_times = member->settings->trace;
    intake_attach(intake, mesh, member->control, &pipeline->task);
    return STATUS_OK;
}

void pipeline_close(struct pipeline *pipeline)
{
    if (!pipeline)
        return;
    trace_close(pipeline->trace);
    watchdog_close(&pipeline->watchdog);
    timer_close(&pipeline->poll);
    sequencer_destroy(pipeline->sequencer);
    close_stage(pipeline, pipeline->device_stage);
    close_stage(pipeline, pipeline->host_stage);
    local_close(pipeline->local);
    for (int order = 0; order < ORDER_COUNT; order++)
        free(pipeline->flows[order].segments);
    fifo_free(&pipeline->commands);
    free(pipeline->tensors);
    free(pipeline);
}
