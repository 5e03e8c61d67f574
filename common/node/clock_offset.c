#include "common/node/clock_offset.h"

#include <math.h>
#include <stdbool.h>

/* What two common quartz clocks can differ by. */
static const double drift = 100e-6;

/* In seconds: longer than any host has been up. */
static const double oldest_clock = 1e10;

double clock_offset_error(const struct clock_offset *offset, double time)
{
    if (offset->measured_at == 0)
        return INFINITY;
    return offset->error + drift * fabs(time - offset->measured_at);
}

void clock_offset_refine(struct clock_offset *offset, double asked_at, double answered_at,
                         double now)
{
    double error = (now - asked_at) / 2;
    bool is_possible = asked_at >= 0 && error >= 0 && fabs(answered_at) < oldest_clock;
    if (is_possible && error < clock_offset_error(offset, now))
        *offset = (struct clock_offset){answered_at - (asked_at + error), error, now};
}
