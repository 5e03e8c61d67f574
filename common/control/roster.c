#include "common/control/roster.h"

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
           geometry->lanes_per_order <= MAX_LANES;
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
    for (size_t i = 0; i < message->n_weights; i++) {
        if (message->weights[i] > MAX_WEIGHT)
            return false;
    }
    uint64_t worker_count = (uint64_t)message->machine_count * message->local_size;
    return message->machine_count >= 1 && message->machine_count <= MAX_MACHINES &&
           message->local_size >= 1 && message->local_size <= MAX_LOCAL_SIZE &&
           message->n_nodes >= worker_count && message->n_nodes - worker_count <= MAX_SERVERS &&
           message->n_weights == message->machine_count + (message->n_nodes - worker_count) &&
           geometry_is_sound(message->geometry);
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
    };
}

struct node node_read(const Gs__Node *message, bool is_server)
{
    struct node node = {
        .port = (int)message->port,
        .id = message->id,
        .memory_group = message->memory_group,
        .colocated = message->colocated,
    };
    node_label(node.label, is_server, message->number, message->host);
    snprintf(node.address, sizeof node.address, "%s", message->address);
    return node;
}

static void add_reducer(struct roster *roster, uint32_t node, uint64_t weight)
{
    if (weight == 0)
        return;
    roster->reducers[roster->reducer_count++] = (struct reducer){node, weight};
    roster->total_weight += weight;
}

static void read_nodes(struct roster *roster, const Gs__Roster *message, uint64_t id)
{
    uint32_t worker_count = roster_worker_count(roster);
    for (uint32_t i = 0; i < roster->node_count; i++) {
        roster->nodes[i] = node_read(message->nodes[i], i >= worker_count);
        roster->nodes[i].index = i;
        if (roster->nodes[i].id == id)
            roster->self = i;
    }
    for (uint32_t i = 0; i < message->n_weights; i++) {
        uint32_t node = i < roster->machine_count ? i * roster->local_size
                                                  : worker_count + i - roster->machine_count;
        add_reducer(roster, node, message->weights[i]);
    }
}

enum status roster_read(const Gs__Roster *message, uint64_t id, struct roster **created,
                        struct error *error)
{
    if (!message_is_sound(message))
        return FAIL(error, STATUS_PEER, "got a malformed roster from the scheduler");
    struct roster *roster = NULL;
    TRY(roster_allocate(message->n_nodes, &roster, error));

    roster->job = message->job;
    roster->epoch = message->epoch;
    roster->machine_count = message->machine_count;
    roster->local_size = message->local_size;
    roster->geometry = read_geometry(message->geometry);
    roster->measures = message->measures;
    roster->outage = message->outage;
    snprintf(roster->news, sizeof roster->news, "%s", message->news);
    read_nodes(roster, message, id);
    if (roster->self == roster->node_count) {
        roster_free(roster);
        return FAIL(error, STATUS_PEER, "is missing from the scheduler's roster");
    }
    *created = roster;
    return STATUS_OK;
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

static bool has_machine(const struct roster *group, const struct roster *job, uint32_t machine)
{
    for (uint32_t rank = 0; rank < roster_worker_count(group); rank += group->local_size) {
        if (group->nodes[rank].index / job->local_size == machine)
            return true;
    }
    return false;
}

/* The machines outside the group may be as busy in groups of their own. So a group of m of the n
 * machines gets m/n of the spare servers, which makes a spare's weight (m - 1)/(n - 1) of the
 * job's. */
static void share_out(struct roster *group, const struct roster *job)
{
    uint32_t rank_count = roster_worker_count(group), worker_count = roster_worker_count(job);
    for (const struct reducer *each = job->reducers; each < job->reducers + job->reducer_count;
         each++) {
        uint32_t colocated = job->nodes[each->node].colocated;
        uint32_t server = rank_count + each->node - worker_count;
        if (each->node < worker_count) {
            for (uint32_t rank = 0; rank < rank_count; rank += group->local_size) {
                if (group->nodes[rank].index / job->local_size == each->node / job->local_size)
                    add_reducer(group, rank, each->weight);
            }
        } else if (job->machine_count == 1 || colocated) {
            add_reducer(group, server,
                        !colocated || has_machine(group, job, colocated - 1) ? each->weight : 0);
        } else {
            add_reducer(group, server,
                        each->weight * (group->machine_count - 1) / (job->machine_count - 1));
        }
    }
}

enum status roster_of_group(const struct roster *job, const uint32_t *ranks, uint32_t count,
                            struct roster **created, struct error *error)
{
    uint32_t local_size = group_local_size(job, ranks, count);
    uint32_t worker_count = roster_worker_count(job), server_count = job->node_count - worker_count;
    if (count / local_size > MAX_MACHINES)
        return FAIL(error, STATUS_ARGUMENT,
                    "a group whose ranks do not form equal machines has at most %d", MAX_MACHINES);
    TRY(roster_allocate(count + server_count, created, error));
    struct roster *group = *created;
    group->job = job->job;
    group->epoch = job->epoch;
    group->machine_count = count / local_size;
    group->local_size = local_size;
    group->geometry = job->geometry;
    group->geometry.lanes_per_order = 1;
    group->geometry.window_bytes = job->geometry.window_bytes / job->local_size * local_size;
    for (uint32_t i = 0; i < group->node_count; i++) {
        group->nodes[i] = job->nodes[i < count ? ranks[i] : worker_count + i - count];
        if (group->nodes[i].index == job->self)
            group->self = i;
    }
    if (group->machine_count > 1 || count == worker_count)
        share_out(group, job);
    return STATUS_OK;
}

uint32_t roster_vote_lane(const struct roster *roster)
{
    uint32_t per_order = roster->measures ? 0 : (uint32_t)roster->geometry.lanes_per_order;
    return roster->local_size * per_order * ORDER_COUNT;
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

uint64_t roster_lane_window(const struct roster *roster, uint32_t lane)
{
    const struct geometry *geometry = &roster->geometry;
    if (roster->measures)
        return geometry->window_bytes;
    if (lane == roster_vote_lane(roster))
        return VOTE_WINDOW_BYTES;
    return geometry->window_bytes / (roster->local_size * geometry->lanes_per_order);
}

uint64_t roster_lane_chunk(const struct roster *roster, uint32_t lane)
{
    bool votes = !roster->measures && lane == roster_vote_lane(roster);
    return votes ? VOTE_CHUNK_BYTES : roster->geometry.chunk_bytes;
}

/* A reducer's share of any stretch of the stream is exact to within a chunk at either end. */
uint64_t roster_ring_bytes(const struct roster *roster, uint32_t lane, uint32_t reducer)
{
    double share = (double)roster->reducers[reducer].weight / (double)roster->total_weight;
    uint64_t bytes = (uint64_t)(share * (double)roster_lane_window(roster, lane));
    return round_up(bytes, FRAME_ALIGNMENT) + 2 * frame_span(roster_lane_chunk(roster, lane));
}
