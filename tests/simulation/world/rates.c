#include "tests/simulation/world/rates.h"

#include "scheduler/life_cycle.h"
#include "tests/simulation/world/events.h"

double any_rate(void)
{
    return 1e5 * any_magnitude(2, 256);
}

void rates_shuffle(struct scheduler *scheduler)
{
    const struct links *links = &scheduler->epochs.links;
    struct error error;
    if (scheduler->phase != PHASE_RUNNING)
        return;
    for (uint32_t i = 0; i < links->count; i++)
        links->seated[i]->rate = one_in(2) ? any_rate() : links->seated[i]->rate;
    MUST(scheduler_begin_epoch(scheduler, "the rates have changed", 0, &error));
}

void rates_fall_behind(struct scheduler *scheduler)
{
    scheduler->watch.low_pace = (double)MAX_RATE;
}
