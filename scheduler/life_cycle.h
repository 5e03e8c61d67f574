/* The scheduler's state, and the steps that take a job from phase to phase: each tells the nodes.
 * For the files that implement scheduler.h. */
#pragma once

#include "scheduler/epoch/epochs.h"
#include "scheduler/reports/stall_query.h"
#include "scheduler/reports/status_query.h"
#include "scheduler/scheduler.h"
#include "scheduler/tensors.h"

enum phase {
    PHASE_ASSEMBLING,
    PHASE_RUNNING,
    PHASE_ENDED,
};

struct scheduler {
    const struct settings *settings;
    struct outbox outbox;
    enum phase phase;
    double started_at;
    double next_notice;
    double last_tick;
    double awake_since;

    struct membership membership;
    struct tensors tensors;
    struct epochs epochs;
    bool servers_have_changed;
    struct stall_query stall_query;
    struct status_query status_query;

    Gs__Leaving least_submitted;
    uint32_t leaving_count;
    uint32_t goodbye_count;

    struct error verdict;
    double farewell_deadline;
    bool awaits_latecomers;
    uint32_t heard_end_count;
};

void scheduler_send_end(struct scheduler *scheduler, uint64_t token, const struct error *verdict);

enum status scheduler_begin_epoch(struct scheduler *scheduler, const char *news,
                                  struct error *error);

/* Begins an epoch for the servers that the membership now has. `news` says what became of them. */
enum status scheduler_change_servers(struct scheduler *scheduler, const char *news,
                                     struct error *error);
