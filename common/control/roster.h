/* One epoch's membership, of the job or of a group, and all that follows from it: which lanes
 * exist, who serves them and how large their rings are. Every node derives the same. A roster does
 * not change once it is read. */
#pragma once

#include <stdbool.h>

#include "common/base/status.h"
#include "common/control/shares.h"
#include "proto/control.pb-c.h"
#include "proto/quotas.h"

enum {
    LABEL_SIZE = 128,
    NEWS_SIZE = 512,
};

/* The two ways in which ranks agree on what travels next. Each has lanes of its own. */
enum order {
    ORDER_CALL,
    ORDER_PRIORITY,
    ORDER_COUNT,
};

struct geometry {
    uint64_t window_bytes; /* for one machine, shared by its active lanes */
    uint64_t chunk_bytes;
    uint64_t partition_bytes;
    uint64_t device_partition_bytes;
    uint64_t credit;
    uint64_t lanes_per_order;  /* for each process */
    uint64_t shares_with_nccl; /* 1 if the workers' share of a GPU tensor goes through NCCL */
    uint64_t min_machines;     /* 0 unless the job is elastic */
    uint64_t max_staleness;    /* 0 unless training is asynchronous */
};

struct node {
    char label[LABEL_SIZE]; /* as in "worker 2 (host gpu-03)" */
    char address[ADDRESS_SIZE];
    int port, deputy_port;
    uint64_t id;
    uint32_t index; /* in the job's roster */

    /* As in the scheduler's message. */
    uint32_t memory_group;
    uint32_t colocated;
    uint64_t rate;
    uint32_t chunk_bytes;
    bool uses_rdma, is_newcomer;
};

/* A machine's embedded engines, or a server daemon that has a share. */
struct reducer {
    uint32_t node;   /* for a machine, its local rank 0 */
    uint64_t weight; /* its share of a sum; a machine's may be 0 */
};

struct roster {
    uint64_t job, ticket;
    uint32_t epoch, generation;
    uint32_t machine_count;
    uint32_t local_size;
    struct geometry geometry;
    uint64_t window_bytes; /* these five as in the scheduler's message */
    bool measures;
    char news[NEWS_SIZE];
    double outage, round_trip;

    uint32_t self;
    uint32_t node_count; /* workers by rank, then servers */
    struct node *nodes;

    uint32_t reducer_count;   /* 0 without lanes */
    struct reducer *reducers; /* every machine, and then servers */
    uint64_t total_weight;
    uint64_t spare_weight;     /* of the servers that have links of their own */
    uint64_t least_relay_rate; /* of all machines together but the fastest */
    struct paired_parts paired;
};

/* For a roster's geometry, or a node's wishes: whether all that it sets could be used. */
bool geometry_is_within_limits(const Gs__Geometry *geometry);

bool geometry_asks_for_nccl(const Gs__Geometry *geometry);

/* Unless the user sets it. NCCL orders its sums by size, so this must follow no measurement. */
uint64_t geometry_device_partition(uint32_t local_size, bool has_lanes, bool shares_with_nccl);

/* Checks the scheduler's message, and finds this node in it by its id. */
enum status roster_read(const Gs__Roster *message, uint64_t id, struct roster **created,
                        struct error *error);

/* The roster of a process that is the whole job. */
enum status roster_of_one(const Gs__Geometry *geometry, struct roster **created,
                          struct error *error);

/* The roster of a group, for a member of it. `ranks` are distinct workers of the job. If they do
 * not form equal machines in their order, each counts as a machine. */
enum status roster_of_group(const struct roster *job, const uint32_t *ranks, uint32_t count,
                            struct roster **created, struct error *error);

enum status roster_copy(const struct roster *roster, struct roster **created, struct error *error);
void roster_free(struct roster *roster);

struct node node_read(const Gs__Node *message, bool is_server);
void node_label(char label[LABEL_SIZE], bool is_server, uint32_t index, const char *host);

static inline uint32_t roster_worker_count(const struct roster *roster)
{
    return roster->machine_count * roster->local_size;
}

static inline const char *roster_own_label(const struct roster *roster)
{
    return roster->nodes[roster->self].label;
}

/* For a worker. */
static inline uint32_t roster_own_machine(const struct roster *roster)
{
    return roster->self / roster->local_size;
}

static inline uint32_t roster_own_local_rank(const struct roster *roster)
{
    return roster->self % roster->local_size;
}

/* Whether this node reaches `peer` through shared memory. */
static inline bool roster_shares_memory(const struct roster *roster, uint32_t peer)
{
    uint32_t group = roster->nodes[roster->self].memory_group;
    return group != 0 && group == roster->nodes[peer].memory_group;
}

static inline bool roster_has_lanes(const struct roster *roster)
{
    return roster->reducer_count > 0;
}

/* Local rank j of every machine shares one lane for each order and lane. One more lane, the last,
 * joins the ranks with j = 0 and carries their votes. */
uint32_t roster_lane_count(const struct roster *roster);
uint32_t roster_data_lane(const struct roster *roster, uint32_t local_rank, uint32_t lane_index,
                          enum order order);
uint32_t roster_vote_lane(const struct roster *roster);

/* Lanes with the same number here belong on the same thread. */
uint32_t roster_lane_thread(const struct roster *roster, uint32_t lane);

/* The node that is the lane's member on `machine`, and the node that serves it as `reducer`. */
uint32_t roster_member(const struct roster *roster, uint32_t lane, uint32_t machine);
uint32_t roster_server(const struct roster *roster, uint32_t lane, uint32_t reducer);

/* The machine that takes a lane's small operations at first, and all votes: the first of the
 * fastest from `turn` on. */
uint32_t roster_lead(const struct roster *roster, uint32_t turn);

/* In this epoch, and the most in any. */
uint64_t roster_lane_window(const struct roster *roster, uint32_t lane);
uint64_t roster_most_lane_window(const struct roster *roster, uint32_t lane);

/* The most in any epoch. */
uint64_t roster_lane_chunk(const struct roster *roster, uint32_t lane);

/* The most that a member may leave unanswered with one reducer. */
uint64_t roster_ring_bytes(const struct roster *roster, uint32_t lane, uint32_t reducer);
