/* One simulated job: its hosts, and the scheduler that they write to. */
#pragma once

#include "tests/simulation/world/events.h"
#include "worker/lib/context.h"

enum {
    MAX_HOSTS = 1024,
    HOST_NAME_SIZE = 32,
};

/* A worker machine with one process, or a server daemon. */
struct host {
    struct actor actor;
    char name[HOST_NAME_SIZE];
    const char *link;
    uint32_t index; /* among the job's hosts; a worker's is its rank */
    bool is_server;
    bool is_struck; /* by a mishap that the job may give it up for */

    struct line to_scheduler, from_scheduler;
    struct roster *next_roster;
    bool reported_link_fault; /* in this epoch */
    bool has_verdict, said_goodbye;
    struct error verdict;

    struct gradsum_context context; /* a server uses the mesh and the lanes' engines alone */
};

/* What a seed decides, besides the workload and the delays. */
struct shape {
    uint32_t workers, servers;
    Gs__Geometry geometry; /* without a window, the job's first epoch measures the links */
    uint32_t mishaps;      /* at most */
    bool has_tight_rings;  /* that fill before the window does */
    bool is_plain;         /* with one pace and no colocated server */
};

/* Summed over the jobs of a run, to show what they have covered. */
struct tally {
    uint64_t results, epochs, settled_chunks, lost_jobs;
    uint64_t scheduler_messages; /* in and out */
};

struct job {
    struct shape shape;
    struct settings settings;
    struct tally *tally;
    struct scheduler *scheduler;
    struct actor world; /* for the scheduler and for fate */
    struct host *hosts[MAX_HOSTS];
    uint32_t host_count;
    uint32_t epoch; /* the latest that a host has heard of */
    double last_progress;
};

extern struct job job;

/* Runs the job with the workload that has been made, and fails unless it ends as it should. */
void job_run(struct shape shape, struct tally *tally, bool verbose);

/* It joins the job soon. */
void job_add_host(bool is_server);
