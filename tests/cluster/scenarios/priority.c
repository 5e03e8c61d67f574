/* Scenarios with named tensors. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "scenario.h"

enum {
    TENSOR_COUNT = 900,
    STEP_COUNT = 3
};

static uint64_t count_of(int tensor)
{
    return mix((uint64_t)tensor) % (tensor % 100 == 0 ? 900000 : 700);
}

static void shuffle(int *order, uint64_t seed)
{
    for (int i = 0; i < TENSOR_COUNT; i++) {
        int other = (int)(mix(seed * TENSOR_COUNT + (uint64_t)i) % (uint64_t)(i + 1));
        order[i] = order[other];
        order[other] = i;
    }
}

static gradsum_handle *push(const struct rank *self, int tensor, int32_t *values, uint64_t count,
                            int priority)
{
    char name[32];
    snprintf(name, sizeof name, "layer.%d", tensor);
    gradsum_options options = GRADSUM_OPTIONS_INIT;
    options.priority = priority;
    gradsum_handle *handle = NULL;
    must(gradsum_push_pull(self->job, name, values, values, count, GRADSUM_I32, GRADSUM_SUM,
                           &options, &handle));
    return handle;
}

/* Each rank submits in an order of its own, with pauses, and with collectives in between. The ranks
 * do not even agree on the priorities. */
void run_named(const struct rank *self)
{
    int32_t *values[TENSOR_COUNT];
    gradsum_handle *handles[TENSOR_COUNT];
    int order[TENSOR_COUNT] = {0};
    for (int step = 0; step < STEP_COUNT; step++) {
        shuffle(order, (uint64_t)self->rank * STEP_COUNT + (uint64_t)step);
        for (int i = 0; i < TENSOR_COUNT; i++) {
            int tensor = order[i];
            values[tensor] = allocate(count_of(tensor) * sizeof(int32_t));
            for (uint64_t at = 0; at < count_of(tensor); at++)
                values[tensor][at] = (int32_t)at + tensor * step + self->rank;
            handles[tensor] =
                push(self, tensor, values[tensor], count_of(tensor), (tensor + self->rank) % 7);
            if (tensor % 97 == self->rank)
                usleep(3000);
            if (i % 300 == 0)
                must(gradsum_barrier(self->job, NULL, NULL));
        }
        int rank_sum = self->size * (self->size - 1) / 2;
        for (int tensor = 0; tensor < TENSOR_COUNT; tensor++) {
            finish(handles[tensor]);
            for (uint64_t at = 0; at < count_of(tensor); at++)
                CHECK(values[tensor][at] == ((int32_t)at + tensor * step) * self->size + rank_sum);
            free(values[tensor]);
        }
    }
}

/* Results land roughly from the front, so a search finds about how far they have come. */
__attribute__((no_sanitize("thread"))) static uint64_t bytes_summed(const volatile int32_t *ones,
                                                                    uint64_t count)
{
    uint64_t low = 0;
    for (uint64_t high = count; low < high;) {
        uint64_t middle = (low + high) / 2;
        if (ones[middle] != 1)
            low = middle + 1;
        else
            high = middle;
    }
    return low * sizeof *ones;
}

/* Prints how many bytes of a 256 MiB tensor arrive while an urgent one is in flight. With the word
 * "opposite", odd ranks submit the urgent one first, and even ranks submit it last. Otherwise all
 * submit it when the large one is well under way. */
void run_overtake(const struct rank *self)
{
    const uint64_t count = (uint64_t)64 << 20;
    bool opposite = self->word[0] == 'o';
    int32_t small[256] = {1};
    int32_t *large = allocate(count * sizeof *large);
    for (uint64_t i = 0; i < count; i++)
        large[i] = 1;
    finish(push(self, 0, small, 256, 9)); /* a name's first use also asks the scheduler */
    small[0] = 1;

    gradsum_handle *urgent = opposite && self->rank % 2 ? push(self, 0, small, 256, 9) : NULL;
    gradsum_handle *bulk = push(self, 1, large, count, 0);
    while (!urgent && bytes_summed(large, count) < 16 << 20) {
        gradsum_status status = gradsum_wait_for(bulk, 1e-3);
        must(status == GRADSUM_PENDING ? GRADSUM_OK : status);
    }
    bool submits_last = !urgent;
    uint64_t before = bytes_summed(large, count);
    finish(urgent ? urgent : push(self, 0, small, 256, 9));
    uint64_t passed = bytes_summed(large, count) - before;
    CHECK(gradsum_test(bulk) == GRADSUM_PENDING);
    if (submits_last)
        printf("passed %" PRIu64 "\n", passed);

    finish(bulk);
    CHECK(small[0] == self->size);
    for (uint64_t i = 0; i < count; i++)
        CHECK(large[i] == self->size);
    free(large);
}
