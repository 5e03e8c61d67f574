/* The child processes that a supervisor runs, and what it is to do about each. */
#pragma once

#include <stdbool.h>
#include <sys/types.h>

#include "common/launch/news.h"

struct child {
    char name[48];   /* for messages, such as "local rank 3" */
    bool auxiliary;  /* it only serves the others, and lasts until they have exited */
    bool vital;      /* they need it while they stop, so it ignores SIGTERM and is kept running */
    bool expendable; /* the others go on if it is killed or exits with 1 */
    bool
        replaceable; /* once the job has begun, they go on after any failure, and it starts again */

    /* The supervisor's own. */
    pid_t pid;
    bool is_replacement;
    bool has_moved; /* it has said STANDING_MOVED */
    enum standing standing;
    int futile_starts;
    double serves_since, pause;
    double due_at; /* of its next start; 0 if none is planned */
};

struct family {
    struct child *children;
    int count;

    /* Called in each new process, to set it up and replace it. It does not return. */
    void (*become)(const void *user, int index);
    void (*failed)(const void *user, const char *what_happened); /* may be NULL */

    /* Called at most once, for a child's bad end that does not count as a new failure: it was
     * expendable, or all have been told to stop. It has a process of its own, which is killed when
     * only auxiliary children are left. May be NULL. */
    void (*lost)(const void *user, int index, const char *what_happened);

    /* Called until it gives false, when `news_fd` is readable and before a child's end is judged.
     */
    bool (*read_news)(const void *user, struct news *news);
    int news_fd;
    const void *user;

    double seconds_to_save;    /* from a signal that tells the children to stop, to SIGKILL */
    double seconds_of_silence; /* how late a replaceable child's news may be */
    double heartbeat_interval; /* of the job's nodes */
    bool is_remote;            /* status 255 says that a child's host could not be reached */
    bool *was_told_to_stop;    /* set if this process got such a signal; may be NULL */

    /* The children pass signals on themselves. Otherwise their descendants get them from us, as
     * they would from a terminal: a shell would not pass them on. */
    bool children_forward;
};
