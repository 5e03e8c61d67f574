/* Divides the summing among the machines and the spare servers, so that the busiest link is busy
 * for as short a time as can be. docs/architecture.md derives the formulas. */
#pragma once

#include <stdint.h>

#define MAX_RATE ((uint64_t)1 << 48)

/* `rates` has the bytes a second of each machine's link and then of each server's, each way. No
 * machine's is 0. Arrays of weights are in the same order. */
struct cluster {
    uint32_t machine_count;
    uint32_t server_count;
    const uint64_t *rates;
};

static inline uint32_t cluster_size(const struct cluster *cluster)
{
    return cluster->machine_count + cluster->server_count;
}

uint64_t cluster_slowest_machine(const struct cluster *cluster);

/* The least seconds in which any scheme sums a byte. */
double shares_bound(const struct cluster *cluster);

/* Weights of up to MAX_WEIGHT that reach the bound. Every CPU finds the same. */
void shares_weigh(const struct cluster *cluster, uint64_t *weights);

/* Among how many links the shares are in effect spread, but at least the machines. */
uint32_t shares_count(const struct cluster *cluster, const uint64_t *weights);

/* The bytes that cross link `index` each way for every byte summed, if it has this share. */
double shares_load(const struct cluster *cluster, uint32_t index, double share);

/* The seconds that a byte takes with these weights. */
double shares_time(const struct cluster *cluster, const uint64_t *weights);

/* The part of a full chunk that link `index` carries in the time that a chunk may take; up to 1. */
double shares_chunk_part(const struct cluster *cluster, double bound, uint32_t index);

/* The rates to plan with. A slow server gets less than it could take, and one that would gain the
 * job next to nothing gets 0, since too large a share costs far more than too small a one. */
void shares_discount(const struct cluster *cluster, uint64_t *rates);

/* Of an allgather and a reduce-scatter that are in flight together: the parts, in PAIRED_WHOLEs,
 * that go through the servers. Every CPU finds the same. */
struct paired_parts {
    uint64_t gathered, summed;
};

enum {
    PAIRED_WHOLE = 1024
};

struct paired_parts shares_paired(const struct cluster *cluster);
