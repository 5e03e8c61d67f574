#include "worker/apps/baselines/baseline.h"

#include <limits.h>
#include <poll.h>
#include <unistd.h>

#include "common/base/clock.h"
#include "common/base/module.h"
#include "common/net/socket.h"
#include "common/sum/sum.h"
#include "worker/apps/baselines/queue.h"
#include "worker/lib/job_check.h"

const char *const comm_names[] = {"gradsum", "nccl", "mpi", "gloo", NULL};

struct baseline {
    enum comm_kind kind;
    gradsum_context *job;
    const struct baseline_module *module;
    struct module_setup setup;
    char address[ADDRESS_SIZE];
    struct countdown stall;
    struct queue *queue; /* NULL unless sums of host memory may be started */
};

static void add(enum dtype dtype, void *output, const void *a, const void *b, size_t count)
{
    sum_run(&(struct sum_task){.output = output,
                               .inputs = (const void *[]){a, b},
                               .input_count = 2,
                               .count = count,
                               .dtype = dtype,
                               .reduction = REDUCE_SUM});
}

static enum status gather(void *job, const void *own, void *all, size_t size, struct error *error)
{
    return job_check(gradsum_allgather(job, own, all, size, GRADSUM_U8, NULL, NULL), error);
}

static void note_progress(struct baseline *self)
{
    self->stall = countdown_start(self->setup.timeout);
}

static enum status watch_job(void *owner, struct error *error)
{
    struct baseline *self = owner;
    TRY(job_check(gradsum_check(self->job), error));
    if (!countdown_is_over(&self->stall))
        return STATUS_OK;
    return FAIL(error, STATUS_TIMEOUT,
                "--comm %s has made no progress for %g s (GRADSUM_STALL_TIMEOUT); does every rank "
                "make the same calls?",
                comm_names[self->kind], self->setup.timeout);
}

/* As for the job's own data: the one that the settings name, or that reaches the scheduler. */
static enum status find_address(const struct settings *settings, char address[ADDRESS_SIZE],
                                struct error *error)
{
    if (!settings_distributed(settings))
        return address_of_host("127.0.0.1", address, error);
    TRY(address_of_host(settings->scheduler_host, address, error));
    int probe = socket_connect(address, settings->scheduler_port);
    bool found = probe >= 0 && address_of_socket(probe, address);
    if (probe >= 0)
        close(probe);
    if (!found)
        return FAIL_ERRNO(error, "no address of this host reaches %s", settings->scheduler_host);
    return address_of_node(settings, address, error);
}

static enum status follow_job(struct baseline *self, struct error *error)
{
    struct settings settings;
    TRY(settings_read(&settings, ROLE_WORKER, environ, error));
    self->setup.ranks = (struct ranks){gradsum_rank(self->job), gradsum_size(self->job),
                                       gradsum_local_size(self->job), gather, self->job};
    self->setup.timeout = settings.stall_timeout;
    self->setup.interrupt = (struct interrupt){watch_job, self};
    self->setup.address = self->address;
    return self->kind == COMM_GLOO ? find_address(&settings, self->address, error) : STATUS_OK;
}

enum status baseline_open(const struct baseline_setup *setup, struct baseline **baseline,
                          struct error *error)
{
    const char *name = comm_names[setup->kind];
    if (wire_codec(setup->wire)->unit_count > 1)
        return FAIL(error, STATUS_ARGUMENT, "--comm %s has no --wire %s; try bf16 or fp16", name,
                    wire_name(setup->wire));
    if (setup->job && gradsum_min_size(setup->job) > 0)
        return FAIL(error, STATUS_ARGUMENT,
                    "--comm %s cannot go on without a lost worker; use --comm gradsum, or unset "
                    "GRADSUM_MIN_WORKERS",
                    name);
    const void *module;
    TRY(module_load(name, sizeof(struct baseline_module), &module, error));
    struct baseline *self = *baseline = malloc(sizeof *self);
    if (!self)
        return FAIL_MEMORY(error, "the baseline");
    *self = (struct baseline){setup->kind, setup->job, module,
                              .setup = {.dtype = setup->dtype,
                                        .wire_dtype = wire_dtype(setup->wire, setup->dtype),
                                        .most_count = setup->most_count,
                                        .add = add}};
    TRY(self->job ? follow_job(self, error)
                  : self->module->launch(false, &self->setup.ranks, error));
    note_progress(self);
    TRY(self->module->open(&self->setup, error));
    if (baseline_is_for_gpus(self->kind) || setup->most_started == 0)
        return STATUS_OK;
    return queue_open(module, setup->wire, setup->most_started, &self->queue, error);
}

const struct ranks *baseline_ranks(const struct baseline *baseline)
{
    return &baseline->setup.ranks;
}

/* A library only sees a connection close. The job soon knows which rank was lost, and why. */
static enum status explain_failure(const struct baseline *self, struct error *error)
{
    const int tries = 20, pause_ms = 50;
    for (int i = 0; self->job && i < tries; i++) {
        TRY(job_check(gradsum_check(self->job), error));
        poll(NULL, 0, pause_ms);
    }
    return error->status;
}

/* This takes no copy and no second thread, so that a bench times the library alone. */
static enum status run_on_host(const struct baseline *self, const struct op_call *calls, int count,
                               struct error *error)
{
    const struct baseline_module *module = self->module;
    if (count == 1 && calls->kind == OP_ALLREDUCE)
        return module_allreduce(module, calls->output, calls->count, self->setup.dtype, GIB, error);
    for (int i = 0; i < count; i++) {
        uint64_t blocks = op_blocks(calls[i].kind, self->setup.ranks.size);
        if (calls[i].count * blocks * dtype_size(self->setup.dtype) > INT_MAX)
            return FAIL(error, STATUS_ARGUMENT,
                        "--comm %s takes 2 GiB or more only in an allreduce",
                        comm_names[self->kind]);
    }
    if (count > 1 && module->call_together)
        return module->call_together(calls, count, error);
    for (int i = 0; i < count; i++)
        TRY(module->call(&calls[i], NULL, error));
    return STATUS_OK;
}

enum status baseline_run(struct baseline *baseline, const struct op_call *calls, int count,
                         void *stream, struct error *error)
{
    if (!baseline_is_for_gpus(baseline->kind)) {
        enum status status = run_on_host(baseline, calls, count, error);
        return status == STATUS_PEER ? explain_failure(baseline, error) : status;
    }
    note_progress(baseline);
    for (int i = 0; i < count; i++)
        TRY(baseline->module->call(&calls[i], stream, error));
    return baseline_finish(baseline, error);
}

enum status baseline_sum(struct baseline *baseline, void *elements, uint64_t count, void *stream,
                         struct error *error)
{
    struct op_call call = {OP_ALLREDUCE, elements, elements, count};
    return baseline_run(baseline, &call, 1, stream, error);
}

enum status baseline_start(struct baseline *baseline, void *elements, uint64_t count, void *stream,
                           struct error *error)
{
    if (!baseline_is_for_gpus(baseline->kind))
        return queue_push(baseline->queue, elements, count, error);
    note_progress(baseline);
    struct op_call call = {OP_ALLREDUCE, elements, elements, count};
    return baseline->module->call(&call, stream, error);
}

enum status baseline_finish(struct baseline *baseline, struct error *error)
{
    note_progress(baseline);
    if (baseline_is_for_gpus(baseline->kind))
        return baseline->module->finish(error);
    for (; !queue_is_empty(baseline->queue); note_progress(baseline)) {
        if (queue_pop(baseline->queue, baseline->setup.interrupt, error))
            return explain_failure(baseline, error);
    }
    return STATUS_OK;
}

void baseline_close(struct baseline *baseline)
{
    if (!baseline)
        return;
    queue_close(baseline->queue);
    if (baseline->module->close)
        baseline->module->close();
    free(baseline);
}
