#include "tests/simulation/program/workload.h"

#include <stdio.h>
#include <string.h>

#include "common/control/describe.h"
#include "tests/simulation/program/oracle.h"
#include "tests/simulation/world/control.h"

enum {
    MOST_CALLS = 48,
    NONE = -1,
};

/* A worker may submit its calls in any order that these allow. They refer to earlier calls alone,
 * so the program cannot deadlock of itself. */
struct call {
    struct problem problem;
    int after_submitting; /* the collective before this one */
    int after_finishing;  /* the name's last use, or any call that the program waits for */
};

struct attempt {
    bool is_submitted, is_finished;
    struct operation posed;
    struct request *request; /* while it is in flight */
};

static struct call calls[MOST_CALLS];
static int call_count;
static struct attempt (*attempts)[MOST_CALLS]; /* by rank */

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
        operation.wire = below(WIRE_COUNT);
    return operation;
}

static struct call *add_call(struct operation operation, uint32_t workers)
{
    struct problem problem = {operation, (uint32_t)call_count, workers, .in_place = !one_in(3)};
    calls[call_count] = (struct call){problem, NONE, NONE};
    return &calls[call_count++];
}

static struct call *add_named(int *last_use, uint32_t workers, uint32_t most_bytes)
{
    int previous = *last_use;
    *last_use = call_count;
    if (previous != NONE) {
        struct call *call = add_call(calls[previous].problem.operation, workers);
        call->after_finishing = previous;
        return call;
    }
    struct operation operation = draw_operation(COLLECTIVE_PUSH_PULL, workers, most_bytes);
    char *name = allocate(HOST_NAME_SIZE);
    snprintf(name, HOST_NAME_SIZE, "tensor %d", call_count);
    operation.name = name;
    operation.priority = (int32_t)below(4);
    return add_call(operation, workers);
}

void workload_draw(uint32_t workers, uint32_t most_bytes)
{
    int last_uses[MOST_CALLS], last_collective = NONE;
    uint32_t names = 1 + below(MOST_CALLS / 2), named_quarters = below(5);
    for (uint32_t i = 0; i < names; i++)
        last_uses[i] = NONE;
    for (int number = 0, count = 1 + (int)below(MOST_CALLS); number < count; number++) {
        struct call *call = NULL;
        if (below(4) < named_quarters) {
            call = add_named(&last_uses[below(names)], workers, most_bytes);
        } else {
            enum collective kind = COLLECTIVE_ALLREDUCE + below(COLLECTIVE_BARRIER);
            call = add_call(draw_operation(kind, workers, most_bytes / 2), workers);
            call->after_submitting = last_collective;
            last_collective = number;
        }
        if (number > 0 && call->after_finishing == NONE && one_in(3))
            call->after_finishing = (int)below((uint32_t)number);
    }
    attempts = allocate(workers * sizeof *attempts);
}

void workload_of_one_tensor(uint32_t workers, uint32_t bytes)
{
    add_call((struct operation){COLLECTIVE_PUSH_PULL, .count = bytes / sizeof(float), .name = "w"},
             workers);
    attempts = allocate(workers * sizeof *attempts);
}

static bool may_submit(const struct attempt *own, int number)
{
    const struct call *call = &calls[number];
    return !own[number].is_submitted &&
           (call->after_submitting == NONE || own[call->after_submitting].is_submitted) &&
           (call->after_finishing == NONE || own[call->after_finishing].is_finished);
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
    if (choice_count == 0 || worker->has_verdict)
        return;

    int number = choices[below(choice_count)];
    struct error error;
    own[number].is_submitted = true;
    own[number].posed = oracle_pose(&calls[number].problem, worker->index);
    MUST(operation_start(&worker->context, &own[number].posed, &own[number].request, &error));
    workload_start(worker);
}

void workload_start(struct host *worker)
{
    after(worker->actor.pace * any_magnitude(1, 256), &worker->actor, submit_any, worker);
}

static void collect(struct host *worker, struct problem *problem, struct attempt *attempt)
{
    enum status status = attempt->request->status;
    if (status == STATUS_PENDING)
        return;
    if (status == STATUS_OK) {
        oracle_check(problem, worker->index, &attempt->posed);
        attempt->is_finished = true;
        job.tally->results++;
        job.last_progress = now();
        workload_start(worker);
    } else if (strcmp(attempt->request->cause, worker->verdict.message) != 0) {
        fail("operation %u failed on %s: %s", problem->number, worker->name,
             attempt->request->cause);
    }
    oracle_discard(problem, &attempt->posed);
    request_release(attempt->request);
    attempt->request = NULL;
}

void workload_collect(struct host *worker)
{
    struct attempt *own = attempts[worker->index];
    for (int number = 0; number < call_count; number++) {
        if (own[number].request)
            collect(worker, &calls[number].problem, &own[number]);
    }
    if (worker->said_goodbye || worker->has_verdict || !workload_is_done(worker))
        return;
    struct error error;
    MUST(intake_drain(&worker->context.intake, &error));
    control_post(worker, EMPTY_ENVELOPE(GOODBYE, goodbye));
    worker->said_goodbye = true;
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
    for (int number = 0; number < call_count; number++) {
        if (!attempts[worker->index][number].is_finished)
            return false;
    }
    return true;
}

void workload_print_pending(void)
{
    for (uint32_t rank = 0; rank < job.shape.workers; rank++) {
        for (int number = 0; number < call_count; number++) {
            const struct request *request = attempts[rank][number].request;
            if (request)
                fprintf(stderr, "rank %u waits for operation %d, %s\n", rank, number,
                        describe(&request->description).text);
        }
    }
}
