/* Runs a set of child processes as one: passes signals on, ends the others when one fails, and
 * leaves no process behind, even if it is killed itself. For single-threaded programs. */
#pragma once

#include <stdbool.h>
#include <sys/types.h>

struct child {
    char name[48];   /* for messages, such as "local rank 3" */
    bool auxiliary;  /* it only serves the others, and lasts until they have exited */
    bool vital;      /* they need it while they stop, so it ignores SIGTERM */
    bool expendable; /* the others go on if it is killed or exits with 1 */
    pid_t pid;       /* the supervisor's own */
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
    const void *user;

    double seconds_to_save; /* from a signal that tells the children to stop, to SIGKILL */
    bool *was_told_to_stop; /* set if this process got such a signal; may be NULL */

    /* The children pass signals on themselves. Otherwise their descendants get them from us, as
     * they would from a terminal: a shell would not pass them on. */
    bool children_forward;
};

/* Returns the status to exit with: 0, or that of the first child to fail, with 128 + the number
 * for a signal. Status 1 gives way to a later, other one, since it is how the survivors report a
 * failure elsewhere, and they can be quicker to exit than its cause. After a SIGINT
 * that ended the children, it dies of that signal instead, so that a calling script stops too. */
int supervise(const struct family *family);
