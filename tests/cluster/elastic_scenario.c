/* `elastic-scenario STOP [cuda]` is one rank of an elastic job that checks every kind of operation
 * in each step, until the file STOP exists. SIGUSR1 makes its machine leave, and each step takes
 * GRADSUM_TEST_PAUSE_MS longer. It exits with 1 after an error from the library, and with 3 when a
 * check fails. */
#include <gradsum.h>
#include <inttypes.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "common/base/module.h"
#include "worker/cuda/buffers/buffers.h"

enum {
    COUNT = 100000,
    MOST_RANKS = 64,
};

struct rank {
    gradsum_context *job, *group;
    const char *stop;
    useconds_t pause;
    int64_t step;
    bool has_state, is_done, leaves;
    int32_t *values;

    const struct buffers_module *gpu; /* NULL without one */
    void *on_gpu;
    gradsum_options options;
};

static volatile sig_atomic_t is_told_to_leave;

#define STEP(call)                       \
    do {                                 \
        gradsum_status status_ = (call); \
        if (status_ != GRADSUM_OK)       \
            return status_;              \
    } while (0)

static void expect(bool condition, const char *what)
{
    if (condition)
        return;
    fprintf(stderr, "check failed: %s\n", what);
    _Exit(3);
}

static void move(const struct rank *self, void *to, const void *from)
{
    struct error error;
    void *stream = self->options.stream;
    expect(!self->gpu ||
               (self->gpu->copy(to, from, COUNT * sizeof(int32_t), stream, &error) == STATUS_OK &&
                self->gpu->synchronize(stream, &error) == STATUS_OK),
           error.message);
}

static gradsum_status check_sum(const struct rank *self, gradsum_context *context, const char *name)
{
    int size = gradsum_size(context), rank = gradsum_rank(context);
    void *buffer = self->gpu ? self->on_gpu : self->values;
    gradsum_handle *handle;
    for (int i = 0; i < COUNT; i++)
        self->values[i] = i % size == rank ? i + (int32_t)self->step : 0;
    move(self, buffer, self->values);
    STEP(name ? gradsum_push_pull(context, name, buffer, buffer, COUNT, GRADSUM_I32, GRADSUM_SUM,
                                  &self->options, &handle)
              : gradsum_allreduce(context, buffer, buffer, COUNT, GRADSUM_I32, GRADSUM_SUM,
                                  &self->options, &handle));
    gradsum_status status = gradsum_stream_wait(handle, self->options.stream);
    gradsum_release(handle);
    STEP(status);
    move(self, self->values, buffer);
    for (int i = 0; i < COUNT; i++)
        expect(self->values[i] == i + self->step, "a sum is wrong");
    return GRADSUM_OK;
}

/* Each rank tells each whether it should stop, or whether its machine should leave. */
static gradsum_status exchange_news(const struct rank *self, bool *is_done, bool *leaves)
{
    uint8_t said[MOST_RANKS], heard[MOST_RANKS];
    int size = gradsum_size(self->job), local_size = gradsum_local_size(self->job);
    int news = (access(self->stop, F_OK) == 0) | is_told_to_leave << 1;
    for (int rank = 0; rank < size; rank++)
        said[rank] =
            (uint8_t)(rank / local_size == gradsum_rank(self->job) / local_size ? news : news & 1);
    STEP(gradsum_all_to_all(self->job, said, heard, 1, GRADSUM_U8, NULL, NULL));
    for (int rank = 0; rank < size; rank++) {
        *is_done |= heard[rank] & 1;
        *leaves |= heard[rank] >> 1;
    }
    return GRADSUM_OK;
}

static gradsum_status take_step(struct rank *self)
{
    char name[16];
    bool is_done = false, leaves = false;
    snprintf(name, sizeof name, "%d", (int)(self->step % 50));
    STEP(check_sum(self, self->job, name));
    if (self->pause)
        usleep(self->pause);
    STEP(check_sum(self, self->job, NULL));
    STEP(check_sum(self, self->group, name));
    STEP(exchange_news(self, &is_done, &leaves));
    STEP(gradsum_commit(self->job));
    self->step++;
    self->is_done = is_done;
    self->leaves = leaves;
    return GRADSUM_OK;
}

static gradsum_status work(struct rank *self)
{
    int rank = gradsum_rank(self->job), size = gradsum_size(self->job), ranks[MOST_RANKS],
        count = 0;
    int64_t step = self->step;
    STEP(gradsum_broadcast(self->job, &step, 1, GRADSUM_I64, 0, NULL, NULL));
    expect(!self->has_state || step == self->step, "a step was applied on only some ranks");
    self->step = step;
    self->has_state = true;
    for (int each = rank % 2; each < size; each += 2)
        ranks[count++] = each;
    STEP(gradsum_group_create(self->job, ranks, count, NULL, &self->group));
    bool is_short = size < gradsum_min_size(self->job);
    if (!is_short)
        STEP(take_step(self));
    printf("rank %d of %d is %s as %d at step %" PRId64 "\n", rank, size,
           is_short ? "waiting" : "running", getpid(), step);
    fflush(stdout);
    if (is_short)
        STEP(gradsum_commit(self->job));
    while (!self->is_done && !self->leaves)
        STEP(take_step(self));
    return GRADSUM_OK;
}

static void open_gpu(struct rank *self)
{
    struct error error;
    const void *table = NULL;
    expect(module_load("buffers", sizeof *self->gpu, &table, &error) == STATUS_OK, error.message);
    self->gpu = table;
    self->options.memory = GRADSUM_MEMORY_CUDA;
    expect(self->gpu->open(gradsum_local_rank(self->job), &self->options.stream, &error) ==
                   STATUS_OK &&
               self->gpu->allocate(COUNT * sizeof(int32_t), &self->on_gpu, &error) == STATUS_OK,
           error.message);
}

static void note_signal(int number)
{
    (void)number;
    is_told_to_leave = 1;
}

static gradsum_status run(struct rank *self, bool uses_gpu)
{
    STEP(gradsum_init(NULL, &self->job));
    STEP(gradsum_alloc(self->job, COUNT * sizeof(int32_t), (void **)&self->values));
    if (uses_gpu)
        open_gpu(self);
    gradsum_status status;
    while ((status = work(self)) == GRADSUM_REGROUPED)
        STEP(gradsum_regroup(&self->job));
    return status;
}

int main(int argc, char **argv)
{
    struct rank self = {.stop = argc > 1 ? argv[1] : "", .options = GRADSUM_OPTIONS_INIT};
    const char *pause_ms = getenv("GRADSUM_TEST_PAUSE_MS");
    self.pause = pause_ms ? (useconds_t)strtoul(pause_ms, NULL, 10) * 1000 : 0;
    signal(SIGUSR1, note_signal);
    gradsum_status status = run(&self, argc > 2);
    if (status != GRADSUM_OK)
        fprintf(stderr, "%s: %s\n", gradsum_status_name(status), gradsum_last_error());
    bool leaves = status == GRADSUM_OK && !self.is_done;
    if (self.job && (leaves ? gradsum_leave : gradsum_finalize)(self.job) != GRADSUM_OK &&
        status == GRADSUM_OK) {
        fprintf(stderr, "%s\n", gradsum_last_error());
        return 1;
    }
    if (status == GRADSUM_OK)
        printf("%s at step %" PRId64 "\n", leaves ? "left" : "done", self.step);
    return status != GRADSUM_OK;
}
