/* One simulated job: its hosts, the paths between them, and the schedulers that they write to. */
#pragma once

#include "server/server.h"
#include "tests/simulation/world/events.h"
#include "worker/lib/worker.h"

enum {
    MAX_HOSTS = 1024,
    HOST_NAME_SIZE = 32,
};

/* A worker machine with one process, a server daemon, or the scheduler daemon. */
struct host {
    struct actor actor;
    char name[HOST_NAME_SIZE];
    uint32_t index; /* among the job's hosts; a first worker's is its first rank */
    bool is_server;
    bool is_struck;             /* by a mishap that the job may give it up for */
    double rate, flooded_until; /* of its link, as far as measuring goes */
    struct fifo turns;          /* on timed links, the connections that have packets for its NIC */
    bool is_sending;
    double receiving_until;
    double busy_until[MAX_LANES]; /* each thread there */
    double cut_until, cut_from_servers_until;
    bool is_split_off; /* on the other side of the job's split */

    struct scheduler *scheduler; /* in a worker, NULL until somebody calls its deputy */
    bool scheduler_has_exited;

    struct settings settings;
    union {
        struct member member; /* both start with it */
        struct worker worker;
        struct server_node server;
    };
    struct scheduler_connection *control;
    struct connector *connector;
    uint32_t generation; /* of the dials and connections that still count */
};

/* What a seed decides, besides the workload and the delays. */
struct shape {
    uint32_t workers, servers;
    Gs__Geometry geometry;      /* where a size is 0, the scheduler chooses it */
    uint32_t min_workers;       /* 0 unless it is elastic */
    bool has_only_clear_losses; /* nothing hangs or is cut off, so an elastic job can tell what
                                   happened */
    uint32_t mishaps;           /* at most */
    bool has_tight_rings;       /* that fill before the window does */
    bool is_plain;              /* with one pace and no colocated server */
    double pace;                /* that one */
    double link_rate;           /* in bytes a second, for timed links; else 0 */
    double chunk_seconds, seconds_per_summed_byte; /* that threads take there */
};

/* Summed over the jobs of a run, to show what they have covered. */
struct tally {
    uint64_t results, group_results, closed_groups;
    uint64_t epochs, settled_chunks, healings, returned_servers, resumed_sessions, lost_jobs;
    uint64_t new_shares, remeasured, paired_chunks, landed_results;
    uint64_t takeovers, regroupings, newcomers, settled_commits, quorums_lacked, steps;
    uint64_t scheduler_messages;          /* in and out */
    double last_submitted, last_finished; /* these two for a run of one job */
};

struct job {
    struct shape shape;
    struct settings settings;
    struct tally *tally;
    struct host daemon;
    struct host *in_charge; /* whose scheduler has sent the latest roster */
    bool may_drop_any_server;
    struct actor world; /* for the network */
    double split_until;
    struct host *hosts[MAX_HOSTS];
    uint32_t host_count;
    bool has_worked; /* a worker has been connected for tensors */
    uint32_t epoch;  /* the latest that the scheduler has begun */
    double last_progress, computes_until;

    struct host *running;               /* whose code the one thread is in */
    void (*has_run)(struct host *host); /* after each of its loops' turns */
};

extern struct job job;

/* Until when packets between the two are lost. */
double path_cut_until(const struct host *one, const struct host *other);
