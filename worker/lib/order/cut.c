#include "worker/lib/order/cut.h"

#include "common/control/describe.h"
#include "worker/lib/lane/segment.h"
#include "worker/lib/order/local_message.h"

#define LEAST_DEVICE_TURN (128 * KIB)

enum {
    SLICE_GRAIN = 64
}; /* elements, so that slices of any type start on a cache line */

_Static_assert(SLICE_GRAIN % BLOCK_COUNT == 0, "no cut goes through a codec's unit");

enum party {
    PARTY_ALL,
    PARTY_ROOT,
    PARTY_EACH, /* rank r for block r */
};

static const struct route {
    enum party source;
    enum party target;
} routes[COLLECTIVE_COUNT] = {
    [COLLECTIVE_PUSH_PULL] = {PARTY_ALL, PARTY_ALL},
    [COLLECTIVE_ALLREDUCE] = {PARTY_ALL, PARTY_ALL},
    [COLLECTIVE_REDUCE] = {PARTY_ALL, PARTY_ROOT},
    [COLLECTIVE_REDUCE_SCATTER] = {PARTY_ALL, PARTY_EACH},
    [COLLECTIVE_BROADCAST] = {PARTY_ROOT, PARTY_ALL},
    [COLLECTIVE_ALLGATHER] = {PARTY_EACH, PARTY_ALL},
    [COLLECTIVE_GATHER] = {PARTY_EACH, PARTY_ROOT},
    [COLLECTIVE_SCATTER] = {PARTY_ROOT, PARTY_EACH},
    [COLLECTIVE_ALL_TO_ALL] = {PARTY_ALL, PARTY_ALL}, /* it is empty, and its blocks are messages */
    [COLLECTIVE_BARRIER] = {PARTY_ALL, PARTY_ALL},
};

static uint32_t rank_of(enum party party, const struct description *description, uint32_t each)
{
    if (party == PARTY_ALL)
        return ALL_RANKS;
    return party == PARTY_ROOT ? description->subject : each;
}

/* Neighbouring turns fall to different machines. */
static uint32_t rank_in_turn(const struct roster *roster, uint64_t turn)
{
    return (uint32_t)(turn % roster->machine_count * roster->local_size +
                      turn / roster->machine_count % roster->local_size);
}

struct extent cut_extent(const struct roster *roster, const struct description *description)
{
    const struct route *route = &routes[description->collective];
    bool is_root = roster->self == description->subject;
    return (struct extent){
        .reads = route->source != PARTY_ROOT || is_root,
        .writes = route->target != PARTY_ROOT || is_root,
        .input_blocks = route->target == PARTY_EACH ? roster_worker_count(roster) : 1,
        .output_blocks = route->source == PARTY_EACH ? roster_worker_count(roster) : 1,
    };
}

/* An integer mean rounds only once, so a machine's partial sum must not wrap on the way. */
enum dtype cut_carried_type(const struct roster *roster, const struct description *description)
{
    bool widens = roster->local_size > 1 && description->reduction == REDUCE_MEAN &&
                  dtype_is_integer(description->dtype);
    if (!widens)
        return description->dtype;
    return description->dtype == DTYPE_I64 ? DTYPE_SPLIT_I64 : DTYPE_I64;
}

static uint64_t partition_bytes(const struct roster *roster, enum memory memory)
{
    return memory == MEMORY_DEVICE ? roster->geometry.device_partition_bytes
                                   : roster->geometry.partition_bytes;
}

/* Blocks take turns, and every link works only if a window holds several turns of each machine. So
 * a turn is one chunk on each lane, unless NCCL's order of summing would follow that size. */
static uint64_t turn_capacity(const struct roster *roster, const struct description *description,
                              enum dtype carried)
{
    const struct geometry *geometry = &roster->geometry;
    if (description->memory == MEMORY_DEVICE && roster->local_size > 1 &&
        collective_reduces(description->collective))
        return max_u64(geometry->device_partition_bytes / (2 * roster->machine_count),
                       LEAST_DEVICE_TURN) /
               dtype_size(carried);
    return wire_capacity(description->wire, carried, geometry->chunk_bytes) * roster->local_size *
           geometry->lanes_per_order;
}

uint64_t cut_block_count(const struct roster *roster, const struct description *description)
{
    struct extent extent = cut_extent(roster, description);
    return extent.input_blocks * extent.output_blocks;
}

uint64_t cut_partition_capacity(const struct roster *roster, const struct description *description)
{
    enum dtype carried = cut_carried_type(roster, description);
    uint64_t capacity = partition_bytes(roster, description->memory) / dtype_size(carried);
    if (roster->machine_count > 1 && cut_block_count(roster, description) > 1)
        capacity = min_u64(capacity, turn_capacity(roster, description, carried));
    return round_down(capacity, wire_codec(description->wire)->unit_count);
}

/* NCCL has no exact mean of integers, and no wire format but the element types. For one chunk, the
 * lanes are quicker than the agreement that NCCL needs. */
bool cut_is_shared(const struct roster *roster, const struct description *description)
{
    bool is_sum = description->reduction == REDUCE_SUM ||
                  (description->reduction == REDUCE_MEAN && !dtype_is_integer(description->dtype));
    return roster->geometry.shares_with_nccl && description->memory == MEMORY_DEVICE && is_sum &&
           (description->collective == COLLECTIVE_ALLREDUCE ||
            description->collective == COLLECTIVE_PUSH_PULL) &&
           wire_codec(description->wire)->unit_count == 1 &&
           description->count * dtype_size(description->dtype) > roster->geometry.chunk_bytes;
}

struct partition cut_partition(const struct roster *roster, const struct description *description,
                               uint64_t index)
{
    bool opens_empty =
        description->collective == COLLECTIVE_ALLREDUCE && cut_is_shared(roster, description);
    if (description->count == 0 || (opens_empty && index == 0))
        return (struct partition){
            .source = ALL_RANKS, .target = ALL_RANKS, .is_first = true, .is_last = !opens_empty};

    index -= opens_empty;
    const struct route *route = &routes[description->collective];
    struct extent extent = cut_extent(roster, description);
    uint64_t capacity = cut_partition_capacity(roster, description);
    uint64_t blocks = extent.input_blocks * extent.output_blocks, turn = index % blocks;
    uint64_t at = index / blocks * capacity;
    uint32_t each = rank_in_turn(roster, turn);
    return (struct partition){
        .source = rank_of(route->source, description, each),
        .target = rank_of(route->target, description, each),
        .input_at = at + each % extent.input_blocks * description->count,
        .output_at = at + each % extent.output_blocks * description->count,
        .count = min_u64(capacity, description->count - at),
        .is_first = index == 0 && !opens_empty,
        .is_last = index + 1 == divide_up(description->count, capacity) * blocks,
    };
}

struct partition cut_split(const struct roster *roster, struct partition partition,
                           uint32_t lane_part)
{
    if (lane_part >= WHOLE_PART)
        return partition;
    uint64_t kept =
        round_down(partition.count * lane_part / WHOLE_PART, SLICE_GRAIN * roster->local_size);
    partition.nccl_count = partition.count - kept;
    partition.count = kept;
    return partition;
}

uint64_t cut_pairing_lag(const struct roster *roster, const struct description *description)
{
    if (roster->machine_count <= 2 || (description->collective != COLLECTIVE_REDUCE_SCATTER &&
                                       description->collective != COLLECTIVE_ALLGATHER))
        return 0;
    uint64_t capacity = cut_partition_capacity(roster, description);
    uint64_t bytes = wire_bytes(description->wire, cut_carried_type(roster, description), capacity);
    uint64_t lag =
        clamp_u64(divide_up(2 * roster->geometry.window_bytes, bytes), 2, MAX_OPEN_STEPS - 1);
    uint64_t count = divide_up(description->count, capacity) * cut_block_count(roster, description);
    return count > lag ? lag : 0;
}

uint64_t cut_slice_capacity(const struct roster *roster, uint64_t count)
{
    return round_up(divide_up(count, roster->local_size), SLICE_GRAIN);
}

uint64_t cut_footprint(const struct roster *roster, const struct description *description,
                       uint64_t count)
{
    return roster->local_size * cut_slice_capacity(roster, count) *
           dtype_size(cut_carried_type(roster, description));
}

/* A GPU's larger partitions get the same bytes, but enough of them to keep every stage busy. */
uint64_t cut_credit(const struct roster *roster, enum memory memory)
{
    const uint64_t fewest = 4, credit = roster->geometry.credit;
    uint64_t as_many_bytes =
        credit * roster->geometry.partition_bytes / partition_bytes(roster, memory);
    return min_u64(max_u64(as_many_bytes, fewest), credit);
}

uint64_t cut_largest_footprint(const struct roster *roster, enum memory memory)
{
    uint64_t padding = (uint64_t)roster->local_size * SLICE_GRAIN * dtype_size(DTYPE_SPLIT_I64);
    return partition_bytes(roster, memory) + padding;
}

/* A credit's worth, enough for two windows, and a partition to spare where the ring wraps. */
uint64_t cut_staging_bytes(const struct roster *roster, enum memory memory)
{
    const struct geometry *geometry = &roster->geometry;
    uint64_t bytes = partition_bytes(roster, memory);
    uint64_t partitions =
        max_u64(cut_credit(roster, memory), 1 + divide_up(2 * geometry->window_bytes, bytes));
    return (partitions + 1) * cut_largest_footprint(roster, memory);
}
