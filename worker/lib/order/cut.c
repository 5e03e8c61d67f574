#include "worker/lib/order/cut.h"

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
    [COLLECTIVE_BARRIER] = {PARTY_ALL, PARTY_ALL},
};

static uint32_t rank_of(enum party party, const struct description *description, uint64_t block)
{
    if (party == PARTY_ALL)
        return ALL_RANKS;
    return party == PARTY_ROOT ? description->subject : (uint32_t)block;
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

uint64_t cut_partition_capacity(const struct roster *roster, const struct description *description)
{
    uint64_t capacity = partition_bytes(roster, description->memory) /
                        dtype_size(cut_carried_type(roster, description));
    return round_down(capacity, wire_codec(description->wire)->unit_count);
}

struct partition cut_partition(const struct roster *roster, const struct description *description,
                               uint64_t index)
{
    if (description->count == 0)
        return (struct partition){.source = ALL_RANKS, .target = ALL_RANKS, .is_last = true};

    const struct route *route = &routes[description->collective];
    struct extent extent = cut_extent(roster, description);
    uint64_t capacity = cut_partition_capacity(roster, description);
    uint64_t per_block = divide_up(description->count, capacity);
    uint64_t block = index / per_block;
    uint64_t at = index % per_block * capacity;
    return (struct partition){
        .source = rank_of(route->source, description, block),
        .target = rank_of(route->target, description, block),
        .input_at = at + block % extent.input_blocks * description->count,
        .output_at = at + block % extent.output_blocks * description->count,
        .count = min_u64(capacity, description->count - at),
        .is_last = index + 1 == per_block * extent.input_blocks * extent.output_blocks,
    };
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
        max_u64(geometry->credit, 1 + divide_up(2 * geometry->window_bytes, bytes));
    return (partitions + 1) * cut_largest_footprint(roster, memory);
}
