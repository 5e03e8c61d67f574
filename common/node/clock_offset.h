/* How far the scheduler's clock is ahead of this node's, from round trips to it. */
#pragma once

enum {
    CLOCK_CHECK_REPEATS = 7 /* with each heartbeat, since the first trip wakes sleeping threads */
};

/* Zero it. */
struct clock_offset {
    double seconds;
    double error;       /* the most that it was off by when it was measured */
    double measured_at; /* 0 until then */
};

/* Takes in one round trip, if that says more than the earlier ones still do. */
void clock_offset_refine(struct clock_offset *offset, double asked_at, double answered_at,
                         double now);

/* With what the clocks may have drifted apart by then. */
double clock_offset_error(const struct clock_offset *offset, double time);
