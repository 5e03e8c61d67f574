/* One rank's trace file, as worker/lib/observe/timeline.h writes it, read an event at a time. */
#pragma once

#include <jansson.h>
#include <stdbool.h>

#include "common/base/status.h"

struct source {
    const char *path; /* borrowed */
    char job[17];
    int rank, rank_count;
    json_int_t clock_error; /* in microseconds; -1 if it is not known */
};

/* Fills in the rest from the path. */
enum status source_read_header(struct source *source, struct error *error);

/* Borrows the event, and may change it. */
typedef void event_visitor(void *owner, const struct source *source, json_t *event);

enum status source_visit(const struct source *source, event_visitor *visit, void *owner,
                         struct error *error);
