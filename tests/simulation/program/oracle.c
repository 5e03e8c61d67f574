#include "tests/simulation/program/oracle.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "tests/simulation/world/events.h"

static uint64_t block_count(const struct problem *problem, uint32_t from, uint32_t to)
{
    uint64_t bits = scramble((uint64_t)problem->number << 48 | from << 16 | to);
    if (!problem->is_uneven)
        return problem->operation.count;
    return bits % 4 == 0 ? 0 : bits / 4 % (problem->operation.count + 1);
}

/* Where the block for rank `to` starts in the input of rank `from`. */
static uint64_t block_start(const struct problem *problem, uint32_t from, uint32_t to)
{
    uint64_t start = 0;
    for (uint32_t rank = 0; rank < to; rank++)
        start += block_count(problem, from, rank);
    return start;
}

/* Of the largest that any rank could have. */
static uint64_t input_count(const struct problem *problem)
{
    enum collective kind = problem->operation.collective;
    bool has_blocks = kind == COLLECTIVE_REDUCE_SCATTER || kind == COLLECTIVE_SCATTER ||
                      kind == COLLECTIVE_ALL_TO_ALL;
    return problem->operation.count * (has_blocks ? problem->ranks : 1);
}

static uint64_t output_count(const struct problem *problem)
{
    enum collective kind = problem->operation.collective;
    bool has_blocks =
        kind == COLLECTIVE_ALLGATHER || kind == COLLECTIVE_GATHER || kind == COLLECTIVE_ALL_TO_ALL;
    return problem->operation.count * (has_blocks ? problem->ranks : 1);
}

static size_t bytes_of(const struct problem *problem, uint64_t count)
{
    return count * dtype_size(problem->operation.dtype);
}

/* Floats lie between -1 and 1, at several magnitudes, so that the order of adding them shows. */
static float input_at(const struct problem *problem, uint32_t rank, uint64_t index)
{
    uint64_t bits = scramble((uint64_t)problem->number << 48 | (uint64_t)rank << 32 | index);
    if (problem->operation.dtype == DTYPE_U8)
        return (uint8_t)bits;
    return (float)(int32_t)bits / 0x1p31F / (float)(1 + (bits >> 61));
}

static float sum_at(const struct problem *problem, uint64_t index)
{
    float sum = input_at(problem, 0, index);
    for (uint32_t rank = 1; rank < problem->ranks; rank++)
        sum += input_at(problem, rank, index);
    return problem->operation.dtype == DTYPE_U8 ? (float)((uint32_t)sum % 256) : sum;
}

/* Past the last block, the output stays zero. */
static float exchanged_at(const struct problem *problem, uint32_t rank, uint64_t index)
{
    for (uint32_t from = 0; from < problem->ranks; from++) {
        if (index < block_count(problem, from, rank))
            return input_at(problem, from, block_start(problem, from, rank) + index);
        index -= block_count(problem, from, rank);
    }
    return 0;
}

static float output_at(const struct problem *problem, uint32_t rank, uint64_t index)
{
    uint64_t count = problem->operation.count;
    uint32_t root = (uint32_t)problem->operation.root;
    switch (problem->operation.collective) {
    case COLLECTIVE_BROADCAST:
        return input_at(problem, root, index);
    case COLLECTIVE_SCATTER:
        return input_at(problem, root, rank * count + index);
    case COLLECTIVE_ALLGATHER:
    case COLLECTIVE_GATHER:
        return input_at(problem, (uint32_t)(index / count), index % count);
    case COLLECTIVE_ALL_TO_ALL:
        return exchanged_at(problem, rank, index);
    case COLLECTIVE_SEND:
        return input_at(problem, problem->sender, index);
    case COLLECTIVE_REDUCE_SCATTER:
        return sum_at(problem, rank * count + index);
    default:
        return sum_at(problem, index);
    }
}

struct operation oracle_pose(const struct problem *problem, uint32_t rank)
{
    struct operation posed = problem->operation;
    if (problem->zeros) {
        posed.input = problem->zeros;
        posed.output = (char *)problem->zeros +
                       (problem->in_place ? 0 : bytes_of(problem, input_count(problem)));
        return posed;
    }
    void *input = allocate(bytes_of(problem, input_count(problem)));
    for (uint64_t i = 0; i < input_count(problem); i++) {
        if (posed.dtype == DTYPE_U8)
            ((uint8_t *)input)[i] = (uint8_t)input_at(problem, rank, i);
        else
            ((float *)input)[i] = input_at(problem, rank, i);
    }
    if (problem->is_uneven) {
        uint64_t *counts = allocate(2 * sizeof *counts * problem->ranks);
        for (uint32_t other = 0; other < problem->ranks; other++) {
            counts[other] = block_count(problem, rank, other);
            counts[problem->ranks + other] = block_count(problem, other, rank);
        }
        posed.input_counts = counts;
        posed.output_counts = counts + problem->ranks;
    }
    if (posed.collective == COLLECTIVE_SEND)
        posed.root = (int)problem->receiver;
    posed.input = input;
    posed.output = problem->in_place && input_count(problem) == output_count(problem)
                       ? input
                       : allocate(bytes_of(problem, output_count(problem)));
    return posed;
}

static void check_equal_bits(struct problem *problem, uint32_t rank, const void *output)
{
    size_t bytes = bytes_of(problem, problem->operation.count);
    if (!problem->first_result)
        problem->first_result = memcpy(allocate(bytes), output, bytes);
    if (memcmp(problem->first_result, output, bytes) != 0)
        fail("rank %u has other bits than another in operation %u", rank, problem->number);
}

void oracle_check(struct problem *problem, uint32_t rank, const struct operation *posed)
{
    enum collective kind = posed->collective;
    if (posed->source && *posed->source != (int)problem->sender)
        fail("rank %u got operation %u from rank %d", rank, problem->number, *posed->source);
    if (problem->zeros || kind == COLLECTIVE_SEND ||
        ((kind == COLLECTIVE_REDUCE || kind == COLLECTIVE_GATHER) && (int)rank != posed->root))
        return;
    /* The coarsest format moves each rank's part, and then the sum, by a 125th of the largest. */
    float tolerance = posed->wire == WIRE_EXACT ? 0 : 2 * (float)problem->ranks / 124;
    for (uint64_t i = 0; i < output_count(problem); i++) {
        float expected = output_at(problem, rank, i);
        float found = posed->dtype == DTYPE_U8 ? (float)((const uint8_t *)posed->output)[i]
                                               : ((const float *)posed->output)[i];
        if (!(fabsf(found - expected) <= tolerance))
            fail("rank %u has %.9g for %.9g at element %d of operation %u", rank, found, expected,
                 (int)i, problem->number);
    }
    if (tolerance > 0 && kind != COLLECTIVE_REDUCE_SCATTER)
        check_equal_bits(problem, rank, posed->output);
}

void oracle_discard(const struct problem *problem, const struct operation *posed)
{
    if (problem->zeros)
        return;
    explicit_bzero(posed->output, bytes_of(problem, output_count(problem)));
    explicit_bzero((void *)posed->input, bytes_of(problem, input_count(problem)));
    if (posed->output != posed->input)
        free(posed->output);
    free((void *)posed->input);
    free((void *)posed->input_counts);
}
