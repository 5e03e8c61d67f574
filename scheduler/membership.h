/* Who has joined, checked against the job's settings and against each other. */
#pragma once

#include "common/control/roster.h"
#include "common/control/session.h"
#include "common/settings/settings.h"
#include "proto/quotas.h"
#include "scheduler/epoch/geometry.h"

enum {
    MISSING_SIZE = 512
};

/* Another node cannot reach this one, which has been asked whether it is alive. */
struct inquiry {
    bool is_open;
    bool ends_job_if_alive;
    double asked_at;
    struct error cause;
};

/* A server that has joined a running job, or was dropped from one. It gets a share once every
 * machine has reached it, and its link has been measured. */
struct standby {
    double next_trial;
    uint32_t trial; /* the number of the one that is under way, or 0 */
    uint32_t trial_epoch;
    uint32_t passed_count;
    bool was_told_why;
    bool awaits_gauge; /* it has passed, but its link is new */
};

struct peer {
    uint64_t token; /* first, so that a token can stand for a peer in a search */
    struct session session;
    Gs__Envelope *envelope;
    const Gs__Join *join; /* within the envelope */
    char label[LABEL_SIZE];
    struct peer *older;
    struct link *link; /* NULL until the job has assembled */

    double joined_at, last_heard;
    uint32_t ready_in; /* the last epoch for which it was ready */
    uint64_t progress; /* as it said then */
    bool has_left, said_goodbye, heard_end, is_unseated;
    struct inquiry inquiry;

    bool is_waiting; /* these are for a worker of an elastic job; this one, for a seat */
    bool departs;
    bool is_proven;         /* it has been in a generation that was agreed */
    uint32_t strikes;       /* the broken paths that it has had a part in since then */
    struct error *farewell; /* its own verdict, once the job has gone on without it */

    bool stands_by; /* these are for a server */
    bool has_served;
    uint32_t futile_drops;
    struct standby standby; /* its trial is for a missing worker too */

    uint32_t metered_in; /* the gauge that awaits its reading, or 0 */
    double pace_heard_at;
    double paces[2]; /* the last two that it has reported in this epoch, or 0 */

    uint32_t counted_in;   /* the last stall query that it has answered, */
    bool has_submitted;    /* and how */
    Gs__Activity activity; /* its answer to the last status query that it has answered */
    char awaits[AWAITS_SIZE];
};

struct membership {
    const struct settings *settings;
    struct outbox outbox;
    bool follows_workers; /* takes its attempt from them, and its name unless it has one */
    uint32_t attempt;     /* as in a Join */
    uint32_t machine_count;
    uint32_t server_count; /* those that are there, and those that are awaited */
    uint32_t servers_ever;
    uint32_t local_size; /* that of the first worker; 1 until then */

    struct peer **nodes;      /* workers by rank, then servers; NULL where one is missing */
    struct peer *newest;      /* of those */
    struct peer *standing_by; /* the newest of the servers that are not among them */
    uint32_t standby_count;
    struct peer *outside; /* the newest of the workers that wait for a seat, or have lost theirs */
    uint32_t outside_count;
    struct peer *first_worker;
    void *by_token; /* a tsearch() tree */
    uint32_t peer_count;
    uint32_t requiring_rdma_count; /* of those */

    Gs__Geometry wishes; /* what any node has set */
};

void membership_init(struct membership *membership, const struct settings *settings,
                     struct outbox outbox);
void membership_free(struct membership *membership);

static inline uint32_t membership_worker_count(const struct membership *membership)
{
    return membership->machine_count * membership->local_size;
}

static inline uint32_t membership_size(const struct membership *membership)
{
    return membership_worker_count(membership) + membership->server_count;
}

static inline bool membership_is_complete(const struct membership *membership)
{
    return membership->peer_count == membership_size(membership);
}

bool membership_is_one_host(const struct membership *membership);

static inline bool membership_is_elastic(const struct membership *membership)
{
    return membership->wishes.min_machines > 0;
}

/* For two workers. */
bool joins_share_machine(const Gs__Join *one, const Gs__Join *other);

static inline bool join_offers_rdma(const Gs__Join *join)
{
    return join->rdma == GS__RDMA__RDMA_AVAILABLE || join->rdma == GS__RDMA__RDMA_REQUIRED;
}

/* Fails for a request that cannot be from a node of this job, and so says nothing about the job. */
enum status membership_screen(const struct membership *membership, const Gs__Join *join,
                              struct error *error);

/* False if it would fail that in any attempt. The next three are for requests that pass this. */
bool membership_may_ever_admit(const struct membership *membership, const Gs__Join *join);

enum origin {
    ORIGIN_THIS_ATTEMPT, /* as far as can be told */
    ORIGIN_EARLIER_ATTEMPT,
    ORIGIN_LATER_ATTEMPT,
    ORIGIN_OTHER_JOB,
};

enum origin membership_origin(const struct membership *membership, const Gs__Join *join);

/* Whether one of the seats that are awaited is free for the node, and it agrees with the others.
 * This and the next need a worker to have joined. */
bool membership_has_seat_for(const struct membership *membership, const Gs__Join *join);

/* The worker in the seat that this one asks for, or NULL. */
struct peer *membership_find_rival(const struct membership *membership, const Gs__Join *join);

/* Whether the node has the job's name, and its attempt if both know theirs. */
bool membership_is_of_job(const struct membership *membership, const char *job_name,
                          uint32_t attempt);

/* Takes over the envelope, a screened Join, if it succeeds. A complete membership admits nodes
 * only if the job has a secret. Servers then stand by, and an elastic job's workers wait outside.
 */
enum status membership_admit(struct membership *membership, uint64_t token, Gs__Envelope *envelope,
                             double now, struct error *error);

struct peer *membership_find(const struct membership *membership, uint64_t token);
struct peer *membership_find_server(const struct membership *membership, uint64_t id);

void peer_renumber(struct peer *peer, uint32_t number);

/* Before the job runs: frees the peers that are marked `is_unseated`, and seats the others anew.
 * That moves them. */
enum status membership_drop_unseated(struct membership *membership, struct error *error);

/* Words that follow "waiting for". */
void membership_describe_missing(const struct membership *membership, char text[MISSING_SIZE]);

/* The rest is for a complete membership. */

/* These move a server out of the nodes and into them. */
void membership_set_aside(struct membership *membership, struct peer *server);
enum status membership_enlist(struct membership *membership, struct peer *server,
                              struct error *error);

/* Gives these workers the seats, in this order, and puts the others outside. */
enum status membership_reseat(struct membership *membership, struct peer *const *workers,
                              uint32_t machine_count, struct error *error);

/* Frees a server that stands by, or a worker that is outside. */
void membership_forget(struct membership *membership, struct peer *peer);

/* To all nodes, but not to servers that stand by. */
void membership_send_to_all(const struct membership *membership, const Gs__Envelope *envelope);

/* Refuses a loopback address that other hosts would have to reach. */
enum status membership_check_addresses(const struct membership *membership, struct error *error);

/* Without its reducers. */
struct layout membership_layout(const struct membership *membership);

/* 1 more than the one machine on the server's link; 0 if there is none, or several. */
uint32_t membership_colocated(const struct membership *membership, const Gs__Join *server);

/* The same number, not 0, for a machine's workers and the server daemons that are colocated with
 * them and in their network namespace. These reach each other through shared memory. */
uint32_t membership_memory_group(const struct membership *membership, uint32_t seat);
