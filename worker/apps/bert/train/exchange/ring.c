/* Sums each bucket of gradients with Open MPI's or Gloo's ring, beside the rest of the backward
 * pass. The library gets a copy, in the wire's type: a call to it cannot be interrupted, and the
 * gradients' memory goes with the job. */
#include <poll.h>
#include <stdlib.h>
#include <unistd.h>

#include "common/base/clock.h"
#include "common/base/module.h"
#include "common/net/socket.h"
#include "common/sum/sum.h"
#include "worker/apps/baselines/launch.h"
#include "worker/apps/baselines/queue.h"
#include "worker/apps/bert/train/exchange/exchange.h"

struct ring {
    struct exchange public;
    struct exchange_setup setup;
    const char *name;
    double stall_timeout;
    struct countdown stall;
    struct queue *queue;
    bool in_flight[]; /* for each bucket */
};

static void add_as(enum dtype dtype, void *output, const void *a, const void *b, size_t count)
{
    sum_run(&(struct sum_task){.output = output,
                               .inputs = (const void *[]){a, b},
                               .input_count = 2,
                               .count = count,
                               .dtype = dtype,
                               .reduction = REDUCE_SUM});
}

static void add_bf16(void *output, const void *a, const void *b, size_t count)
{
    add_as(DTYPE_BF16, output, a, b, count);
}

static void add_fp16(void *output, const void *a, const void *b, size_t count)
{
    add_as(DTYPE_F16, output, a, b, count);
}

static void convert(void *output, enum wire_format to, const void *input, enum wire_format from,
                    size_t count)
{
    sum_run(&(struct sum_task){.output = output,
                               .inputs = &input,
                               .input_count = 1,
                               .count = count,
                               .dtype = DTYPE_F32,
                               .reduction = REDUCE_SUM,
                               .input_wire = from,
                               .output_wire = to});
}

static enum status gather(void *job, const void *own, void *all, size_t size, struct error *error)
{
    return job_check(gradsum_allgather(job, own, all, size, GRADSUM_U8, NULL, NULL), error);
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

static enum status connect_library(struct ring *self, const struct ring_library *library,
                                   struct error *error)
{
    const struct job *job = self->setup.job;
    struct settings settings;
    char address[ADDRESS_SIZE];
    TRY(settings_read(&settings, ROLE_WORKER, environ, error));
    TRY(find_address(&settings, address, error));
    self->stall_timeout = settings.stall_timeout;
    struct ring_members members = {
        .rank = job->rank,
        .size = job->size,
        .address = address,
        .timeout = settings.stall_timeout,
        .gather = gather,
        .owner = job->context,
    };
    if (self->setup.wire != GRADSUM_WIRE_EXACT)
        members.add_halves = self->setup.wire == GRADSUM_WIRE_BF16 ? add_bf16 : add_fp16;
    return library->connect(&members, error);
}

static enum status open_ring(const struct exchange_ops *ops, const char *name,
                             const struct exchange_setup *setup, struct exchange **exchange,
                             struct error *error)
{
    if (setup->wire == GRADSUM_WIRE_INT8)
        return FAIL(error, STATUS_ARGUMENT, "--comm %s has no --wire int8; try bf16 or fp16", name);
    if (setup->backend->device != BERT_DEVICE_CPU)
        return FAIL(error, STATUS_ARGUMENT,
                    "--comm %s needs --device cpu, but the model is on %s; there, use --comm nccl",
                    name, setup->backend->description);
    const void *library;
    TRY(module_load(name, sizeof(struct ring_library), &library, error));
    struct ring *self = calloc(1, sizeof *self + (size_t)bert_model_bucket_count(setup->model));
    if (!self)
        return FAIL_MEMORY(error, "the gradient exchange");
    self->public.ops = ops;
    self->setup = *setup;
    self->name = name;
    *exchange = &self->public;
    TRY(connect_library(self, library, error));
    size_t element_size = setup->wire == GRADSUM_WIRE_EXACT ? sizeof(float) : sizeof(uint16_t);
    return queue_open(library, setup->model, element_size, &self->queue, error);
}

static enum status mpi_open(const struct exchange_setup *setup, struct exchange **exchange,
                            struct error *error)
{
    return open_ring(&mpi_exchange, "mpi", setup, exchange, error);
}

static enum status gloo_open(const struct exchange_setup *setup, struct exchange **exchange,
                             struct error *error)
{
    return open_ring(&gloo_exchange, "gloo", setup, exchange, error);
}

static enum status ring_start(struct exchange *exchange, const struct bert_bucket *bucket,
                              int64_t step, struct error *error)
{
    (void)step, (void)error;
    struct ring *self = CONTAINER_OF(exchange, struct ring, public);
    convert(queue_buffer(self->queue, bucket->index), (enum wire_format)self->setup.wire,
            bucket->gradients, WIRE_EXACT, bucket->count);
    self->in_flight[bucket->index] = true;
    queue_push(self->queue, bucket->index);
    return STATUS_OK;
}

static enum status watch_job(void *owner, struct error *error)
{
    struct ring *self = owner;
    TRY(job_check(gradsum_check(self->setup.job->context), error));
    if (!countdown_is_over(&self->stall))
        return STATUS_OK;
    return FAIL(error, STATUS_TIMEOUT,
                "--comm %s has not summed a bucket for %g s (GRADSUM_STALL_TIMEOUT)", self->name,
                self->stall_timeout);
}

/* A library only sees a connection close. The job soon knows which rank was lost, and why. */
static enum status explain_failure(const struct ring *self, struct error *error)
{
    const int tries = 20, pause_ms = 50;
    for (int i = 0; i < tries; i++) {
        TRY(job_check(gradsum_check(self->setup.job->context), error));
        poll(NULL, 0, pause_ms);
    }
    return error->status;
}

/* Buckets that arrive before the awaited one are copied back meanwhile. */
static enum status ring_wait(struct exchange *exchange, int awaited, struct error *error)
{
    struct ring *self = CONTAINER_OF(exchange, struct ring, public);
    while (self->in_flight[awaited]) {
        int index = 0;
        self->stall = countdown_start(self->stall_timeout);
        if (queue_pop(self->queue, (struct interrupt){watch_job, self}, &index, error))
            return explain_failure(self, error);
        const struct bert_bucket *bucket = bert_model_bucket(self->setup.model, index);
        convert(bucket->gradients, WIRE_EXACT, queue_buffer(self->queue, index),
                (enum wire_format)self->setup.wire, bucket->count);
        self->in_flight[index] = false;
    }
    return STATUS_OK;
}

static void ring_close(struct exchange *exchange)
{
    struct ring *self = CONTAINER_OF(exchange, struct ring, public);
    queue_close(self->queue);
    free(self);
}

const struct exchange_ops mpi_exchange = {
    .prepare = mpi_launch,
    .open = mpi_open,
    .start = ring_start,
    .wait = ring_wait,
    .close = ring_close,
};

const struct exchange_ops gloo_exchange = {
    .open = gloo_open,
    .start = ring_start,
    .wait = ring_wait,
    .close = ring_close,
};
