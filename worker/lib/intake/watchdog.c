#include "worker/lib/intake/watchdog.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

static const double warn_after = 60;

void watchdog_wake(struct watchdog *watchdog)
{
    timer_arm(&watchdog->timer, fmin(watchdog->timeout / 4, OVERSLEPT_SECONDS / 2));
}

static void check(struct task *task)
{
    struct watchdog *watchdog = CONTAINER_OF(task, struct watchdog, timer.expired);
    char what[REQUEST_TEXT_SIZE];
    struct progress progress;
    if (!intake_describe_oldest(watchdog->intake, &progress, what, sizeof what))
        return;
    double timeout = watchdog->intake->group->stall_timeout;
    if (!watchdog->has_seen || timeout != watchdog->timeout ||
        memcmp(&progress, &watchdog->seen, sizeof progress) != 0) {
        watchdog->timeout = timeout;
        watchdog->has_seen = true;
        watchdog->seen = progress;
        watchdog->warned = false;
        watchdog->patience = countdown_start(watchdog->timeout);
    }

    const char *self = roster_own_label(watchdog->intake->group->roster);
    bool is_over = countdown_is_over(&watchdog->patience);
    double waited = watchdog->timeout - watchdog->patience.left;
    char complaint[LABEL_SIZE + sizeof what + 128];
    if (is_over) {
        snprintf(complaint, sizeof complaint,
                 "%s gave up after %g s (GRADSUM_STALL_TIMEOUT) waiting for %s", self,
                 watchdog->timeout, what);
        intake_report_stall(watchdog->intake, complaint, true);
    } else if (waited >= fmin(warn_after, watchdog->timeout / 2) && !watchdog->warned) {
        watchdog->warned = true;
        snprintf(complaint, sizeof complaint, "%s is still waiting after %.0f s for %s", self,
                 waited, what);
        log_warning("%s", complaint);
        intake_report_stall(watchdog->intake, complaint, false);
    }
    watchdog_wake(watchdog);
}

void watchdog_open(struct watchdog *watchdog, struct intake *intake)
{
    *watchdog = (struct watchdog){{intake->group->loop, .expired.run = check},
                                  intake,
                                  .timeout = intake->group->stall_timeout};
}

void watchdog_close(struct watchdog *watchdog)
{
    timer_cancel(&watchdog->timer);
}
