#include "tests/simulation/program/workload.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

#include "common/control/describe.h"
#include "tests/simulation/program/oracle.h"
#include "worker/lib/generations.h"

enum {
    MOST_CALLS = 48,
    MOST_GROUPS = 5, /* with the job itself */
    NONE = -1,
};

/* A group, as the program describes it. */
struct planned_group {
    uint32_t size;
    uint32_t ranks[MAX_HOSTS];
    int last_collective, last_message;
    int last_uses[MOST_CALLS]; /* of each name */
};

struct membership_state {
    struct group *group; /* from when the worker makes it until it leaves it */
    bool has_left;
};

/* A worker may submit its calls in any order that these allow. They refer to earlier calls alone,
 * so the program cannot deadlock of itself. */
struct call {
    struct problem problem;
    int group;
    int after_submitting; /* the group's collective, or message with this tag, before this one */
    int after_finishing;  /* the name's last use, or any call that the program waits for */
};

struct attempt {
    bool is_submitted, is_finished;
    struct operation posed;
    struct request *request;  /* while it is in flight */
    struct request *own_send; /* beside the receive, for a rank that sends to itself */
    int source;
};

static struct call calls[MOST_CALLS];
static int call_count;
static struct planned_group groups[MOST_GROUPS];
static int group_count;
static struct attempt (*attempts)[MOST_CALLS]; /* these two by rank */
static struct membership_state (*memberships)[MOST_GROUPS];

/* NONE if the worker is not in the group. */
static int rank_in(int group, const struct host *worker)
{
    for (uint32_t rank = 0; rank < groups[group].size; rank++) {
        if (groups[group].ranks[rank] == worker->index)
            return (int)rank;
    }
    return NONE;
}

static struct operation draw_operation(enum collective kind, uint32_t workers, uint32_t most_bytes)
{
    struct operation operation = {kind, .dtype = one_in(4) ? DTYPE_U8 : DTYPE_F32};
    if (kind != COLLECTIVE_BARRIER && !one_in(16))
        operation.count = (one_in(3) ? any_magnitude(1, 256) : 1 + below(most_bytes)) /
                          dtype_size(operation.dtype);
    if (kind == COLLECTIVE_REDUCE || kind == COLLECTIVE_BROADCAST || kind == COLLECTIVE_GATHER ||
        kind == COLLECTIVE_SCATTER)
        operation.root = (int)below(workers);
    if (collective_reduces(kind) && operation.dtype == DTYPE_F32 && one_in(3))
        operation.wire = below(WIRE_INT8 + 1); /* the others are too rough for the oracle */
    return operation;
}

static struct call *add_call(struct operation operation, int group)
{
    struct problem problem = {operation, (uint32_t)call_count, groups[group].size,
                              .in_place = !one_in(3) &&
                                          operation.collective != COLLECTIVE_ALL_TO_ALL &&
                                          operation.collective != COLLECTIVE_SEND};
    calls[call_count] = (struct call){problem, group, NONE, NONE};
    return &calls[call_count++];
}

/* Groups use the same names, each for tensors of its own. */
static struct call *add_named(int group, uint32_t number, uint32_t most_bytes)
{
    int previous = groups[group].last_uses[number];
    groups[group].last_uses[number] = call_count;
    if (previous != NONE) {
        struct call *call = add_call(calls[previous].problem.operation, group);
        call->after_finishing = previous;
        return call;
    }
    struct operation operation =
        draw_operation(COLLECTIVE_PUSH_PULL, groups[group].size, most_bytes);
    char *name = allocate(HOST_NAME_SIZE);
    snprintf(name, HOST_NAME_SIZE, "tensor %u", number);
    operation.name = name;
    operation.priority = (int32_t)below(4);
    return add_call(operation, group);
}

static struct call *add_collective(int group, uint32_t most_bytes)
{
    enum collective kind = COLLECTIVE_ALLREDUCE + below(COLLECTIVE_BARRIER);
    int number = call_count, last = groups[group].last_collective;
    enum collective before = last == NONE ? kind : calls[last].problem.operation.collective;
    if ((before == COLLECTIVE_ALLGATHER || before == COLLECTIVE_REDUCE_SCATTER) && one_in(2))
        kind = COLLECTIVE_ALLGATHER + COLLECTIVE_REDUCE_SCATTER - before; /* as under FSDP */
    struct call *call = add_call(draw_operation(kind, groups[group].size, most_bytes / 2), group);
    call->problem.is_uneven = kind == COLLECTIVE_ALL_TO_ALL && !one_in(3);
    call->after_submitting = last;
    groups[group].last_collective = number;
    return call;
}

/* Each has a tag of its own, or shares that of the group's last one, which it must then follow. */
static struct call *add_message(int group, uint32_t most_bytes)
{
    int number = call_count, last = groups[group].last_message;
    struct call *call = add_call(draw_operation(COLLECTIVE_SEND, 1, most_bytes), group);
    struct problem *problem = &call->problem;
    problem->operation.tag = number;
    problem->sender = below(groups[group].size);
    problem->receiver = below(groups[group].size);
    if (last != NONE && one_in(2)) {
        problem->operation.tag = calls[last].problem.operation.tag;
        problem->sender = calls[last].problem.sender;
        call->after_submitting = last;
    }
    groups[group].last_message = number;
    return call;
}

/* The first is the job. Any other has some of its ranks, in any order. */
static void add_group(uint32_t workers)
{
    struct planned_group *group = &groups[group_count];
    group->size = group_count == 0 ? workers : 1 + below(workers);
    group->last_collective = group->last_message = NONE;
    for (int i = 0; i < MOST_CALLS; i++)
        group->last_uses[i] = NONE;
    for (uint32_t i = 0; i < workers; i++) {
        uint32_t place = group_count == 0 ? i : below(i + 1);
        group->ranks[i] = group->ranks[place];
        group->ranks[place] = i;
    }
    group_count++;
}

static void make_room(uint32_t workers)
{
    attempts = allocate(workers * sizeof *attempts);
    memberships = allocate(workers * sizeof *memberships);
}

void workload_draw(uint32_t workers, uint32_t most_bytes)
{
    uint32_t names = 1 + below(MOST_CALLS / 2), named_quarters = below(5);
    for (uint32_t count = one_in(4) ? 1 : 1 + below(MOST_GROUPS); count > 0; count--)
        add_group(workers);
    for (int number = 0, count = 1 + (int)below(MOST_CALLS); number < count; number++) {
        int group = (int)below((uint32_t)group_count);
        struct call *call = below(4) < named_quarters ? add_named(group, below(names), most_bytes)
                            : one_in(4)               ? add_message(group, most_bytes)
                                                      : add_collective(group, most_bytes);
        if (number > 0 && call->after_finishing == NONE && one_in(3))
            call->after_finishing = (int)below((uint32_t)number);
    }
    make_room(workers);
}

void workload_of_one_tensor(uint32_t workers, uint32_t bytes)
{
    add_group(workers);
    add_call((struct operation){COLLECTIVE_PUSH_PULL, .count = bytes / sizeof(float), .name = "w"},
             0);
    make_room(workers);
}

static void add_timed(enum collective kind, uint32_t workers, uint64_t bytes)
{
    bool has_blocks =
        kind != COLLECTIVE_ALLREDUCE && kind != COLLECTIVE_REDUCE && kind != COLLECTIVE_BROADCAST;
    uint64_t count = bytes / sizeof(float) / (has_blocks ? workers : 1);
    struct call *call = add_call((struct operation){kind, .count = count}, 0);
    call->problem.zeros = allocate(2 * bytes);
    call->problem.in_place = !has_blocks;
    call->after_submitting = call_count - 2;
    call->after_finishing = call_count > 1 ? 0 : NONE;
}

/* The first allreduce only makes the connections. */
void workload_to_time(uint32_t workers, const enum collective kinds[2], uint64_t bytes)
{
    add_group(workers);
    add_timed(COLLECTIVE_ALLREDUCE, workers, bytes / 16);
    for (int i = 0; i < 2 && kinds[i]; i++)
        add_timed(kinds[i], workers, bytes);
    make_room(workers);
}

static bool may_submit(const struct attempt *own, int number)
{
    const struct call *call = &calls[number];
    return !own[number].is_submitted &&
           (call->after_submitting == NONE || own[call->after_submitting].is_submitted) &&
           (call->after_finishing == NONE || own[call->after_finishing].is_finished);
}

static void submit_any(void *subject);

/* Now and then a rank computes for so long that a server which was dropped can come back. */
static void submit_soon(struct host *worker)
{
    double seconds =
        !job.shape.is_plain && one_in(64) ? below(8) : worker->actor.pace * any_magnitude(1, 256);
    after(fmax(seconds, job.computes_until - now()), &worker->actor, submit_any, worker);
}

/* A worker makes a group only when it first needs it, so each makes them in an order of its own. */
static bool is_open(struct host *worker, int index)
{
    struct membership_state *own = &memberships[worker->index][index];
    const struct planned_group *group = &groups[index];
    struct error error;
    if (!own->group)
        MUST(worker_add_group(&worker->worker, group->ranks, group->size,
                              (char[]){(char)('a' + index), 0}, worker->settings.stall_timeout,
                              &own->group, &error));
    return own->group->is_open;
}

static void submit(const struct problem *problem, struct group *group, struct attempt *attempt)
{
    uint32_t rank = group->info.roster->self;
    struct operation *posed = &attempt->posed;
    struct error error;
    attempt->is_finished = problem->operation.collective == COLLECTIVE_SEND &&
                           rank != problem->sender && rank != problem->receiver;
    if (attempt->is_finished)
        return;
    *posed = oracle_pose(problem, rank);
    if (posed->collective == COLLECTIVE_SEND && rank == problem->receiver) {
        if (rank == problem->sender)
            MUST(operation_start(&group->pipeline, posed, &attempt->own_send, &error));
        posed->collective = COLLECTIVE_RECEIVE;
        posed->root = one_in(3) ? ANY_SOURCE : (int)problem->sender;
        posed->source = &attempt->source;
    }
    MUST(operation_start(&group->pipeline, posed, &attempt->request, &error));
}

static void submit_any(void *subject)
{
    struct host *worker = subject;
    struct attempt *own = attempts[worker->index];
    int choices[MOST_CALLS];
    uint32_t choice_count = 0;
    for (int number = 0; number < call_count; number++) {
        if (may_submit(own, number))
            choices[choice_count++] = number;
    }
    if (choice_count == 0 || worker->member.has_verdict)
        return;

    int number = choices[below(choice_count)], group = calls[number].group;
    if (!is_open(worker, group)) {
        after(1e-3 * any_magnitude(1, 64), &worker->actor, submit_any, worker);
        return;
    }
    own[number].is_submitted = true;
    job.tally->last_submitted = now();
    submit(&calls[number].problem, memberships[worker->index][group].group, &own[number]);
    if (own[number].is_finished)
        workload_follow(worker);
    submit_soon(worker);
}

static void collect(struct host *worker, struct call *call, struct attempt *attempt)
{
    enum status status = attempt->request->status;
    if (status == STATUS_PENDING ||
        (attempt->own_send && attempt->own_send->status == STATUS_PENDING))
        return;
    if (status == STATUS_OK) {
        oracle_check(&call->problem, (uint32_t)rank_in(call->group, worker), &attempt->posed);
        attempt->is_finished = true;
        job.tally->results++;
        job.tally->group_results += call->group > 0;
        job.last_progress = job.tally->last_finished = now();
        submit_soon(worker);
    } else if (strcmp(attempt->request->cause, worker->member.verdict.message) != 0) {
        fail("operation %u failed on %s: %s", call->problem.number, worker->name,
             attempt->request->cause);
    }
    oracle_discard(&call->problem, &attempt->posed);
    request_release(attempt->request);
    if (attempt->own_send)
        request_release(attempt->own_send);
    attempt->request = NULL;
}

static void start(struct host *worker)
{
    struct error error;
    MUST(worker_open_job(&worker->worker, &error));
    memberships[worker->index][0].group = generations_hand_over(&worker->worker);
    job.has_worked = true;
    for (int number = 0; number < call_count; number++) {
        struct attempt *attempt = &attempts[worker->index][number];
        attempt->is_submitted = attempt->is_finished = rank_in(calls[number].group, worker) == NONE;
    }
    submit_soon(worker);
}

static bool is_done_with(const struct host *worker, int group)
{
    for (int number = 0; number < call_count; number++) {
        if ((group == 0 || calls[number].group == group) &&
            !attempts[worker->index][number].is_finished)
            return false;
    }
    return true;
}

static void leave(struct host *worker, struct membership_state *own)
{
    own->has_left = true;
    intake_announce_leaving(&own->group->pipeline.intake);
    if (own->group == worker->worker.job)
        generations_finish(&worker->worker);
    else
        worker_leave_group(&worker->worker, own->group);
}

void workload_follow(struct host *worker)
{
    struct attempt *own = attempts[worker->index];
    for (int number = 0; number < call_count; number++) {
        if (own[number].request)
            collect(worker, &calls[number], &own[number]);
    }
    if (worker->member.has_verdict)
        return;
    if (worker->worker.has_geometry && !worker->worker.job->is_open)
        start(worker);
    for (int group = group_count; group-- > 0;) {
        struct membership_state *state = &memberships[worker->index][group];
        if (state->group && !state->has_left && is_done_with(worker, group))
            leave(worker, state);
    }
}

bool workload_is_idle(const struct host *worker)
{
    for (int number = 0; number < call_count; number++) {
        if (attempts[worker->index][number].request)
            return false;
    }
    return true;
}

bool workload_is_done(const struct host *worker)
{
    return is_done_with(worker, 0);
}

void workload_print_pending(void)
{
    for (uint32_t rank = 0; rank < job.shape.workers; rank++) {
        for (int number = 0; number < call_count; number++) {
            const struct request *request = attempts[rank][number].request;
            if (request)
                fprintf(stderr, "rank %u waits for operation %d of group %d, %s\n", rank, number,
                        calls[number].group, describe(&request->description).text);
        }
    }
}
