/* Sends, receives, uneven all-to-alls, and the reductions other than those of sums.c. */
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "scenario.h"

enum {
    TAGS = 4,
    MOST_RANKS = 16,
    ANY_TAG = -5, /* a tag like any other, for receives from any source */
};

static uint64_t count_between(int from, int to, uint64_t salt, uint64_t most)
{
    uint64_t bits = mix(salt << 16 | (uint64_t)from << 8 | (uint64_t)to);
    return bits % 4 == 0 ? bits / 4 % 3 : bits / 4 % most;
}

static int32_t value_at(int from, int to, uint64_t salt, uint64_t index)
{
    return (int32_t)(mix(salt << 16 | (uint64_t)from << 8 | (uint64_t)to) + index);
}

static int32_t *fill(int32_t *values, int from, int to, uint64_t salt, uint64_t count)
{
    for (uint64_t i = 0; i < count; i++)
        values[i] = value_at(from, to, salt, i);
    return values;
}

static void check(const int32_t *values, int from, int to, uint64_t salt, uint64_t count)
{
    for (uint64_t i = 0; i < count; i++)
        CHECK(values[i] == value_at(from, to, salt, i));
}

/* Every rank sends to every rank under each tag. They are received one by one in the opposite
 * order, with a collective in between. */
static void pass_by_tags(const struct rank *self, uint64_t most)
{
    gradsum_handle *sends[TAGS][MOST_RANKS];
    int32_t *inputs[TAGS][MOST_RANKS], *output = allocate(most * sizeof *output);
    for (int tag = 0; tag < TAGS; tag++) {
        for (int to = 0; to < self->size; to++) {
            uint64_t count = count_between(self->rank, to, tag, most);
            inputs[tag][to] = fill(allocate(most * sizeof(int32_t)), self->rank, to, tag, count);
            must(gradsum_send(self->job, inputs[tag][to], count, GRADSUM_I32, to, tag, NULL,
                              &sends[tag][to]));
        }
    }
    must(gradsum_barrier(self->job, NULL, NULL));
    for (int tag = TAGS - 1; tag >= 0; tag--) {
        for (int from = 0; from < self->size; from++) {
            uint64_t count = count_between(from, self->rank, tag, most);
            must(gradsum_recv(self->job, output, count, GRADSUM_I32, from, tag, NULL, NULL, NULL));
            check(output, from, self->rank, tag, count);
        }
        for (int to = 0; to < self->size; to++) {
            finish(sends[tag][to]);
            free(inputs[tag][to]);
        }
    }
    free(output);
}

/* Each other rank sends twice to rank 0, which must get each one's in their order. */
static void pass_to_any_source(const struct rank *self, uint64_t count)
{
    int32_t *values = allocate(count * sizeof *values);
    uint64_t received[MOST_RANKS] = {0};
    for (uint64_t turn = 0; self->rank > 0 && turn < 2; turn++)
        must(gradsum_send(self->job, fill(values, self->rank, 0, turn, count), count, GRADSUM_I32,
                          0, ANY_TAG, NULL, NULL));
    for (int i = 0; self->rank == 0 && i < 2 * (self->size - 1); i++) {
        int source = -1;
        must(gradsum_recv(self->job, values, count, GRADSUM_I32, GRADSUM_ANY_SOURCE, ANY_TAG,
                          &source, NULL, NULL));
        CHECK(source > 0 && source < self->size);
        check(values, source, 0, received[source]++, count);
    }
    free(values);
}

/* The second is given the first one's output before that exists, and sends every block back. */
static void exchange_there_and_back(const struct rank *self, uint64_t most)
{
    uint64_t sent[MOST_RANKS], received[MOST_RANKS], at = 0, room = most * self->size;
    int32_t *input = allocate(3 * room * sizeof *input), *there = input + room,
            *back = there + room;
    for (int rank = 0; rank < self->size; at += sent[rank++]) {
        sent[rank] = count_between(self->rank, rank, TAGS, most);
        received[rank] = count_between(rank, self->rank, TAGS, most);
        fill(input + at, self->rank, rank, TAGS, sent[rank]);
    }
    gradsum_handle *first;
    must(gradsum_all_to_all_uneven(self->job, input, sent, there, received, GRADSUM_I32, NULL,
                                   &first));
    must(
        gradsum_all_to_all_uneven(self->job, there, received, back, sent, GRADSUM_I32, NULL, NULL));
    finish(first);
    CHECK(memcmp(input, back, at * sizeof *input) == 0);
    for (int rank = 0; rank < self->size; there += received[rank++])
        check(there, rank, self->rank, TAGS, received[rank]);
    free(input);
}

static int64_t combine(gradsum_op op, int64_t a, int64_t b)
{
    return (const int64_t[]){a & b, a | b, a ^ b, a * b}[op - GRADSUM_BAND];
}

/* Factors of 1 and 2 are exact in every type. */
static void reduce_otherwise(const struct rank *self, gradsum_dtype dtype, gradsum_op op)
{
    enum {
        COUNT = 1001
    };
    int64_t values[COUNT], expected[COUNT];
    for (uint64_t i = 0; i < COUNT; i++) {
        for (int rank = 0; rank < self->size; rank++) {
            uint64_t bits = mix(i * MOST_RANKS + (uint64_t)rank);
            int64_t value = (int64_t)(op == GRADSUM_PRODUCT ? 1 + bits % 2 : bits % 256);
            expected[i] = rank == 0 ? value : combine(op, expected[i], value);
            if (rank == self->rank)
                put(values, dtype, i, (double)value);
        }
    }
    must(gradsum_allreduce(self->job, values, values, COUNT, dtype, op, NULL, NULL));
    for (uint64_t i = 0; i < COUNT; i++)
        CHECK(get(values, dtype, i) == (double)expected[i]);
}

void pass_messages(const struct rank *self, uint64_t most)
{
    CHECK(self->size <= MOST_RANKS);
    pass_by_tags(self, most);
    pass_to_any_source(self, most);
    exchange_there_and_back(self, most);
}

/* The word is the largest count. */
void run_messages(const struct rank *self)
{
    float value = 0;
    REFUSED(gradsum_send(self->job, &value, 1, GRADSUM_F32, GRADSUM_ANY_SOURCE, 0, NULL, NULL),
            "the peer is -1, but ranks go from 0");
    REFUSED(gradsum_recv(self->job, NULL, 1, GRADSUM_F32, 0, 0, NULL, NULL, NULL),
            "output is NULL");
    REFUSED(gradsum_allreduce(self->job, &value, &value, 1, GRADSUM_F32, GRADSUM_BOR, NULL, NULL),
            "a bitwise or takes integers, not f32");
    static int32_t never;
    gradsum_handle *dangling; /* which must not keep the job from ending */
    must(gradsum_recv(self->job, &never, 1, GRADSUM_I32, GRADSUM_ANY_SOURCE, TAGS, NULL, NULL,
                      &dangling));
    gradsum_release(dangling);
    pass_messages(self, 3);
    pass_messages(self, strtoull(self->word, NULL, 10));
    for (gradsum_dtype dtype = GRADSUM_F32; dtype <= GRADSUM_U8; dtype++) {
        for (gradsum_op op = dtype >= GRADSUM_I32 ? GRADSUM_BAND : GRADSUM_PRODUCT;
             op <= GRADSUM_PRODUCT; op++)
            reduce_otherwise(self, dtype, op);
    }
}

/* Between ranks 0 and 1. The word says what goes wrong. */
void run_message_mishap(const struct rank *self)
{
    int32_t values[2][2 * MOST_RANKS] = {{0}};
    const char *word = self->word;
    if (strcmp(word, "blocks") == 0) {
        must(gradsum_all_to_all(self->job, values[0], values[1], 1 + (self->rank == 1), GRADSUM_I32,
                                NULL, NULL));
    } else if (strcmp(word, "unsent") == 0 && self->rank == 0) {
        gradsum_handle *dangling;
        must(gradsum_recv(self->job, values[1], 1, GRADSUM_I32, 1, 8, NULL, NULL, &dangling));
        CHECK(gradsum_recv(self->job, values[0], 1, GRADSUM_I32, GRADSUM_ANY_SOURCE, 7, NULL, NULL,
                           NULL) == GRADSUM_ERROR_MISMATCH);
        CHECK(strstr(gradsum_last_error(),
                     "every other rank left without sending i32[1] with tag 7"));
        CHECK(gradsum_wait(dangling) == GRADSUM_ERROR_MISMATCH);
        gradsum_release(dangling);
    } else if (self->rank == 0) {
        must(gradsum_send(self->job, values[0], 2, GRADSUM_I32, 1, 7, NULL, NULL));
    } else if (strcmp(word, "differs") == 0 && self->rank == 1) {
        must(gradsum_recv(self->job, values[0], 2, GRADSUM_F32, 0, 7, NULL, NULL, NULL));
    }
    while (strcmp(word, "waits") == 0) {
        must(gradsum_check(self->job));
        usleep(10000);
    }
}
