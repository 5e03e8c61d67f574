#include "common/control/roster.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "common/settings/settings.h"
#include "proto/frame.h"

#define VOTE_WINDOW_BYTES (32 * KIB)
#define VOTE_CHUNK_BYTES (8 * KIB)

void node_label(char label[LABEL_SIZE], bool is_server, uint32_t index, const char *host)
{
    snprintf(label, LABEL_SIZE, "%s %u (host %.80s)", is_server ? "server" : "worker", index, host);
}

void roster_free(struct roster *roster)
{
    if (!roster)
        return;
    free(roster->nodes);
    free(roster->reducers);
    free(roster);
}

static enum status roster_allocate(size_t node_count, struct roster **created, struct error *error)
{
    struct roster *roster = calloc(1, sizeof *roster);
    if (roster) {
        roster->node_count = roster->self = (uint32_t)node_count;
        roster->nodes = calloc(node_count, sizeof *roster->nodes);
        roster->reducers = calloc(node_count, sizeof *roster->reducers);
    }
    if (!roster || !roster->nodes || !roster->reducers) {
        roster_free(roster);
        return FAIL_MEMORY(error, "the roster");
    }
    *created = roster;
    return STATUS_OK;
}

static bool is_unset_or_within(uint64_t value, uint64_t least, uint64_t most)
{
    return value == 0 || (value >= least && value <= most);
}

bool geometry_is_within_limits(const Gs__Geometry *geometry)
{
    return geometry && is_unset_or_within(geometry->window_bytes, FRAME_ALIGNMENT, GIB) &&
           is_unset_or_within(geometry->chunk_bytes, MIN_CHUNK_BYTES, MAX_CHUNK_BYTES) &&
           is_unset_or_within(geometry->partition_bytes, FRAME_ALIGNMENT, GIB) &&
           geometry->device_partition_bytes <= GIB && geometry->credit <= MAX_CREDIT &&
           geometry->lanes_per_order <= MAX_LANES && geometry->worker_share <= WORKER_SHARE_COUNT &&
           geometry->min_machines <= MAX_MACHINES && geometry->max_staleness <= MAX_STALENESS;
}

bool geometry_asks_for_nccl(const Gs__Geometry *geometry)
{
    return geometry->worker_share == 1 + WORKER_SHARE_NCCL;
}

/* NCCL needs about 32 MiB in a call to fill the NVLink of eight GPUs, and more to fill their NICs.
 */
uint64_t geometry_device_partition(uint32_t local_size, bool has_lanes, bool shares_with_nccl)
{
    const uint64_t most_gpus = 8, of_each = has_lanes && shares_with_nccl ? 16 * MIB : 4 * MIB;
    return (has_lanes ? min_u64(local_size, most_gpus) : most_gpus) * of_each;
}

static bool geometry_is_sound(const Gs__Geometry *geometry)
{
    if (!geometry_is_within_limits(geometry))
        return false;
    const uint64_t sizes[] = {geometry->window_bytes, geometry->chunk_bytes,
                              geometry->partition_bytes, geometry->device_partition_bytes};
    for (size_t i = 0; i < COUNT_OF(sizes); i++) {
        if (sizes[i] == 0 || sizes[i] % FRAME_ALIGNMENT != 0)
            return false;
    }
    return geometry->credit >= 1 && geometry->lanes_per_order >= 1;
}

static bool message_is_sound(const Gs__Roster *message)
{
    uint64_t worker_count = (uint64_t)message->machine_count * message->local_size;
    if (!geometry_is_sound(message->geometry))
        return false;
    for (size_t i = 0; i < message->n_nodes; i++) {
        const Gs__Node *node = message->nodes[i];
        if (node->rate > MAX_RATE || node->chunk_bytes < MIN_CHUNK_BYTES ||
            node->chunk_bytes > message->geometry->chunk_bytes ||
            node->chunk_bytes % FRAME_ALIGNMENT != 0 || node->colocated > message->machine_count ||
            (i < worker_count && message->machine_count > 1 && node->rate == 0))
            return false;
    }
    return message->machine_count >= 1 && message->machine_count <= MAX_MACHINES &&
           message->local_size >= 1 && message->local_size <= MAX_LOCAL_SIZE &&
           message->n_nodes >= worker_count && message->n_nodes - worker_count <= MAX_SERVERS &&
           message->window_bytes <= message->geometry->window_bytes;
}

static struct geometry read_geometry(const Gs__Geometry *geometry)
{
    return (struct geometry){
        .window_bytes = geometry->window_bytes,
        .chunk_bytes = geometry->chunk_bytes,
        .partition_bytes = geometry->partition_bytes,
        .device_partition_bytes = geometry->device_partition_bytes,
        .credit = geometry->credit,
        .lanes_per_order = geometry->lanes_per_order,
        .min_machines = geometry->min_machines,
        .max_staleness = geometry->max_staleness,
    };
}

struct node node_read(const Gs__Node *message, bool is_server)
{
    struct node node = {
        .port = (int)message->port,
        .deputy_port = (int)message->deputy_port,
        .id = message->id,
        .memory_group = message->memory_group,
        .colocated = message->colocated,
        .rate = message->rate,
        .chunk_bytes = message->chunk_bytes,
        .uses_rdma = message->uses_rdma,
        .is_newcomer = message->is_newcomer,
    };
    node_label(node.label, is_server, message->number, message->host);
    snprintf(node.address, sizeof node.address, "%s", message->address);
    return node;
}

static void add_reducer(struct roster *roster, uint32_t node, uint64_t weight)
{
    roster->reducers[roster->reducer_count++] = (struct reducer){node, weight};
    roster->total_weight += weight;
}

static bool stands_in_for(const struct node *server, uint32_t machine)
{
    return server->rate == 0 && server->colocated == machine + 1;
}

/* The servers on a machine's link split its share. */
static void hand_over(struct roster *roster, uint32_t machine)
{
    uint64_t weight = roster->reducers[machine].weight, count = 0;
    for (uint32_t i = roster_worker_count(roster); weight && i < roster->node_count; i++)
        count += stands_in_for(&roster->nodes[i], machine);
    for (uint32_t i = roster_worker_count(roster); count && i < roster->node_count; i++) {
        if (stands_in_for(&roster->nodes[i], machine))
            add_reducer(roster, i, divide_up(weight, count));
    }
    if (count > 0) {
        roster->reducers[machine].weight = 0;
        roster->total_weight -= weight;
    }
}

static enum status share_out(struct roster *roster, struct error *error)
{
    uint32_t machines = roster->machine_count, workers = roster_worker_count(roster);
    struct cluster cluster = {machines, .server_count = roster->node_count - workers};
    uint64_t *rates = calloc(2 * (size_t)cluster_size(&cluster), sizeof *rates), fastest = 0;
    if (!rates)
        return FAIL_MEMORY(error, "the shares");
    uint64_t *weights = rates + cluster_size(&cluster);
    for (uint32_t i = 0; i < cluster_size(&cluster); i++)
        rates[i] =
            roster->nodes[i < machines ? i * roster->local_size : workers + i - machines].rate;
    cluster.rates = rates;
    shares_weigh(&cluster, weights);
    roster->paired = shares_paired(&cluster);
    for (uint32_t i = 0; i < machines; i++) {
        add_reducer(roster, i * roster->local_size, weights[i]);
        roster->least_relay_rate += min_u64(rates[i], fastest);
        fastest = max_u64(rates[i], fastest);
    }
    for (uint32_t i = machines; i < cluster_size(&cluster); i++) {
        if (weights[i] > 0)
            add_reducer(roster, workers + i - machines, weights[i]);
        roster->spare_weight += weights[i];
    }
    for (uint32_t i = 0; i < machines; i++)
        hand_over(roster, i);
    free(rates);
    return STATUS_OK;
}

static enum status read_nodes(struct roster *roster, const Gs__Roster *message, uint64_t id,
                              struct error *error)
{
    for (uint32_t i = 0; i < roster->node_count; i++) {
        roster->nodes[i] = node_read(message->nodes[i], i >= roster_worker_count(roster));
        roster->nodes[i].index = i;
        if (roster->nodes[i].id == id)
            roster->self = i;
    }
    if (roster->self == roster->node_count)
        return FAIL(error, STATUS_PEER, "is missing from the scheduler's roster");
    return roster->measures || roster->nodes[0].rate == 0 ? STATUS_OK : share_out(roster, error);
}

/* The caller gets the roster only with STATUS_OK. */
static enum status hand_out(struct roster *roster, enum status status, struct roster **created)
{
    if (status == STATUS_OK)
        *created = roster;
    else
        roster_free(roster);
    return status;
}

enum status roster_read(const Gs__Roster *message, uint64_t id, struct roster **created,
                        struct error *error)
{
    if (!message_is_sound(message))
        return FAIL(error, STATUS_PEER, "got a malformed roster from the scheduler");
    struct roster *roster = NULL;
    TRY(roster_allocate(message->n_nodes, &roster, error));

    roster->job = message->job;
    roster->ticket = message->ticket;
    roster->epoch = message->epoch;
    roster->generation = message->generation;
    roster->machine_count = message->machine_count;
    roster->local_size = message->local_size;
    roster->geometry = read_geometry(message->geometry);
    roster->geometry.shares_with_nccl =
        geometry_asks_for_nccl(message->geometry) && message->machine_count > 1;
    roster->measures = message->measures;
    roster->outage = message->outage;
    roster->round_trip = message->round_trip;
    snprintf(roster->news, sizeof roster->news, "%s", message->news);
    roster->window_bytes = message->window_bytes;
    return hand_out(roster, read_nodes(roster, message, id, error), created);
}

enum status roster_of_one(const Gs__Geometry *geometry, struct roster **created,
                          struct error *error)
{
    TRY(roster_allocate(1, created, error));
    struct roster *roster = *created;
    roster->self = 0;
    roster->machine_count = roster->local_size = 1;
    roster->geometry = read_geometry(geometry);
    snprintf(roster->nodes[0].label, LABEL_SIZE, "worker 0");
    return STATUS_OK;
}

enum status roster_copy(const struct roster *roster, struct roster **created, struct error *error)
{
    TRY(roster_allocate(roster->node_count, created, error));
    struct roster copy = *roster;
    copy.nodes = memcpy((*created)->nodes, roster->nodes, roster->node_count * sizeof *copy.nodes);
    copy.reducers = memcpy((*created)->reducers, roster->reducers,
                           roster->reducer_count * sizeof *copy.reducers);
    **created = copy;
    return STATUS_OK;
}

static uint32_t group_local_size(const struct roster *job, const uint32_t *ranks, uint32_t count)
{
    uint32_t size = 1;
    while (size < count && ranks[size] / job->local_size == ranks[0] / job->local_size)
        size++;
    for (uint32_t i = 0; i < count; i++) {
        if (ranks[i] / job->local_size != ranks[i - i % size] / job->local_size)
            return 1;
    }
    return count % size == 0 ? size : 1;
}

/* The machines outside the group may be as busy in groups of their own, so a group of m of the n
 * machines gets m/n of each spare server. */
static struct node server_in_group(struct node server, const struct roster *group,
                                   const struct roster *job)
{
    uint32_t home = server.colocated;
    server.rate =
        server.rate * min_u64(group->machine_count, job->machine_count) / job->machine_count;
    server.colocated = 0;
    for (uint32_t machine = 0; home && machine < group->machine_count; machine++) {
        if (group->nodes[machine * group->local_size].index / job->local_size + 1 == home)
            server.colocated = machine + 1;
    }
    return server;
}

enum status roster_of_group(const struct roster *job, const uint32_t *ranks, uint32_t count,
                            struct roster **created, struct error *error)
{
    uint32_t local_size = group_local_size(job, ranks, count);
    uint32_t worker_count = roster_worker_count(job), server_count = job->node_count - worker_count;
    if (count / local_size > MAX_MACHINES)
        return FAIL(error, STATUS_ARGUMENT,
                    "a group whose ranks do not form equal machines has at most %d", MAX_MACHINES);
    struct roster *group = NULL;
    TRY(roster_allocate(count + server_count, &group, error));
    group->job = job->job;
    group->epoch = job->epoch;
    group->generation = job->generation;
    group->machine_count = count / local_size;
    group->local_size = local_size;
    group->geometry = job->geometry;
    group->geometry.lanes_per_order = 1;
    group->geometry.shares_with_nccl = 0; /* machines agree on no order between groups */
    group->geometry.window_bytes = job->geometry.window_bytes / job->local_size * local_size;
    group->window_bytes = job->window_bytes / job->local_size * local_size;
    for (uint32_t i = 0; i < count; i++) {
        group->nodes[i] = job->nodes[ranks[i]];
        if (ranks[i] == job->self)
            group->self = i;
    }
    for (uint32_t i = 0; i < server_count; i++)
        group->nodes[count + i] = server_in_group(job->nodes[worker_count + i], group, job);
    bool has_lanes = roster_has_lanes(job) && (group->machine_count > 1 || count == worker_count);
    if (job->geometry.device_partition_bytes ==
        geometry_device_partition(job->local_size, roster_has_lanes(job),
                                  job->geometry.shares_with_nccl))
        group->geometry.device_partition_bytes =
            geometry_device_partition(local_size, has_lanes, false);
    return hand_out(group, has_lanes ? share_out(group, error) : STATUS_OK, created);
}

uint32_t roster_vote_lane(const struct roster *roster)
{
    return roster->local_size * (uint32_t)roster->geometry.lanes_per_order * ORDER_COUNT;
}

uint32_t roster_lane_count(const struct roster *roster)
{
    return roster_has_lanes(roster) ? roster_vote_lane(roster) + 1 : 0;
}

uint32_t roster_data_lane(const struct roster *roster, uint32_t local_rank, uint32_t lane_index,
                          enum order order)
{
    return (local_rank * (uint32_t)roster->geometry.lanes_per_order + lane_index) * ORDER_COUNT +
           order;
}

uint32_t roster_lane_thread(const struct roster *roster, uint32_t lane)
{
    return lane == roster_vote_lane(roster) ? 0 : lane / ORDER_COUNT;
}

static uint32_t lane_local_rank(const struct roster *roster, uint32_t lane)
{
    return roster_lane_thread(roster, lane) / (uint32_t)roster->geometry.lanes_per_order;
}

uint32_t roster_member(const struct roster *roster, uint32_t lane, uint32_t machine)
{
    return machine * roster->local_size + lane_local_rank(roster, lane);
}

uint32_t roster_server(const struct roster *roster, uint32_t lane, uint32_t reducer)
{
    uint32_t node = roster->reducers[reducer].node;
    return node < roster_worker_count(roster) ? node + lane_local_rank(roster, lane) : node;
}

uint32_t roster_lead(const struct roster *roster, uint32_t turn)
{
    uint32_t fastest = turn % roster->machine_count;
    for (uint32_t i = 0; i < roster->machine_count; i++) {
        uint32_t each = (i + turn) % roster->machine_count;
        if (roster->nodes[roster->reducers[each].node].rate >
            roster->nodes[roster->reducers[fastest].node].rate)
            fastest = each;
    }
    return fastest;
}

static uint64_t lanes_part(const struct roster *roster, uint32_t lane, uint64_t window_bytes)
{
    if (lane == roster_vote_lane(roster))
        return VOTE_WINDOW_BYTES;
    return window_bytes / (roster->local_size * roster->geometry.lanes_per_order);
}

uint64_t roster_lane_window(const struct roster *roster, uint32_t lane)
{
    return lanes_part(roster, lane, roster->window_bytes);
}

uint64_t roster_most_lane_window(const struct roster *roster, uint32_t lane)
{
    return lanes_part(roster, lane, roster->geometry.window_bytes);
}

uint64_t roster_lane_chunk(const struct roster *roster, uint32_t lane)
{
    return lane == roster_vote_lane(roster) ? VOTE_CHUNK_BYTES : roster->geometry.chunk_bytes;
}

/* Of any collective: a machine also serves its own blocks, and relays for a root. */
static double largest_share(const struct roster *roster, uint32_t reducer)
{
    double share = (double)roster->reducers[reducer].weight / (double)roster->total_weight;
    if (reducer >= roster->machine_count)
        return share;
    double rate = (double)roster->nodes[roster->reducers[reducer].node].rate;
    double relayed = rate / fmax((double)roster->least_relay_rate, rate);
    return fmax(fmax(share, relayed), 1.0 / roster->machine_count);
}

/* A reducer's share of any stretch of the stream is exact to within a chunk at either end. */
uint64_t roster_ring_bytes(const struct roster *roster, uint32_t lane, uint32_t reducer)
{
    double share = lane == roster_vote_lane(roster) ? 1 : largest_share(roster, reducer);
    uint64_t bytes = (uint64_t)(share * (double)roster_lane_window(roster, lane));
    return round_up(bytes, FRAME_ALIGNMENT) + 2 * frame_span(roster_lane_chunk(roster, lane));
}
