/* Scenarios about order, timing and refusals. */
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <threads.h>
#include <unistd.h>

#include "tests/gpu/programs/scenario.h"
#include "worker/apps/baselines/baseline.h"

enum {
    COUNT = 20011,
    BYTES = COUNT * 4,
    NAMES = 4,
    LINKS = 3,
};

static void *upload(const struct rank *self, const void *values)
{
    void *buffer = gpu_bytes(self, BYTES);
    copy(self, buffer, values, BYTES, self->producer);
    return buffer;
}

static gradsum_handle *start_sum(const struct rank *self, const char *name, void *buffer,
                                 gradsum_dtype dtype)
{
    gradsum_handle *handle;
    must(self, name ? gradsum_push_pull(self->job, name, buffer, buffer, COUNT, dtype, GRADSUM_SUM,
                                        &self->options, &handle)
                    : gradsum_allreduce(self->job, buffer, buffer, COUNT, dtype, GRADSUM_SUM,
                                        &self->options, &handle));
    return handle;
}

static void order_after(const struct rank *self, gradsum_handle *handle, void *stream)
{
    must(self, gradsum_stream_wait(handle, stream));
    gradsum_release(handle);
}

static void expect_multiples(const struct rank *self, const void *buffer, uint32_t factor)
{
    uint32_t values[COUNT];
    copy(self, values, buffer, BYTES, self->producer);
    for (uint32_t i = 0; i < COUNT; i++)
        expect(values[i] == i * factor, "rank %d: element %u is %u, not %u", self->rank, i,
               values[i], i * factor);
}

/* Each allreduce takes a copy of the one before's result, made on a stream that only waits for the
 * handle. Meanwhile named tensors travel, which each rank submits in its own order and time. */
void run_chains(struct rank *self)
{
    uint32_t values[COUNT];
    for (uint32_t i = 0; i < COUNT; i++)
        values[i] = i;
    void *named[NAMES], *chain[LINKS + 1];
    for (int i = 0; i < NAMES; i++)
        named[i] = upload(self, values);
    for (int i = 0; i <= LINKS; i++)
        chain[i] = upload(self, values);

    uint32_t factor = 1;
    for (int link = 0; link < LINKS; link++, factor *= self->size) {
        gradsum_handle *handles[NAMES], *sum = start_sum(self, NULL, chain[link], GRADSUM_I32);
        for (int i = 0; i < NAMES; i++) {
            int which = (i + self->rank) % NAMES;
            usleep(mix(self->rank * 100 + link * 10 + i) % 3000);
            handles[which] = start_sum(self, &"dcba"[which], named[which], GRADSUM_I32);
        }
        order_after(self, sum, self->producer);
        copy(self, chain[link + 1], chain[link], BYTES, self->producer);
        for (int i = 0; i < NAMES; i++)
            order_after(self, handles[i], self->producer);
    }
    for (int i = 0; i < NAMES; i++)
        expect_multiples(self, named[i], factor);

    /* As under NCCL, one collective on a buffer needs no wait before the next. */
    gradsum_release(start_sum(self, NULL, chain[LINKS], GRADSUM_I32));
    order_after(self, start_sum(self, NULL, chain[LINKS], GRADSUM_I32), self->producer);
    expect_multiples(self, chain[LINKS], factor * self->size * self->size);
}

enum shape {
    SHAPE_ALL,
    SHAPE_MACHINE,
    SHAPE_ACROSS,
    SHAPE_BACKWARDS,
    SHAPE_COUNT,
};

static struct rank join_group(const struct rank *self, enum shape shape)
{
    int *ranks = host_bytes(self->size * sizeof *ranks), local_size = gradsum_local_size(self->job);
    struct rank member = *self;
    member.size = 0;
    for (int i = 0; i < self->size; i++) {
        if ((shape != SHAPE_MACHINE || i / local_size == self->rank / local_size) &&
            (shape != SHAPE_ACROSS || i % local_size == self->rank % local_size))
            ranks[member.size++] = shape == SHAPE_BACKWARDS ? self->size - 1 - i : i;
    }
    must(self, gradsum_group_create(self->job, ranks, member.size, NULL, &member.job));
    free(ranks);
    return member;
}

/* Neighbours start the groups' sums in opposite orders. Each round destroys the oldest group while
 * the others' sums are under way, and the last leaves no user of the GPU. */
void run_groups(struct rank *self)
{
    uint32_t values[COUNT];
    for (uint32_t i = 0; i < COUNT; i++)
        values[i] = i;
    struct rank groups[SHAPE_COUNT];
    void *buffers[SHAPE_COUNT];
    for (int shape = 0; shape < SHAPE_COUNT; shape++) {
        groups[shape] = join_group(self, shape);
        buffers[shape] = upload(self, values);
    }
    for (int oldest = 0; oldest <= SHAPE_COUNT; oldest++) {
        gradsum_handle *handles[SHAPE_COUNT];
        for (int i = oldest; i < SHAPE_COUNT; i++) {
            int shape = self->rank % 2 ? SHAPE_COUNT - 1 - (i - oldest) : i;
            copy(self, buffers[shape], values, BYTES, self->producer);
            handles[shape] = start_sum(&groups[shape], NULL, buffers[shape], GRADSUM_I32);
        }
        if (oldest > 0)
            must(self, gradsum_finalize(groups[oldest - 1].job));
        for (int shape = oldest; shape < SHAPE_COUNT; shape++) {
            order_after(self, handles[shape], self->producer);
            expect_multiples(self, buffers[shape], groups[shape].size);
        }
    }
    void *own = upload(self, values);
    order_after(self, start_sum(self, NULL, own, GRADSUM_I32), self->producer);
    expect_multiples(self, own, self->size);
}

/* A chain of sums through the job and two groups, each of which only the stream waits for. Then two
 * at once. From the second round on, when NCCL has connected, the last machine starts only after
 * all the others' waits have returned. Those then free memory, which waits for the whole GPU. */
void run_ahead(struct rank *self)
{
    uint32_t values[COUNT];
    for (uint32_t i = 0; i < COUNT; i++)
        values[i] = i;
    struct rank groups[] = {*self, join_group(self, SHAPE_MACHINE), *self,
                            join_group(self, SHAPE_ACROSS)};
    for (int round = 0; round < 3; round++) {
        void *buffer = upload(self, values), *twin = upload(self, values);
        void *spare = gpu_bytes(self, 1);
        if (round > 0 && is_late(self))
            must(self, meet_the_late(self));
        uint32_t factor = self->size;
        for (size_t i = 0; i < COUNT_OF(groups); factor *= groups[i++].size)
            order_after(self, start_sum(&groups[i], NULL, buffer, GRADSUM_I32), self->producer);
        copy(self, twin, buffer, BYTES, self->producer);
        gradsum_handle *first = start_sum(self, NULL, buffer, GRADSUM_I32);
        gradsum_handle *second = start_sum(self, NULL, twin, GRADSUM_I32);
        order_after(self, first, self->producer);
        order_after(self, second, self->producer);
        if (round > 0 && !is_late(self))
            must(self, meet_the_late(self));
        self->gpu->free(spare);
        expect_multiples(self, buffer, factor);
        expect_multiples(self, twin, factor);
    }
}

/* The last machine starts a sum only when it has the result of another, which all others start
 * second: in another group, and then by name. So their first wait must not stop the GPU. */
void run_crossed(struct rank *self)
{
    uint32_t values[COUNT];
    for (uint32_t i = 0; i < COUNT; i++)
        values[i] = i;
    struct rank other = join_group(self, SHAPE_ALL);
    for (int round = 0; round < 2; round++) {
        void *one = upload(self, values), *two = upload(self, values);
        gradsum_handle *first = is_late(self) ? NULL : start_sum(self, NULL, one, GRADSUM_I32);
        gradsum_handle *second = round ? start_sum(self, "second", two, GRADSUM_I32)
                                       : start_sum(&other, NULL, two, GRADSUM_I32);
        if (first)
            order_after(self, first, self->producer);
        order_after(self, second, self->producer);
        expect_multiples(self, two, self->size);
        if (is_late(self))
            order_after(self, start_sum(self, NULL, one, GRADSUM_I32), self->producer);
        expect_multiples(self, one, self->size);
    }
}

/* The last machine starts the job's sum well before a group's. The others wait for the group's on
 * their streams, and only then start the job's. */
void run_opposed(struct rank *self)
{
    uint32_t values[COUNT];
    for (uint32_t i = 0; i < COUNT; i++)
        values[i] = i;
    struct rank other = join_group(self, SHAPE_ALL);
    for (int round = 0; round < 2; round++) {
        void *one = upload(self, values), *two = upload(self, values);
        gradsum_handle *early = is_late(self) ? start_sum(self, NULL, one, GRADSUM_I32) : NULL;
        usleep(early ? 200000 : 0);
        order_after(self, start_sum(&other, NULL, two, GRADSUM_I32), self->producer);
        order_after(self, early ? early : start_sum(self, NULL, one, GRADSUM_I32), self->producer);
        expect_multiples(self, one, self->size);
        expect_multiples(self, two, self->size);
    }
}

/* Prints a digest of sums whose bits depend on the order of their terms. */
static void fill_with_fractions(const struct rank *self, float values[COUNT])
{
    for (int i = 0; i < COUNT; i++)
        values[i] = 1 / (float)(1 + mix(i * 131 + self->rank) % 1000);
}

void run_digest(struct rank *self)
{
    float values[COUNT];
    fill_with_fractions(self, values);
    void *buffer = upload(self, values);
    order_after(self, start_sum(self, "digest", buffer, GRADSUM_F32), self->consumer);
    uint32_t bits[COUNT];
    copy(self, bits, buffer, BYTES, self->consumer);
    uint64_t digest = 0;
    for (int i = 0; i < COUNT; i++)
        digest = mix(digest ^ bits[i]);
    printf("digest %016" PRIx64 "\n", digest);
}

/* Every fourth block has zeros, subnormals, values near the largest, or an infinity and a NaN. */
static void add_extremes(const struct rank *self, float values[COUNT])
{
    const float factors[] = {0, 0x1p-135F, -0x1p+125F, 1};
    for (int i = 0; i < COUNT; i++) {
        int block = i / 64, kind = block / 4 % 4;
        values[i] *= (block % 4 ? 1 : factors[kind]) * (mix(i) % 2 ? 1.0F : -1.0F);
        if (block % 16 == 12 && i % 29 == self->rank)
            values[i] = i % 3 ? INFINITY * values[i] : NAN;
    }
}

/* For up to two GPUs a machine, whose sum has only one order. */
void run_wire(struct rank *self)
{
    gradsum_options on_host = GRADSUM_OPTIONS_INIT;
    on_host.use_count = self->options.use_count = 1;
    for (int trial = 0; trial < 2 * GRADSUM_WIRE_INT8; trial++) {
        float values[COUNT];
        uint32_t found[COUNT], expected[COUNT] = {0};
        fill_with_fractions(self, values);
        add_extremes(self, values);
        void *buffer = upload(self, values), *output = upload(self, expected);
        on_host.wire = self->options.wire = (gradsum_wire)(1 + trial / 2);
        __typeof__(gradsum_allreduce) *sum = trial % 2 ? gradsum_reduce_scatter : gradsum_allreduce;
        uint64_t count = trial % 2 ? COUNT / self->size : COUNT;
        must(self, sum(self->job, buffer, output, count, GRADSUM_F32, GRADSUM_MEAN, &self->options,
                       NULL));
        must(self,
             sum(self->job, values, expected, count, GRADSUM_F32, GRADSUM_MEAN, &on_host, NULL));
        copy(self, found, output, BYTES, self->consumer);
        synchronize(self, self->consumer);
        for (int i = 0; i < COUNT; i++)
            expect(found[i] == expected[i], "trial %d: element %d is %#x, not %#x", trial, i,
                   found[i], expected[i]);
    }
}

static void expect_refusal(const struct rank *self, const void *input, void *output,
                           const char *cause)
{
    gradsum_status status = gradsum_allreduce(self->job, input, output, 1, GRADSUM_F32, GRADSUM_SUM,
                                              &self->options, NULL);
    expect(status == GRADSUM_ERROR_ARGUMENT && strstr(gradsum_last_error(), cause),
           "expected \"%s\", but got %s: %s", cause, gradsum_status_name(status),
           gradsum_last_error());
}

/* Needs two GPUs. The job goes on after each refusal, and the caller's current device may be any.
 */
void run_refusals(struct rank *self)
{
    float host;
    char *own = gpu_bytes(self, BYTES);
    expect_refusal(self, &host, &host, "is in host memory");
    expect_refusal(self, own + 2, own + 2, "must be aligned to 4 bytes");
    expect_refusal(self, own, &host, "is in host memory");

    struct error error;
    void *stream = NULL;
    expect(self->gpu->open(gradsum_local_rank(self->job) + 1, &stream, &error) == STATUS_OK, "%s",
           error.message);
    char *other = gpu_bytes(self, BYTES);
    expect_refusal(self, other, other, "but this process uses GPU");
    order_after(self, start_sum(self, NULL, own, GRADSUM_F32), self->consumer);
    expect_refusal(self, other, own, "but this process uses GPU");
    copy(self, &host, other, sizeof host, stream);
}

static int sum_on_thread(void *argument)
{
    const struct rank *self = ((void **)argument)[0];
    order_after(self, start_sum(self, NULL, ((void **)argument)[1], GRADSUM_I32), self->producer);
    return 0;
}

/* From a thread that has never called CUDA. */
void run_new_thread(struct rank *self)
{
    uint32_t values[COUNT];
    for (uint32_t i = 0; i < COUNT; i++)
        values[i] = i;
    void *arguments[] = {self, upload(self, values)};
    thrd_t thread;
    expect(thrd_create(&thread, sum_on_thread, arguments) == thrd_success &&
               thrd_join(thread, NULL) == thrd_success,
           "no thread");
    expect_multiples(self, arguments[1], self->size);
}

/* Before any operation on the GPU, and after one. */
void run_wrong_memory(struct rank *self)
{
    float host = 1;
    void *buffer = gpu_bytes(self, BYTES);
    struct rank on_host = *self;
    on_host.options.memory = GRADSUM_MEMORY_HOST;
    for (int round = 0; round < 2; round++) {
        expect_refusal(&on_host, buffer, buffer, "set the options' memory to GRADSUM_MEMORY_CUDA");
        expect_refusal(&on_host, buffer, &host, "the input at");
        expect_refusal(&on_host, &host, buffer, "the output at");
        order_after(self, start_sum(self, NULL, buffer, GRADSUM_F32), self->producer);
        synchronize(self, self->producer);
    }
}

/* The program's own NCCL communicator takes turns with gradsum's, on the stream that waits. */
void run_beside_nccl(struct rank *self)
{
    uint32_t values[COUNT], factor = 1;
    for (uint32_t i = 0; i < COUNT; i++)
        values[i] = i;
    void *ours = upload(self, values), *theirs = upload(self, values);
    synchronize(self, self->producer);
    struct error error;
    struct baseline *nccl = NULL;
    struct baseline_setup setup = {COMM_NCCL, self->job, .dtype = DTYPE_I32};
    expect(baseline_open(&setup, &nccl, &error) == STATUS_OK, "%s", error.message);
    for (int link = 0; link < LINKS; link++, factor *= self->size) {
        order_after(self, start_sum(self, NULL, ours, GRADSUM_I32), self->consumer);
        expect(baseline_sum(nccl, theirs, COUNT, self->consumer, &error) == STATUS_OK, "%s",
               error.message);
    }
    synchronize(self, self->consumer);
    expect_multiples(self, ours, factor);
    expect_multiples(self, theirs, factor);
    baseline_close(nccl);
}
