#include "common/base/clock.h"

#include <math.h>

/* Far enough to mean "never", and near enough to fit every system call. */
static const double longest_seconds = 2e9;
static const double longest_ms = 2e9;

double clock_now(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

struct timespec clock_timespec(double seconds)
{
    double whole = 0;
    double fraction = modf(fmin(fmax(seconds, 0), longest_seconds), &whole);
    return (struct timespec){.tv_sec = (time_t)whole, .tv_nsec = (long)(fraction * 1e9)};
}

int clock_ms_until(double deadline)
{
    return (int)ceil(fmin(fmax((deadline - clock_now()) * 1e3, 0), longest_ms));
}

struct countdown countdown_start(double seconds)
{
    return (struct countdown){seconds, clock_now()};
}

bool countdown_is_over(struct countdown *countdown)
{
    double now = clock_now();
    if (now - countdown->checked_at <= OVERSLEPT_SECONDS)
        countdown->left -= now - countdown->checked_at;
    countdown->checked_at = now;
    return countdown->left < 0;
}
