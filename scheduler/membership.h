/* Who has joined, checked against the job's settings and against each other. */
#pragma once

#include "common/control/message.h"
#include "common/control/roster.h"
#include "common/settings/settings.h"
#include "proto/quotas.h"
#include "scheduler/epoch/geometry.h"

enum {
    MISSING_SIZE = 512
};

/* A connection between a worker and a server has failed, and one end has been asked whether it is
 * alive. If it is, the server goes. */
struct inquiry {
    bool is_open;
    uint32_t epoch;
    struct peer *server; /* for as long as that epoch lasts */
    double asked_at;
    struct error cause;
};

struct peer {
    uint64_t token; /* first, so that a token can stand for a peer in a search */
    Gs__Envelope *envelope;
    const Gs__Join *join; /* within the envelope */
    char label[LABEL_SIZE];
    struct peer *older;

    double last_heard;
    uint32_t ready_in; /* the last epoch that it has measured */
    bool said_goodbye;
    struct inquiry inquiry;
    uint32_t counted_in;   /* the last stall query that it has answered, */
    bool has_submitted;    /* and how */
    Gs__Activity activity; /* its answer to the last status query that it has answered */
    char awaits[AWAITS_SIZE];
};

struct membership {
    const struct settings *settings;
    uint32_t machine_count;
    uint32_t server_count; /* those that are there, and those that are awaited */
    uint32_t servers_ever;
    uint32_t local_size; /* that of the first worker; 1 until then */

    struct peer **nodes; /* workers by rank, then servers; NULL where one is missing */
    struct peer *newest;
    struct peer *first_worker;
    void *by_token; /* a tsearch() tree */
    uint32_t peer_count;

    Gs__Geometry wishes; /* what any node has set */
};

void membership_init(struct membership *membership, const struct settings *settings);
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

/* Fails for a request that cannot be from a node of this job, and so says nothing about the job. */
enum status membership_screen(const struct membership *membership, uint64_t token,
                              const Gs__Join *join, struct error *error);

/* Whether the node has the job's name, and its attempt if both know theirs.
 */
bool membership_is_of_job(const struct membership *membership, const char *job_name,
                          uint32_t attempt);

/* Takes over the envelope, a screened Join, if it succeeds. A complete membership admits only
 * servers, and those only if the job has a secret. */
enum status membership_admit(struct membership *membership, uint64_t token, Gs__Envelope *envelope,
                             double now, struct error *error);

struct peer *membership_find(const struct membership *membership, uint64_t token);

/* Words that follow "waiting for". */
void membership_describe_missing(const struct membership *membership, char text[MISSING_SIZE]);

/* The rest is for a complete membership. */

/* Frees the peer. */
void membership_remove_server(struct membership *membership, struct peer *server);

/* Refuses a loopback address that other hosts would have to reach. */
enum status membership_check_addresses(const struct membership *membership, struct error *error);

struct layout membership_layout(const struct membership *membership, const uint64_t *weights);

/* The same number, not 0, for a machine's workers and the server daemons that are colocated with
 * them and in their network namespace. These reach each other through shared memory. */
uint32_t membership_memory_group(const struct membership *membership, uint32_t seat);
