#include "worker/lib/intake/watchdog.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

static const double warn_after = 60;

void watchdog_wake(struct watchdog *watchdog)
{
    timer_arm(&watchdog->timer, fmin(watchdog->timeout / 4, OVERSLEPT_SECONDS / 2));
}

static void check(struct timer *timer)
{
    struct watchdog *watchdog = CONTAINER_OF(timer, struct watchdog, timer);
    char what[512];
    struct progress progress;
    if (!intake_describe_oldest(watchdog->intake, &progress, what, sizeof what))
        return;
    if (memcmp(&progress, &watchdog->seen, sizeof progress) != 0) {
        watchdog->seen = progress;
        watchdog->warned = false;
        watchdog->patience = countdown_start(watchdog->timeout);
    }

    const char *self = roster_own_label(watchdog->mesh->roster);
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

enum status watchdog_open(struct watchdog *watchdog, struct intake *intake, const struct mesh *mesh,
                          double timeout, struct error *error)
{
    *watchdog = (struct watchdog){
        .intake = intake, .mesh = mesh, .timeout = timeout, .seen.order = ORDER_COUNT};
    return timer_open(&watchdog->timer, mesh->loops[0], check, error);
}

void watchdog_close(struct watchdog *watchdog)
{
    timer_close(&watchdog->timer);
}
