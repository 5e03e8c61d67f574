/* How gradsum-worker tells `gradsum run` where its machine stands in the job. Each change is a line
 * of fixed length, so that it can share a pipe with other machines, or ssh's output with a command.
 */
#pragma once

#include "common/launch/standing.h"

enum {
    NEWS_LENGTH = 22 /* with the newline */
};

struct news {
    int machine;
    enum standing standing;
};

/* The gradsum-worker that this process is about to become will write to `fd`. */
void news_direct_to(int fd);

/* That descriptor, or -1. Children do not inherit it. */
int news_take_outlet(void);

void news_write(int fd, struct news news);

/* `line` has NEWS_LENGTH bytes. False if it is something else. */
bool news_parse(const char *line, struct news *news);

/* From a pipe that does not block. False if it is empty. */
bool news_read(int fd, struct news *news);
