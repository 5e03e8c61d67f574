/* Measures links, a few at a time, while workers flood each from several sides. A link's gauge goes
 * from waiting to open to read. The job may go on meanwhile. */
#pragma once

#include "scheduler/rates/links.h"

/* Set the first two, and zero the rest. */
struct survey {
    const struct membership *membership;
    const struct links *links;
    double round_trip; /* the job's longest */
    uint32_t number;   /* of the latest gauge */
    uint32_t waiting_count, open_count;
    uint32_t haste; /* further gauges for each that would be open, while the links have room */
};

static inline bool survey_is_idle(const struct survey *survey)
{
    return survey->waiting_count + survey->open_count == 0;
}

/* Does nothing unless the link's gauge is idle, and a machine other than its own can flood it. */
void survey_add(struct survey *survey, struct link *link);

/* Reads a link again that has just been read. */
void survey_confirm(struct survey *survey, struct link *link);

/* Opens the gauges whose turn has come. Those that have been open for `patience` seconds read 0. */
void survey_advance(struct survey *survey, double patience, double now);

void survey_hear(struct survey *survey, struct peer *peer, const Gs__Reading *reading, double now);

/* For a new epoch, at which the nodes drop all gauges. */
void survey_cancel(struct survey *survey);
