/* Sends, receives and uneven all-to-alls of GPU memory. */
#include <stdlib.h>

#include "tests/gpu/programs/scenario.h"

enum {
    MOST_RANKS = 16,
    UNIT = 9001, /* elements */
    ROOM = MOST_RANKS * 2 * UNIT,
    ROUNDS = 4,
};

struct buffers {
    int32_t *host;
    int32_t *source, *input, *output;
};

static int32_t element(int round, int from, int to, uint64_t index)
{
    return (int32_t)mix(((uint64_t)round * MOST_RANKS + from) * MOST_RANKS + to + (index << 16));
}

/* Some are empty. */
static uint64_t count_between(int from, int to)
{
    return (uint64_t)(from + 2 * to + 1) % 3 * UNIT;
}

/* The input reaches its place on the caller's stream, just before the calls. */
static void produce(const struct rank *self, const struct buffers *buffers, int round)
{
    size_t count = 0;
    for (int to = 0; to < self->size; to++)
        for (uint64_t i = 0; i < count_between(self->rank, to); i++)
            buffers->host[count++] = element(round, self->rank, to, i);
    copy(self, buffers->source, buffers->host, count * sizeof(int32_t), self->producer);
    copy(self, buffers->input, buffers->source, count * sizeof(int32_t), self->producer);
}

static void check(const struct rank *self, const struct buffers *buffers, int round)
{
    const int32_t *got = buffers->host;
    copy(self, buffers->host, buffers->output, ROOM * sizeof(int32_t), self->consumer);
    for (int from = 0; from < self->size; from++)
        for (uint64_t i = 0; i < count_between(from, self->rank); i++)
            expect(*got++ == element(round, from, self->rank, i),
                   "round %d: element %zu from rank %d to rank %d is wrong", round, (size_t)i, from,
                   self->rank);
}

/* Every send is waited for, and its buffer spoilt, before this rank receives anything. */
static void exchange_in_pairs(const struct rank *self, const struct buffers *buffers, int round)
{
    gradsum_handle *handle;
    const int32_t *input = buffers->input;
    for (int to = 0; to < self->size; input += count_between(self->rank, to++)) {
        must(self, gradsum_send(self->job, input, count_between(self->rank, to), GRADSUM_I32, to,
                                round * MOST_RANKS + self->rank, &self->options, &handle));
        must(self, gradsum_stream_wait(handle, self->consumer));
        gradsum_release(handle);
    }
    copy(self, buffers->input, buffers->output, ROOM * sizeof(int32_t), self->consumer);
    int32_t *output = buffers->output;
    synchronize(self, self->consumer);
    for (int from = 0, source = -1; from < self->size;
         output += count_between(from++, self->rank)) {
        must(self, gradsum_recv(self->job, output, count_between(from, self->rank), GRADSUM_I32,
                                from % 2 ? from : GRADSUM_ANY_SOURCE, round * MOST_RANKS + from,
                                &source, &self->options, &handle));
        must(self, gradsum_stream_wait(handle, self->consumer));
        gradsum_release(handle);
        expect(source == from, "a message of rank %d came from %d", from, source);
    }
}

/* With several machines, the last starts only after the others' waits have returned. */
static void exchange_at_once(const struct rank *self, const struct buffers *buffers, bool is_warm)
{
    uint64_t input_counts[MOST_RANKS], output_counts[MOST_RANKS];
    for (int peer = 0; peer < self->size; peer++) {
        input_counts[peer] = count_between(self->rank, peer);
        output_counts[peer] = count_between(peer, self->rank);
    }
    if (is_warm && is_late(self))
        must(self, meet_the_late(self));
    gradsum_handle *handle;
    must(self, gradsum_all_to_all_uneven(self->job, buffers->input, input_counts, buffers->output,
                                         output_counts, GRADSUM_I32, &self->options, &handle));
    must(self, gradsum_stream_wait(handle, self->consumer));
    if (is_warm && !is_late(self))
        must(self, meet_the_late(self));
    must(self, gradsum_wait(handle));
    gradsum_release(handle);
}

void run_messages(struct rank *self)
{
    size_t bytes = ROOM * sizeof(int32_t);
    struct buffers buffers = {host_bytes(bytes), gpu_bytes(self, bytes), gpu_bytes(self, bytes),
                              gpu_bytes(self, bytes)};
    for (int round = 0; round < 2 * ROUNDS; round++) {
        produce(self, &buffers, round);
        if (round % 2)
            exchange_in_pairs(self, &buffers, round);
        else
            exchange_at_once(self, &buffers, round > 0);
        check(self, &buffers, round);
        must(self, gradsum_barrier(self->job, NULL, NULL));
    }
    free(buffers.host);
}
