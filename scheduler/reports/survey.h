/* Shows the job to observers. When one looks, every node is asked for its totals, and all who are
 * looking by then get the same overview. Nothing is sent while nobody looks, and nothing here can
 * fail the job. */
#pragma once

#include "scheduler/epoch/epochs.h"
#include "scheduler/postman.h"

/* Set the first four, and zero the rest. */
struct survey {
    const struct membership *membership;
    const struct epochs *epochs;
    struct postman postman;
    double job_started_at;

    uint64_t observers[MAX_STRANGERS];
    uint32_t observer_count;
    uint32_t number; /* of the latest */
    bool is_open;
    double opened_at;
    uint32_t answer_count;
};

void survey_add_observer(struct survey *survey, uint64_t token, double now);
void survey_note(struct survey *survey, struct peer *peer, const Gs__Activity *answer, double now);

/* Opens or closes a survey, if that is due. */
void survey_tick(struct survey *survey, double now);
