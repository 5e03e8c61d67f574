/* Shows the job to observers. When one looks, every node is asked for its totals, and all who are
 * looking by then get the same overview. Nothing is sent while nobody looks, and nothing here can
 * fail the job. */
#pragma once

#include "scheduler/epoch/epochs.h"

enum {
    KEPT_CHANGES = 8
};

/* Set the first four, and zero the rest. */
struct status_query {
    const struct membership *membership;
    const struct epochs *epochs;
    struct outbox outbox;
    double job_started_at;

    uint64_t observers[MAX_STRANGERS];
    uint32_t observer_count;
    uint32_t number; /* of the latest */
    bool is_open;
    double opened_at;
    uint32_t answer_count;

    struct change {
        char news[NEWS_SIZE];
        double since, pause;
    } changes[KEPT_CHANGES]; /* a ring */
    uint64_t change_count;
};

/* The job has stood still `since` then, and does until it has resumed. */
void status_query_note_change(struct status_query *query, const char *news, double since);
void status_query_note_resumed(struct status_query *query, double now);

void status_query_add_observer(struct status_query *query, uint64_t token, double now);
void status_query_note(struct status_query *query, struct peer *peer, const Gs__Activity *answer,
                       double now);

/* Opens or closes a status query, if that is due. */
void status_query_tick(struct status_query *query, double now);
