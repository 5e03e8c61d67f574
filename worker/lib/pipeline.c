#include "worker/lib/pipeline.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/clock.h"
#include "common/base/pages.h"
#include "worker/lib/observe/trace.h"
#include "worker/lib/order/sequencer.h"

/* A GPU cannot wake a thread cheaply, so it is polled for as long as it has work of ours. The
 * period grows with the wait, which it thus lengthens by a few percent at most. */
static const double shortest_poll = 20e-6, longest_poll = 1e-3, polls_per_wait = 32;

static void wake(struct pipeline *pipeline)
{
    loop_post(pipeline->group->loop, &pipeline->task);
}

static void halt(struct pipeline *pipeline, struct error *error)
{
    pipeline->group->runtime->halted = true;
    error_prefix(error, "%s failed: ", roster_own_label(pipeline->group->roster));
    fault_report(pipeline->group->faults, error);
}

/* Obeying it would give a wrong sum, or touch memory that is not ours. */
static enum status refuse_command(struct error *error)
{
    return FAIL(error, STATUS_PEER,
                "its machine's first process started a step that is not due here; do both run "
                "the same release?");
}

static enum status take_message(struct pipeline *pipeline, const struct local_message *message,
                                struct error *error)
{
    if (message->type != LOCAL_COMMAND) {
        if (!pipeline->sequencer)
            return refuse_command(error);
        sequencer_receive(pipeline->sequencer, message);
        return STATUS_OK;
    }
    struct command *command = fifo_push(&pipeline->group->runtime->commands);
    if (!command)
        return FAIL_MEMORY(error, "pending steps");
    *command = (struct command){pipeline, *message};
    wake(pipeline);
    return STATUS_OK;
}

void pipeline_hear(struct pipeline *pipeline, const struct local_message *message)
{
    struct error error;
    if (take_message(pipeline, message, &error) != STATUS_OK)
        halt(pipeline, &error);
}

static void send_locally(struct pipeline *pipeline, struct local_message message, uint64_t to)
{
    message.group = pipeline->group->id;
    message.to = to;
    local_send(pipeline->group->runtime->local, &message);
}

static void hear_sequencer(void *owner, const struct local_message *message)
{
    struct pipeline *pipeline = owner;
    if (pipeline->group->roster->local_size > 1)
        send_locally(pipeline, *message, pipeline->local_bits);
    else
        pipeline_hear(pipeline, message);
}

static void tell_sequencer(struct pipeline *pipeline, struct local_message message)
{
    pipeline->waiting_since = 0;
    message.from = (uint8_t)roster_own_local_rank(pipeline->group->roster);
    if (pipeline->sequencer)
        sequencer_receive(pipeline->sequencer, &message);
    else
        send_locally(pipeline, message, pipeline->sequencer_bit);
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

/* An all-to-all ends with its one step, which waits for its messages. */
static void finish_message(struct message *message, const struct error *failure)
{
    struct request *request = message->owner;
    struct pipeline *pipeline = request->pipeline;
    bool ends = request_is_message(request);
    counters_note_partition(&pipeline->group->runtime->counters,
                            message->is_send || ends ? message->arrived : 0, ends);
    if (request->source && !failure)
        *request->source = (int)message->header.source;
    if (ends)
        intake_finish(&pipeline->intake, request, failure);
    else if (--request->open_messages == 0)
        wake(pipeline);
}

/* The request may have finished when this returns. */
static void post_messages(struct pipeline *pipeline, struct request *request)
{
    request->pipeline = pipeline;
    request->open_messages = request->message_count;
    for (uint32_t i = 0, count = request->message_count; i < count; i++) {
        struct message *message = &request->messages[i];
        message->done = finish_message;
        message->owner = request;
        if (message->of_collective)
            message->header.tag = (int64_t)request->sequence;
        mailbox_post(&pipeline->group->runtime->mailbox, message);
    }
}

/* This and the two like it below give STATUS_PENDING while they wait for a GPU. */
static enum status announce_ready(struct pipeline *pipeline, struct error *error)
{
    struct request_list ready = {0};
    enum status status = intake_take_ready(&pipeline->intake, &ready, error);
    for (struct request *request; (request = request_list_take(&ready, NULL));) {
        counters_note_ready(&pipeline->group->runtime->counters);
        bool has_steps = !request_is_message(request);
        post_messages(pipeline, request);
        if (!has_steps)
            continue;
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

/* A collective's steps take turns with those of the next one at most. */
static struct request *next_request(const struct pipeline *pipeline,
                                    const struct local_message *command)
{
    size_t id = command->description.subject;
    struct request *first = pipeline->collectives.first;
    if (command->order == ORDER_PRIORITY)
        return id < pipeline->tensor_capacity ? pipeline->tensors[id] : NULL;
    bool is_next = first && command->is_paired &&
                   first->description.collective != command->description.collective;
    return is_next ? first->next : first;
}

static enum status plan_step(struct pipeline *pipeline, struct partition_state *state,
                             const struct local_message *command, struct error *error)
{
    const struct roster *roster = pipeline->group->roster;
    const struct description *description = &command->description;
    struct request *request = next_request(pipeline, command);
    if (!request || memcmp(&request->description, description, sizeof *description) != 0)
        return refuse_command(error);
    if (command->staging_offset >= cut_staging_bytes(roster, description->memory))
        return refuse_command(error);
    partition_state_plan(state, roster, request, command->staging_offset);
    if (command->staging_offset + cut_footprint(roster, description, state->step.count) >
        cut_staging_bytes(roster, description->memory))
        return refuse_command(error);
    state->is_paired = command->is_paired;
    state->pairing = command->pairing & FRAME_PAIRING;
    if (!state->partition.is_last)
        return STATUS_OK;
    if (command->order == ORDER_CALL && request != pipeline->collectives.first)
        return refuse_command(error);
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
    if (!state->request) {
        state->segments = &flow->segments[number % MAX_OPEN_STEPS *
                                          pipeline->group->roster->geometry.lanes_per_order];
        state->loop = pipeline->group->loop;
        state->task = &pipeline->task;
        TRY(plan_step(pipeline, state, command, error));
    }

    struct stage *stage = state->request->stage;
    trace_stamp(state, &state->times.started[command->phase]);
    if (command->phase == PHASE_ENTER) {
        TRY(stage->ops->enter(stage, &state->step, error));
    } else if (command->phase == PHASE_COMBINE) {
        TRY(stage->ops->combine(stage, &state->step, error));
        trace_stamp(state, &state->times.sent);
        partition_state_send(state, pipeline->group->roster, pipeline->lanes, number);
    } else {
        TRY(stage->ops->leave(stage, &state->step, error));
        if (state->partition.is_last)
            TRY(intake_seal(&pipeline->intake, state->request, error));
    }
    if (command->phase != PHASE_COMBINE && !stage->ops->test)
        trace_stamp(state, &state->times.ended[command->phase]);
    flow->started[command->phase]++;
    pipeline->waiting_since = 0;
    return STATUS_OK;
}

static void finish_step(struct pipeline *pipeline, struct partition_state *state)
{
    counters_note_partition(&pipeline->group->runtime->counters,
                            state->step.count * dtype_size(state->step.dtype),
                            state->partition.is_last);
    if (state->request->traced_step)
        trace_note_partition(pipeline->trace, state);
    if (state->partition.is_last)
        intake_finish(&pipeline->intake, state->request, NULL);
    state->request = NULL;
}

static enum status report_phase(struct pipeline *pipeline, enum order order, enum phase phase,
                                struct error *error)
{
    struct flow *flow = &pipeline->flows[order];
    for (; flow->reported[phase] < flow->started[phase]; flow->reported[phase]++) {
        struct partition_state *state = &flow->states[flow->reported[phase] % MAX_OPEN_STEPS];
        struct stage *stage = state->request->stage;
        if (phase == PHASE_COMBINE && state->open_segments + state->request->open_messages > 0)
            break;
        if (phase != PHASE_COMBINE && stage->ops->test)
            TRY(stage->ops->test(stage, &state->step, error));
        if (phase == PHASE_COMBINE || stage->ops->test)
            trace_stamp(state, &state->times.ended[phase]);

        tell_sequencer(pipeline, (struct local_message){.type = LOCAL_REPORT,
                                                        .order = order,
                                                        .phase = phase,
                                                        .pairing = state->segments[0].pairing});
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

/* Whichever group's they are: each is woken to report on its own. */
static void obey_commands(struct pipeline *caller)
{
    struct runtime *runtime = caller->group->runtime;
    struct error error;
    for (struct command *command; !runtime->halted && (command = fifo_front(&runtime->commands));) {
        struct pipeline *pipeline = command->pipeline;
        enum status status = carry_out(pipeline, &command->message, &error);
        act_on(pipeline, status, &error);
        if (status != STATUS_OK)
            return;
        fifo_pop(&runtime->commands);
        if (pipeline != caller)
            wake(pipeline);
    }
}

static void progress(struct task *task)
{
    struct pipeline *pipeline = CONTAINER_OF(task, struct pipeline, task);
    const struct runtime *runtime = pipeline->group->runtime;
    struct error error;
    watchdog_wake(&pipeline->watchdog);
    if (!runtime->halted)
        act_on(pipeline, announce_ready(pipeline, &error), &error);
    obey_commands(pipeline);
    for (int order = 0; order < ORDER_COUNT; order++) {
        for (int phase = 0; phase < PHASE_COUNT && !runtime->halted; phase++)
            act_on(pipeline, report_phase(pipeline, order, phase, &error), &error);
    }
}

static void poll_expired(struct task *task)
{
    wake(CONTAINER_OF(task, struct pipeline, poll.expired));
}

static size_t segment_bytes(const struct pipeline *pipeline)
{
    return MAX_OPEN_STEPS * pipeline->group->roster->geometry.lanes_per_order *
           sizeof(struct segment);
}

/* Pages are mapped when touched, so a group costs little until it is used. */
static enum status open_flow(struct pipeline *pipeline, struct flow *flow, struct error *error)
{
    flow->states = pages_map(MAX_OPEN_STEPS * sizeof *flow->states);
    flow->segments = pages_map(segment_bytes(pipeline));
    return flow->states && flow->segments ? STATUS_OK : FAIL_MEMORY(error, "pending steps");
}

static void address_siblings(struct pipeline *pipeline)
{
    const struct roster *roster = pipeline->group->roster;
    const struct node *first = &roster->nodes[roster->self - roster_own_local_rank(roster)];
    uint32_t processes = pipeline->group->runtime->member->roster->local_size;
    pipeline->sequencer_bit = (uint64_t)1 << first->index % processes;
    for (uint32_t rank = 0; rank < roster->local_size; rank++)
        pipeline->local_bits |= (uint64_t)1 << first[rank].index % processes;
}

void pipeline_init(struct pipeline *pipeline, const struct group_info *group,
                   const struct lanes *lanes)
{
    *pipeline = (struct pipeline){group, lanes, .task.run = progress,
                                  .poll = {group->loop, .expired.run = poll_expired}};
    intake_init(&pipeline->intake, group, &pipeline->task);
    watchdog_open(&pipeline->watchdog, &pipeline->intake);
}

enum status pipeline_open(struct pipeline *pipeline, struct error *error)
{
    const struct group_info *group = pipeline->group;
    address_siblings(pipeline);
    for (int order = 0; order < ORDER_COUNT; order++)
        TRY(open_flow(pipeline, &pipeline->flows[order], error));
    TRY(stages_open(&pipeline->stages, group, error));
    if (roster_own_local_rank(group->roster) == 0)
        TRY(sequencer_create(group, lanes_vote(pipeline->lanes),
                             (struct local_sink){hear_sequencer, pipeline}, &pipeline->sequencer,
                             error));
    return group->runtime->member->settings->trace ? trace_open(group, &pipeline->trace, error)
                                                   : STATUS_OK;
}

void pipeline_close(struct pipeline *pipeline, bool is_spent)
{
    trace_close(pipeline->trace);
    watchdog_close(&pipeline->watchdog);
    timer_cancel(&pipeline->poll);
    loop_cancel(pipeline->group->loop, &pipeline->task);
    sequencer_destroy(pipeline->sequencer);
    stages_close(&pipeline->stages, is_spent);
    for (struct flow *flow = pipeline->flows; flow < pipeline->flows + ORDER_COUNT; flow++) {
        pages_unmap(flow->states, MAX_OPEN_STEPS * sizeof *flow->states);
        pages_unmap(flow->segments, flow->segments ? segment_bytes(pipeline) : 0);
    }
    free(pipeline->tensors);
    intake_free(&pipeline->intake);
}
