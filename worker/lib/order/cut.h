/* Cuts an operation into partitions, the same way on every rank.
 *
 * Every collective is one block, or one for each rank, and a block goes from one
 * rank or all (the source) to one rank or all (the target). So a partition's path through the local
 * stage and the lanes needs to know nothing else about the collective. */
#pragma once

#include "common/control/roster.h"
#include "proto/frame.h"

#define ALL_RANKS UINT32_MAX

/* Positions and counts are in elements. */
struct partition {
    uint32_t source;
    uint32_t target;
    uint64_t input_at;
    uint64_t output_at;
    uint64_t count;
    uint64_t nccl_count; /* further elements, which NCCL sums across the machines */
    bool is_first, is_last;
};

/* Who reads and writes how much of an operation's buffers. */
struct extent {
    bool reads;
    bool writes;
    uint64_t input_blocks;
    uint64_t output_blocks;
};

struct extent cut_extent(const struct roster *roster, const struct description *description);

uint64_t cut_block_count(const struct roster *roster, const struct description *description);

/* Whether NCCL may take part of each of its partitions. */
bool cut_is_shared(const struct roster *roster, const struct description *description);

/* An empty operation has one partition too. A shared collective's first is empty, so that its
 * header leaves before the machines wait for each other. */
struct partition cut_partition(const struct roster *roster, const struct description *description,
                               uint64_t index);

/* Leaves the lanes so many of WHOLE_PART, and gives NCCL the rest. */
struct partition cut_split(const struct roster *roster, struct partition partition,
                           uint32_t lane_part);

/* The type in which a partition is staged and sent. */
enum dtype cut_carried_type(const struct roster *roster, const struct description *description);

/* The elements in a full partition. */
uint64_t cut_partition_capacity(const struct roster *roster, const struct description *description);

/* For a reduce-scatter or an allgather that is large enough to pair with the other kind: the
 * partitions that fill two windows. Else 0. */
uint64_t cut_pairing_lag(const struct roster *roster, const struct description *description);

/* The local stage gives each local rank a slice of this many elements; the last may be short. */
uint64_t cut_slice_capacity(const struct roster *roster, uint64_t count);

/* How many full partitions of named tensors may be in flight. */
uint64_t cut_credit(const struct roster *roster, enum memory memory);

/* The most that a partition takes of a staging ring. */
uint64_t cut_largest_footprint(const struct roster *roster, enum memory memory);

/* The size of one order's staging ring, and what a partition of `count` elements takes of it. */
uint64_t cut_staging_bytes(const struct roster *roster, enum memory memory);
uint64_t cut_footprint(const struct roster *roster, const struct description *description,
                       uint64_t count);
