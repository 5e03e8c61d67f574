#include "common/control/shares.h"

#include <math.h>

#include "common/base/util.h"
#include "proto/quotas.h"

/* Rates are scaled to at most this, so that products with the square of a count fit. */
#define MOST_UNITS ((uint64_t)1 << 24)

static const double least_chunk_part = 1.0 / 8;
static const double steepest_discount = 0.12;
static const double least_gain = 0.01;

struct totals {
    uint64_t unit, machines, servers, slowest_machine;
};

static uint64_t units_of(const struct cluster *cluster, uint32_t index, uint64_t unit)
{
    return divide_up(cluster->rates[index], unit);
}

static struct totals add_up(const struct cluster *cluster)
{
    struct totals totals = {.unit = 1};
    for (uint32_t i = 0; i < cluster_size(cluster); i++)
        totals.unit = max_u64(totals.unit, divide_up(cluster->rates[i], MOST_UNITS));
    for (uint32_t i = 0; i < cluster_size(cluster); i++)
        *(i < cluster->machine_count ? &totals.machines : &totals.servers) +=
            units_of(cluster, i, totals.unit);
    totals.slowest_machine = divide_up(cluster_slowest_machine(cluster), totals.unit);
    return totals;
}

uint64_t cluster_slowest_machine(const struct cluster *cluster)
{
    uint64_t slowest = UINT64_MAX;
    for (uint32_t i = 0; i < cluster->machine_count; i++)
        slowest = min_u64(slowest, cluster->rates[i]);
    return slowest;
}

double shares_bound(const struct cluster *cluster)
{
    double n = cluster->machine_count, own_tensor = 1 / (double)cluster_slowest_machine(cluster);
    struct totals totals = add_up(cluster);
    double capacity =
        (n * (double)totals.machines + (n - 2) * (double)totals.servers) * (double)totals.unit;
    return n <= 2 ? own_tensor : fmax(2 * n * (n - 1) / capacity, own_tensor);
}

/* The links that have a share are all busy for the same time. A byte takes parts / capacity. */
struct level {
    uint64_t parts, capacity;
};

/* A machine whose link is busy for longer with its own tensor gets no share. The others then have
 * time to spare, which is safest against a rate that was measured too high. */
static struct level find_level(const struct cluster *cluster, const struct totals *totals)
{
    uint64_t n = cluster->machine_count;
    for (struct level level = {1, 0};;) {
        struct level next = {n * (n - 2), (n - 2) * totals->servers};
        for (uint32_t i = 0; i < n; i++) {
            uint64_t rate = units_of(cluster, i, totals->unit);
            bool has_share = level.parts * rate > level.capacity;
            next.parts += has_share ? n : 0;
            next.capacity += has_share ? n * rate : 0;
        }
        if (next.parts == level.parts)
            return level;
        level = next;
    }
}

/* With one machine or two, a share costs a machine's link nothing, and servers only spare its CPU.
 */
static uint64_t weight_of(const struct cluster *cluster, const struct totals *totals,
                          struct level level, uint32_t index)
{
    uint64_t n = cluster->machine_count, rate = units_of(cluster, index, totals->unit);
    uint64_t whole = 2 * totals->slowest_machine;
    if (n > 2)
        return index < n ? level.parts * rate - min_u64(level.capacity, level.parts * rate)
                         : level.parts / n * (n - 2) * rate;
    if (index >= n)
        return 2 * rate;
    return n == 1 ? !totals->servers : whole - min_u64(totals->servers, whole);
}

void shares_weigh(const struct cluster *cluster, uint64_t *weights)
{
    struct totals totals = add_up(cluster);
    struct level level =
        cluster->machine_count > 2 ? find_level(cluster, &totals) : (struct level){0};
    uint64_t unit = 1;
    for (uint32_t i = 0; i < cluster_size(cluster); i++) {
        weights[i] = weight_of(cluster, &totals, level, i);
        unit = max_u64(unit, divide_up(weights[i], MAX_WEIGHT));
    }
    for (uint32_t i = 0; i < cluster_size(cluster); i++)
        weights[i] /= unit;
}

uint32_t shares_count(const struct cluster *cluster, const uint64_t *weights)
{
    double total = 0, squares = 0;
    for (uint32_t i = 0; i < cluster_size(cluster); i++) {
        total += (double)weights[i];
        squares += (double)(weights[i] * weights[i]);
    }
    return (uint32_t)fmax(round(total * total / squares), cluster->machine_count);
}

double shares_load(const struct cluster *cluster, uint32_t index, double share)
{
    double n = cluster->machine_count;
    return index < cluster->machine_count ? 1 + (n - 2) * share : n * share;
}

double shares_time(const struct cluster *cluster, const uint64_t *weights)
{
    double total = 0, longest = 0;
    for (uint32_t i = 0; i < cluster_size(cluster); i++)
        total += (double)weights[i];
    for (uint32_t i = 0; i < cluster_size(cluster); i++) {
        double load = shares_load(cluster, i, (double)weights[i] / total);
        longest = load > 0 ? fmax(longest, load / (double)cluster->rates[i]) : longest;
    }
    return longest;
}

double shares_chunk_part(const struct cluster *cluster, double bound, uint32_t index)
{
    double most_share = (double)cluster->rates[index] * bound / cluster->machine_count;
    return fmin(most_share * cluster_size(cluster), 1);
}

void shares_discount(const struct cluster *cluster, uint64_t *rates)
{
    struct cluster planned = {cluster->machine_count, cluster->server_count, rates};
    uint64_t slow = cluster_slowest_machine(cluster) / 4 * 3;
    double bound = shares_bound(cluster);
    for (uint32_t i = 0; i < cluster_size(cluster); i++)
        rates[i] = cluster->rates[i] >= slow ? cluster->rates[i] : 0;
    if (shares_bound(&planned) <= bound * (1 + least_gain))
        return;
    for (uint32_t i = cluster->machine_count; i < cluster_size(cluster); i++) {
        double part = shares_chunk_part(cluster, bound, i);
        if (rates[i] == 0 && part >= least_chunk_part)
            rates[i] = (uint64_t)((double)cluster->rates[i] * (1 - steepest_discount * (1 - part)));
    }
}

/* A machine's link is as busy one way as the other when the summed part is (n - 2)/(n - 1) of the
 * gathered one. That grows until the servers' links are as busy as the slowest machine's. */
struct paired_parts shares_paired(const struct cluster *cluster)
{
    uint64_t n = cluster->machine_count;
    struct totals totals = add_up(cluster);
    uint64_t servers = min_u64(totals.servers, 2 * n * totals.slowest_machine) * PAIRED_WHOLE /
                       totals.slowest_machine;
    if (n <= 2)
        return (struct paired_parts){0};
    uint64_t gathered = 2 * (n - 1) * (n - 1) * servers /
                        (n * (n * n - n - 1) + (n - 2) * (n - 2) * servers / PAIRED_WHOLE);
    gathered = min_u64(gathered, PAIRED_WHOLE);
    return (struct paired_parts){gathered, gathered * (n - 2) / (n - 1)};
}
