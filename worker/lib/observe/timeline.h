/* Writes a rank's records in the JSON trace format of Chrome and Perfetto, in whole microseconds of
 * the scheduler's clock. The first line is a header and each further one an event, so that
 * `gradsum trace` can merge files of any size. */
#pragma once

#include "common/node/clock_offset.h"
#include "worker/lib/observe/record.h"

enum {
    TIMELINE_FORMAT = 1
};

struct timeline {
    const struct roster *roster;
    struct clock_offset offsets[2]; /* as they were known at its start and at its end */
    struct record *records;
    size_t count;
};

#define TIMELINE_FILE "comm.json"

/* The file appears in the folder whole, or not at all. */
enum status timeline_write(const struct timeline *timeline, const char *folder,
                           struct error *error);
