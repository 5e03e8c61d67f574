/* Scalars for TensorBoard. Each run of the program adds one event file to the folder. */
#pragma once

#include <limits.h>
#include <stdio.h>

#include "common/base/status.h"

struct events {
    FILE *stream; /* NULL when closed */
    char path[PATH_MAX];
};

/* Makes the folder if need be. TensorBoard drops what the folder's earlier files hold from
 * `first_step` on. Whatever the result, the file must be closed. */
enum status events_open(struct events *events, const char *folder, int64_t first_step,
                        struct error *error);

/* The point reaches the file by the next events_flush(), which reports a failure. */
void events_write(struct events *events, const char *tag, int64_t step, double value);
enum status events_flush(struct events *events, struct error *error);

/* Also takes zeroed events. */
void events_close(struct events *events);
