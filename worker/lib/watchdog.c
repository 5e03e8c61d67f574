#include "worker/lib/watchdog.h"

#include <math.h>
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
    if (is_over) {
        FAULT(watchdog->mesh->faults, STATUS_TIMEOUT,
              "%s gave up after %g s (GRADSUM_STALL_TIMEOUT) waiting for %s; has every rank "
              "submitted it?",
              self, watchdog->timeout, what);
    } else if (waited >= warn_after && !watchdog->warned) {
        watchdog->warned = true;
        log_warning("%s is still waiting after %.0f s for %s; has every rank submitted it?", self,
                    waited, what);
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
