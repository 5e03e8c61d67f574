/* The scheduler's state, and the steps that take a job from phase to phase: each tells the nodes.
 * For the files that implement scheduler.h. */
#pragma once

#include "scheduler/elastic/quorum.h"
#include "scheduler/epoch/epochs.h"
#include "scheduler/groups.h"
#include "scheduler/own_worker.h"
#include "scheduler/reports/stall_query.h"
#include "scheduler/reports/status_query.h"

enum phase {
    PHASE_DEPUTY, /* these two take the place of the third in a deputy */
    PHASE_RECOVERING,
    PHASE_ASSEMBLING,
    PHASE_RUNNING,
    PHASE_ENDED,
};

/* Connections that broke, and are made anew in another epoch. */
struct healing {
    bool is_due;
    struct error cause;
    double last_epoch_at;
    double connected_at;
    uint32_t futile_count; /* of epochs in a row that came to nothing */
    double futile_since;
};

/* What decides when a running job's links are measured again. */
struct watch_state {
    double pace_heard_at;
    double on_pace_at; /* when a machine last was, or began to report anew */
    double low_pace;   /* 0 unless the job is behind its plan */
    double excused_pace, excused_at;
    uint32_t excuse_count; /* since a link last changed */
    bool has_stale_rates;
    double surveyed_at;
};

/* Where an elastic job stands between one set of workers and the next. */
struct regrouping {
    bool is_agreed;         /* the present generation */
    uint64_t commits;       /* the most that any worker has told of */
    bool has_state;         /* some worker of this generation has */
    bool follows_departure; /* and not a loss */
    bool has_invited;
    double at_commit_since; /* INFINITY unless the workers wait there */
    struct quorum quorum;
};

/* A deputy's. */
struct recovery {
    struct own_worker own;
    Gs__Envelope *recalled; /* its latest roster, */
    struct roster *roster;  /* and the same when read */
    bool was_agreed;
    const Gs__Resumption *resumption; /* its own worker's */
    double began_at;
    struct returner {
        struct peer *peer; /* NULL until it has come */
        bool has_restated, has_exited;
        bool had_no_say; /* it exited before any other scheduler could have gone on with it */
        double next_trial;
    } * ranks;           /* and then the servers */
    struct fifo backlog; /* of struct held_message */
    bool has_taken_over;
};

struct held_message {
    uint64_t token;
    Gs__Envelope *envelope;
};

struct scheduler {
    const struct settings *settings;
    struct outbox outbox;
    enum phase phase;
    bool persists;
    bool has_begun; /* false until a persistent scheduler's first worker */
    double started_at;
    double seated_at; /* when the latest node joined */
    double next_notice;
    double last_tick;
    double awake_since;
    struct error last_refusal;

    struct membership membership;
    struct groups groups;
    struct epochs epochs;
    struct healing healing;
    struct watch_state watch;
    struct regrouping regrouping;
    struct recovery recovery;
    bool servers_have_changed;
    uint32_t trial_count;
    struct stall_query stall_query;
    struct status_query status_query;
    uint32_t goodbye_count;

    struct error verdict;
    double ended_at;
    bool had_assembled;
};

void scheduler_send_end(struct scheduler *scheduler, uint64_t token, const struct error *verdict);

/* For a node whose job may have another scheduler. */
void scheduler_disown(struct scheduler *scheduler, uint64_t token);

/* For a membership that has become complete. */
enum status life_cycle_start(struct scheduler *scheduler, struct error *error);

/* Tells every node that the job is over. Only the first verdict counts. */
void life_cycle_end(struct scheduler *scheduler, const struct error *verdict, double now);
bool life_cycle_is_over(const struct scheduler *scheduler, double now);

/* Whether the job ended while it assembled, so that nodes which join now should hear why. To a
 * persistent scheduler they are the next attempt. */
bool life_cycle_awaits_latecomers(const struct scheduler *scheduler);

enum status scheduler_begin_epoch(struct scheduler *scheduler, const char *news, double outage,
                                  struct error *error);

/* Begins an epoch for the servers that the membership now has. `news` says what became of them. */
enum status scheduler_change_servers(struct scheduler *scheduler, const char *news,
                                     struct error *error);
