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

static void run_ahead(struct pipeline *pipeline, uint64_t reach)
{
    pthread_mutex_lock(&pipeline->intake.mutex);
    for (struct request *request = pipeline->intake.unready[ORDER_CALL].first;
         request && request->sequence < reach; request = request->next) {
        if (request->ticket)
            request->stage->ops->run_ahead(request->ticket);
    }
    pthread_mutex_unlock(&pipeline->intake.mutex);
    wake(pipeline);
}

static void hand_to_sequencer(struct sequencer *sequencer, const struct local_message *message)
{
    if (message->type == LOCAL_WAIT)
        sequencer_note_wait(sequencer, message);
    else
        sequencer_receive(sequencer, message);
}

static enum status take_message(struct pipeline *pipeline, const struct local_message *message,
                                struct error *error)
{
    if (message->type == LOCAL_RUN_AHEAD) {
        run_ahead(pipeline, message->extent.reach);
        return STATUS_OK;
    }
    if (message->type != LOCAL_COMMAND) {
        if (!pipeline->sequencer)
            return refuse_command(error);
        hand_to_sequencer(pipeline->sequencer, message);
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
        hand_to_sequencer(pipeline->sequencer, &message);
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
    if (ends && !failure && !message->is_send && request->ticket) {
        request_list_add(&pipeline->deliveries, request);
        wake(pipeline);
    } else if (ends) {
        intake_finish(&pipeline->intake, request, failure);
    } else if (--request->open_messages == 0) {
        wake(pipeline);
    }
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

/* This and those like it below give STATUS_PENDING while they wait for a GPU. */
static enum status finish_deliveries(struct pipeline *pipeline, struct error *error)
{
    enum status overall = STATUS_OK;
    struct request *before = NULL;
    for (struct request *request; (request = before ? before->next : pipeline->deliveries.first);) {
        enum status status = request->stage->ops->deliver(request->stage, request->ticket, error);
        if (status == STATUS_OK) {
            pipeline->waiting_since = 0;
            intake_finish(&pipeline->intake, request_list_take(&pipeline->deliveries, before),
                          NULL);
        } else if (status == STATUS_PENDING) {
            overall = STATUS_PENDING;
            before = request;
        } else {
            return status;
        }
    }
    return overall;
}

static uint64_t reach_of_wait(struct pipeline *pipeline, uint64_t awaited)
{
    uint64_t reach = awaited;
    pthread_mutex_lock(&pipeline->intake.mutex);
    for (const struct request *request = pipeline->intake.oldest; request; request = request->newer)
        reach += request->waits && request->sequence == reach &&
                 request->stream == pipeline->waits.stream;
    pthread_mutex_unlock(&pipeline->intake.mutex);
    return reach;
}

static enum status announce_wait(struct pipeline *pipeline)
{
    uint64_t awaited = pipeline->waits.count;
    struct stage *stage = pipeline->stages.opened[MEMORY_DEVICE];
    if (awaited <= pipeline->answered_count)
        return STATUS_OK;
    if (!stage->ops->may_run_ahead(stage, ORDER_CALL))
        return STATUS_PENDING;
    pipeline->answered_count = awaited;
    struct wait_extent extent = {awaited, reach_of_wait(pipeline, awaited)};
    tell_sequencer(pipeline, local_message_of_wait(LOCAL_WAIT, extent));
    return STATUS_OK;
}

static enum status announce_ready(struct pipeline *pipeline, struct error *error)
{
    struct request_list ready = {0};
    enum status status = intake_take_ready(&pipeline->intake, &ready, error);
    for (struct request *request; (request = request_list_take(&ready, NULL));) {
        counters_note_ready(&pipeline->group->runtime->counters);
        bool has_steps = !request_is_message(request);
        if (!has_steps || !request->ticket)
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
    if (command->staging_offset >= cut_staging_bytes(roster, description->memory) ||
        (command->lane_part != WHOLE_PART && !cut_is_shared(roster, description)))
        return refuse_command(error);
    partition_state_plan(state, roster, request, command);
    if (command->staging_offset + cut_footprint(roster, description, state->step.count) >
        cut_staging_bytes(roster, description->memory))
        return refuse_command(error);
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

static bool may_start(const struct flow *flow, const struct local_message *command)
{
    enum phase phase = command->phase;
    uint64_t number = flow->started[phase];
    if (phase == PHASE_LEAVE && command->is_early)
        return number < flow->started[PHASE_ENTER] &&
               flow->states[number % MAX_OPEN_STEPS].step.ticket;
    if (phase == PHASE_ENTER)
        return number - flow->reported[PHASE_LEAVE] < MAX_OPEN_STEPS;
    return number < flow->reported[phase - 1];
}

static enum status carry_out(struct pipeline *pipeline, const struct local_message *command,
                             struct error *error)
{
    struct flow *flow = &pipeline->flows[command->order];
    uint64_t number = flow->started[command->phase];
    struct partition_state *state = &flow->states[number % MAX_OPEN_STEPS];
    if (!may_start(flow, command))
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
        if (state->step.ticket && state->request->message_count > 0)
            post_messages(pipeline, state->request); /* only now is its input in host memory */
        partition_state_send(state, pipeline->group->roster, pipeline->lanes, number);
    } else {
        state->step.leaves_early = command->is_early;
        TRY(stage->ops->leave(stage, &state->step, error));
    }
    if (command->phase != PHASE_COMBINE && !state->step.ticket)
        trace_stamp(state, &state->times.ended[command->phase]);
    flow->started[command->phase]++;
    pipeline->waiting_since = 0;
    return STATUS_OK;
}

/* The stage puts later steps behind one that left early, so they may use the same memory. */
static void drop_claim(struct pipeline *pipeline, struct request *request)
{
    pthread_mutex_lock(&pipeline->intake.mutex);
    claims_drop(&pipeline->intake.claims, &request->claim);
    if (pipeline->intake.awaits_claim)
        wake(pipeline);
    pthread_mutex_unlock(&pipeline->intake.mutex);
}

static enum status seal_requests(struct pipeline *pipeline, enum order order, struct error *error)
{
    struct flow *flow = &pipeline->flows[order];
    for (; flow->sealed < flow->started[PHASE_LEAVE]; flow->sealed++) {
        const struct partition_state *state = &flow->states[flow->sealed % MAX_OPEN_STEPS];
        struct request *request = state->request;
        if (!state->step.ticket || !state->partition.is_last)
            continue;
        if (order == ORDER_PRIORITY) {
            TRY(intake_seal(&pipeline->intake, request, error));
            continue;
        }
        TRY(request_seal(request, error));
        pipeline->answered_count = max_u64(pipeline->answered_count, request->sequence + 1);
        if (state->step.leaves_early)
            drop_claim(pipeline, request);
    }
    return STATUS_OK;
}

/* Asks a stage that works in the background whether the phase has ended. */
static enum status end_phase(struct partition_state *state, enum phase phase, struct error *error)
{
    struct stage *stage = state->request->stage;
    if (phase == PHASE_ENTER)
        return stage->ops->test_enter(stage, &state->step, error);
    if (phase == PHASE_LEAVE)
        return stage->ops->test_leave(stage, &state->step, error);
    stage->ops->note_combined(stage, &state->step);
    return STATUS_OK;
}

static void finish_step(struct pipeline *pipeline, struct partition_state *state)
{
    counters_note_partition(&pipeline->group->runtime->counters,
                            (state->step.count + state->step.nccl_count) *
                                dtype_size(state->step.dtype),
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
    uint64_t end = phase == PHASE_LEAVE ? min_u64(flow->sealed, flow->reported[PHASE_COMBINE])
                                        : flow->started[phase];
    for (; flow->reported[phase] < end; flow->reported[phase]++) {
        struct partition_state *state = &flow->states[flow->reported[phase] % MAX_OPEN_STEPS];
        if (phase == PHASE_COMBINE && state->open_segments + state->request->open_messages > 0)
            break;
        if (state->step.ticket)
            TRY(end_phase(state, phase, error));
        if (phase == PHASE_COMBINE || state->step.ticket)
            trace_stamp(state, &state->times.ended[phase]);
        if (phase == PHASE_COMBINE && state->step.leaves_early)
            trace_stamp(state, &state->times.started[PHASE_LEAVE]);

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
    if (pipeline->is_retired)
        return;
    watchdog_wake(&pipeline->watchdog);
    if (!runtime->halted)
        act_on(pipeline, announce_ready(pipeline, &error), &error);
    obey_commands(pipeline);
    if (!runtime->halted)
        act_on(pipeline, finish_deliveries(pipeline, &error), &error);
    for (int order = 0; order < ORDER_COUNT && !runtime->halted; order++) {
        act_on(pipeline, seal_requests(pipeline, order, &error), &error);
        for (int phase = 0; phase < PHASE_COUNT && !runtime->halted; phase++)
            act_on(pipeline, report_phase(pipeline, order, phase, &error), &error);
    }
    if (!runtime->halted && announce_wait(pipeline) == STATUS_PENDING)
        poll_later(pipeline);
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
                                  .waits = {group->loop, .task = &pipeline->task},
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
        TRY(sequencer_create(group, lanes_vote(pipeline->lanes), pipeline->stages.board,
                             (struct local_sink){hear_sequencer, pipeline}, &pipeline->sequencer,
                             error));
    return group->runtime->member->settings->trace ? trace_open(group, &pipeline->trace, error)
                                                   : STATUS_OK;
}

void pipeline_retire(struct pipeline *pipeline)
{
    pipeline->is_retired = true;
    watchdog_close(&pipeline->watchdog);
    sequencer_destroy(pipeline->sequencer);
    pipeline->sequencer = NULL;
    for (struct flow *flow = pipeline->flows; flow < pipeline->flows + ORDER_COUNT; flow++) {
        for (uint64_t step = flow->reported[PHASE_COMBINE]; step < flow->started[PHASE_COMBINE];
             step++) {
            for (uint64_t i = 0; i < pipeline->group->roster->geometry.lanes_per_order; i++)
                lane_withdraw(&flow->states[step % MAX_OPEN_STEPS].segments[i]);
        }
    }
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
