#include "worker/apps/bert/train/modes/rounds.h"

#include <math.h>
#include <stdlib.h>

#include "common/base/clock.h"
#include "common/base/thread.h"

/* A rank with no news joins a vote after a share of the time since the last round. So votes are few
 * however long a step is, and hold up a round only briefly. */
#define PATIENCE_SHARE 0.125
#define LEAST_PATIENCE_SECONDS 0.002

/* Arrays of the model's size, in host memory. */
enum array {
    SHARED,
    UNSENT, /* this rank's changes since the latest round began */
    SENT,   /* its part in the round under way; zeros between rounds */
    SUM,    /* the thread's */
    BEFORE, /* the caller's: the weights before its step, and after it */
    AFTER,
    ARRAY_COUNT,
};

struct tally {
    struct ticket_sums sums;
    double tickets[]; /* by rank */
};

struct rounds {
    struct rounds_setup setup;
    uint64_t count;
    pthread_t thread;
    bool has_thread;

    struct tally *tally; /* the thread's */

    pthread_mutex_t mutex; /* for all the rest */
    pthread_cond_t changed;
    int64_t dealt, end; /* equal on all ranks; only the thread changes them */
    float *arrays[ARRAY_COUNT];
    int64_t *tickets; /* a ring of this rank's, which the counts below index */
    int64_t received, taken, given, sent;
    struct ticket_sums unsent_sums;
    bool must_quit, has_ended;
    struct error result; /* once it has ended */
};

static int staleness(const struct rounds *self)
{
    return self->setup.job->max_staleness;
}

static void deal(struct rounds *self, int rank, int64_t count)
{
    for (; count > 0 && self->dealt < self->end; count--, self->dealt++) {
        if (rank == self->setup.job->rank)
            self->tickets[self->received++ % staleness(self)] = self->dealt;
    }
}

/* At half of its tickets, a rank can work on the rest while the round travels. */
static bool wants_round(const struct rounds *self)
{
    return self->given - self->sent >= (staleness(self) + 1) / 2;
}

/* Once all tickets are dealt, one last round takes all that is left. A rank that hangs is then
 * missing from a collective, so the library's stall timeout names it. */
static bool is_ready(const struct rounds *self)
{
    return self->dealt == self->end ? self->given == self->received : wants_round(self);
}

static enum status await_news(struct rounds *self, double quiet_seconds, uint8_t *wanted,
                              struct error *error)
{
    double deadline = clock_now() + fmax(quiet_seconds * PATIENCE_SHARE, LEAST_PATIENCE_SECONDS);
    pthread_mutex_lock(&self->mutex);
    while (!self->must_quit && !is_ready(self)) {
        if (self->dealt == self->end)
            pthread_cond_wait(&self->changed, &self->mutex);
        else if (!condition_wait_until(&self->changed, &self->mutex, deadline))
            break;
    }
    *wanted = is_ready(self);
    bool quits = self->must_quit;
    pthread_mutex_unlock(&self->mutex);
    return quits ? FAIL(error, STATUS_ABORTED, "the rank's step has failed") : STATUS_OK;
}

static enum status await_round(struct rounds *self, struct error *error)
{
    double start = clock_now();
    for (uint8_t wanted = 0; !wanted;) {
        TRY(await_news(self, clock_now() - start, &wanted, error));
        TRY(job_check(gradsum_allreduce(self->setup.job->context, &wanted, &wanted, 1, GRADSUM_U8,
                                        GRADSUM_MAX, NULL, NULL),
                      error));
    }
    return STATUS_OK;
}

static size_t tally_size(const struct rounds *self)
{
    return sizeof *self->tally + self->setup.job->size * sizeof(double);
}

static void take_unsent(struct rounds *self)
{
    memset(self->tally, 0, tally_size(self));
    pthread_mutex_lock(&self->mutex);
    float *zeros = self->arrays[SENT];
    self->arrays[SENT] = self->arrays[UNSENT];
    self->arrays[UNSENT] = zeros;
    self->tally->sums = self->unsent_sums;
    self->tally->tickets[self->setup.job->rank] = (double)(self->given - self->sent);
    self->unsent_sums = (struct ticket_sums){0};
    self->sent = self->given;
    pthread_mutex_unlock(&self->mutex);
}

/* The commit keeps the survivors' shared weights equal. */
static enum status sum_changes(struct rounds *self, struct error *error)
{
    struct job *job = self->setup.job;
    gradsum_options options = GRADSUM_OPTIONS_INIT;
    options.wire = self->setup.wire;
    gradsum_handle *handle;
    TRY(job_check(gradsum_allreduce(job->context, self->tally, self->tally,
                                    tally_size(self) / sizeof(double), GRADSUM_F64, GRADSUM_SUM,
                                    NULL, &handle),
                  error));
    enum status status =
        job_check(gradsum_allreduce(job->context, self->arrays[SENT], self->arrays[SUM],
                                    self->count, GRADSUM_F32, GRADSUM_SUM, &options, NULL),
                  error);
    gradsum_status tallied = gradsum_wait(handle);
    gradsum_release(handle);
    TRY(status ? status : job_check(tallied, error));
    return job_commit(job, error);
}

static bool reports_signal(const struct step_sums *sums)
{
    for (int number = 1; number < SIGNAL_LIMIT; number++) {
        if (sums->signals[number] > 0)
            return true;
    }
    return false;
}

/* Returns how many tickets it has merged. */
static int64_t merge(struct rounds *self)
{
    int64_t merged = 0, size = self->setup.job->size;
    pthread_mutex_lock(&self->mutex);
    float *shared = self->arrays[SHARED], *sum = self->arrays[SUM];
    for (uint64_t i = 0; i < self->count; i++)
        shared[i] += sum[i];
    memset(self->arrays[SENT], 0, self->count * sizeof(float));
    if (reports_signal(&self->tally->sums.sums))
        self->end = (int64_t)round_up(self->dealt, size);
    for (int rank = 0; rank < size; rank++) {
        deal(self, rank, (int64_t)self->tally->tickets[rank]);
        merged += (int64_t)self->tally->tickets[rank];
    }
    pthread_cond_broadcast(&self->changed);
    pthread_mutex_unlock(&self->mutex);
    return merged;
}

static enum status run_rounds(struct rounds *self, struct error *error)
{
    for (int64_t merged = 0; merged < self->end;) {
        TRY(await_round(self, error));
        take_unsent(self);
        TRY(sum_changes(self, error));
        int64_t more = merge(self);
        merged += more;
        TRY(self->setup.merged(self->setup.user, &self->tally->sums, more, error));
    }
    return STATUS_OK;
}

static void *run_thread(void *argument)
{
    struct rounds *self = argument;
    struct error error = {0};
    error.status = run_rounds(self, &error);
    pthread_mutex_lock(&self->mutex);
    self->result = error;
    self->has_ended = true;
    pthread_cond_broadcast(&self->changed);
    pthread_mutex_unlock(&self->mutex);
    return NULL;
}

enum status rounds_open(const struct rounds_setup *setup, struct rounds **rounds,
                        struct error *error)
{
    struct rounds *self = *rounds = malloc(sizeof *self);
    if (!self)
        return FAIL_MEMORY(error, "asynchronous training");
    *self = (struct rounds){
        .setup = *setup,
        .count = bert_model_value_count(setup->model),
        .end = setup->ticket_count,
        .mutex = PTHREAD_MUTEX_INITIALIZER,
    };
    condition_init(&self->changed);
    self->tally = malloc(tally_size(self));
    self->tickets = calloc((size_t)staleness(self), sizeof *self->tickets);
    bool fits = self->tally && self->tickets;
    for (int i = 0; fits && i < ARRAY_COUNT; i++)
        fits = (self->arrays[i] = calloc(self->count, sizeof(float))) != NULL;
    if (!fits)
        return FAIL_MEMORY(error, "asynchronous training");
    TRY(bert_model_read_values(setup->model, BERT_WEIGHTS, 0, self->arrays[SHARED], self->count,
                               error));
    for (int i = 0; i < staleness(self) * setup->job->size; i++)
        deal(self, i % setup->job->size, 1);
    TRY(thread_start(&self->thread, "bert-rounds", run_thread, self, error));
    self->has_thread = true;
    return STATUS_OK;
}

/* How many steps the job makes for each of this rank's. A slow rank's few steps say too little
 * about the others' many. */
static float forecast_factor(const struct rounds *self)
{
    return fminf((float)self->dealt / (float)self->received, (float)self->setup.job->size);
}

enum status rounds_take(struct rounds *rounds, int64_t *ticket, struct error *error)
{
    struct rounds *self = rounds;
    pthread_mutex_lock(&self->mutex);
    while (!self->has_ended && self->taken == self->received)
        pthread_cond_wait(&self->changed, &self->mutex);
    *ticket = self->has_ended ? -1 : self->tickets[self->taken++ % staleness(self)];
    float *weights = self->arrays[BEFORE];
    const float *shared = self->arrays[SHARED], *sent = self->arrays[SENT];
    const float *unsent = self->arrays[UNSENT];
    const float factor = forecast_factor(self);
    for (uint64_t i = 0; i < self->count; i++)
        weights[i] = shared[i] + factor * (sent[i] + unsent[i]);
    pthread_mutex_unlock(&self->mutex);
    if (*ticket >= 0)
        return bert_model_write_values(self->setup.model, BERT_WEIGHTS, 0, weights, self->count,
                                       error);
    *error = self->result;
    return error->status;
}

enum status rounds_give(struct rounds *rounds, const struct ticket_sums *sums, struct error *error)
{
    struct rounds *self = rounds;
    const float *before = self->arrays[BEFORE];
    float *after = self->arrays[AFTER];
    TRY(bert_model_read_values(self->setup.model, BERT_WEIGHTS, 0, after, self->count, error));
    pthread_mutex_lock(&self->mutex);
    float *unsent = self->arrays[UNSENT];
    for (uint64_t i = 0; i < self->count; i++)
        unsent[i] += after[i] - before[i];
    ticket_sums_add(&self->unsent_sums, sums, 1);
    self->given++;
    pthread_cond_broadcast(&self->changed);
    pthread_mutex_unlock(&self->mutex);
    return STATUS_OK;
}

static enum status end_thread(struct rounds *self, struct error *error)
{
    pthread_mutex_lock(&self->mutex);
    self->must_quit = true;
    pthread_cond_broadcast(&self->changed);
    pthread_mutex_unlock(&self->mutex);
    pthread_join(self->thread, NULL);
    return bert_model_write_values(self->setup.model, BERT_WEIGHTS, 0, self->arrays[SHARED],
                                   self->count, error);
}

enum status rounds_close(struct rounds *rounds, enum status status, struct error *error)
{
    struct error later;
    if (rounds->has_thread) {
        enum status ended = end_thread(rounds, status ? &later : error);
        status = status ? status : ended;
    }
    for (int i = 0; i < ARRAY_COUNT; i++)
        free(rounds->arrays[i]);
    free(rounds->tally);
    free(rounds->tickets);
    pthread_cond_destroy(&rounds->changed);
    free(rounds);
    return status;
}
