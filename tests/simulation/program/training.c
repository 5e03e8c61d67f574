#include "tests/simulation/program/training.h"

#include <string.h>

#include "worker/lib/generations.h"
#include "worker/lib/operation.h"

enum {
    MOST_STEPS = 32,
    MOST_WORDS = 256,
};

/* `history` is a digest of the generations in which the steps were taken. */
struct state {
    uint64_t step, history;
    uint64_t ballast[MOST_WORDS];
};

enum activity {
    JOINING,
    REGROUPING,
    SYNCING,
    COMPUTING,
    SUMMING,
    COMMITTING,
    LEAVING,
};

static struct trainee {
    enum activity activity;
    struct group *job;
    struct request *request;
    bool has_state, is_waiting, is_told_to_leave;
    struct state state, received;
    int64_t gradients[MOST_WORDS];
} * trainees;

static uint64_t step_count, word_count;

/* Of each step that some worker has built on. */
static uint64_t histories[MOST_STEPS + 1];

void training_draw(void)
{
    trainees = allocate(MAX_HOSTS * sizeof *trainees);
    step_count = any_magnitude(4, MOST_STEPS);
    word_count = any_magnitude(1, MOST_WORDS);
}

static void submit(struct trainee *self, enum activity activity, struct operation operation)
{
    struct error error;
    enum status status = operation_start(&self->job->pipeline, &operation, &self->request, &error);
    self->activity = status == STATUS_OK ? activity : REGROUPING;
}

/* The ranks share the words out, so the sum is the same for any number of them. */
static void sum(void *subject)
{
    struct host *worker = subject;
    struct trainee *self = &trainees[worker->index];
    const struct roster *roster = self->job->info.roster;
    bool is_named = self->state.step % 3 > 0;
    for (uint64_t i = 0; i < word_count; i++)
        self->gradients[i] =
            i % roster->machine_count == roster->self ? (int64_t)(i + self->state.step) : 0;
    submit(self, SUMMING,
           (struct operation){is_named ? COLLECTIVE_PUSH_PULL : COLLECTIVE_ALLREDUCE,
                              self->gradients, self->gradients, word_count, DTYPE_I64,
                              .name = is_named ? &"abcd"[self->state.step % 4] : NULL});
    training_follow(worker);
}

static void commit(struct host *worker, struct trainee *self)
{
    struct error error;
    self->activity =
        generations_begin_commit(&worker->worker, &error) == STATUS_OK ? COMMITTING : REGROUPING;
}

static void go_on(struct host *worker, struct trainee *self)
{
    self->activity = self->state.step == step_count ? LEAVING : COMPUTING;
    if (self->activity == COMPUTING) {
        after(worker->actor.pace * any_magnitude(1, 256) + (one_in(8) ? 0.3 : 0), &worker->actor,
              sum, worker);
        return;
    }
    intake_announce_leaving(&self->job->pipeline.intake);
    generations_finish(&worker->worker);
}

static void take_state(struct host *worker, struct trainee *self)
{
    const struct roster *roster = self->job->info.roster;
    if (self->has_state &&
        (self->received.step != self->state.step || self->received.history != self->state.history))
        fail("%s is at step %d, but rank 0 at step %d or on another path", worker->name,
             (int)self->state.step, (int)self->received.step);
    job.tally->newcomers += !self->has_state;
    self->state = self->received;
    self->has_state = true;
    if ((self->is_waiting = roster->machine_count < job.shape.min_workers))
        commit(worker, self);
    else
        go_on(worker, self);
}

/* A worker that is lost may have applied one step that the survivors take again, but never two. */
static void apply(struct host *worker, struct trainee *self)
{
    struct state *state = &self->state;
    if (histories[state->step] && histories[state->step] != state->history)
        fail("%s has taken step %d in a second job", worker->name, (int)state->step);
    histories[state->step++] = state->history;
    state->history =
        scramble(state->history + self->job->info.id + self->job->info.roster->nodes[0].id);
    job.tally->steps++;
    job.last_progress = now();
}

static void finish_commit(struct host *worker, struct trainee *self)
{
    struct error error;
    bool was_cut_short = worker->worker.generations.commit.request->status == STATUS_REGROUPED;
    enum status status = generations_test_commit(&worker->worker, &error);
    if (status == STATUS_PENDING)
        return;
    self->activity = REGROUPING;
    if (status != STATUS_OK || self->is_waiting)
        return;
    job.tally->settled_commits += was_cut_short;
    apply(worker, self);
    if (self->is_told_to_leave && self->state.step < step_count) {
        self->activity = LEAVING;
        generations_depart(&worker->worker);
    } else {
        go_on(worker, self);
    }
}

static void finish_operation(struct host *worker, struct trainee *self)
{
    enum status status = self->request->status;
    if (status == STATUS_PENDING)
        return;
    request_release(self->request);
    if (status != STATUS_OK) {
        self->activity = REGROUPING;
    } else if (self->activity == SYNCING) {
        take_state(worker, self);
    } else {
        for (uint64_t i = 0; i < word_count; i++) {
            if (self->gradients[i] != (int64_t)(i + self->state.step))
                fail("%s has a wrong sum in step %d", worker->name, (int)self->state.step);
        }
        commit(worker, self);
    }
}

static void regroup(struct host *worker, struct trainee *self)
{
    if (!worker->worker.generations.is_agreed || self->job == worker->worker.job ||
        worker->member.has_verdict)
        return;
    job.tally->regroupings += self->job != NULL;
    job.last_progress = now();
    job.has_worked = true;
    self->job = generations_hand_over(&worker->worker);
    if (self->job->info.roster->self == 0 && !self->has_state)
        fail("%s is rank 0 without the state", worker->name);
    self->received = self->state;
    submit(self, SYNCING,
           (struct operation){COLLECTIVE_BROADCAST, &self->received, &self->received,
                              2 + word_count, .dtype = DTYPE_I64});
}

void training_follow(struct host *worker)
{
    struct trainee *self = &trainees[worker->index];
    struct error error;
    for (enum activity before = LEAVING; before != self->activity;) {
        before = self->activity;
        if (before == JOINING && worker->worker.has_geometry && !worker->member.has_verdict) {
            MUST(worker_open_job(&worker->worker, &error));
            self->has_state = worker->index < job.shape.workers;
            self->activity = REGROUPING;
        } else if (before == REGROUPING) {
            regroup(worker, self);
        } else if (before == SYNCING || before == SUMMING) {
            finish_operation(worker, self);
        } else if (before == COMMITTING) {
            finish_commit(worker, self);
        }
    }
}

void training_tell_to_leave(struct host *worker)
{
    worker->is_struck = trainees[worker->index].is_told_to_leave = true;
}

bool training_is_done(const struct host *worker)
{
    return trainees[worker->index].state.step == step_count;
}
