/* What gradsum plan answers. */
#pragma once

#include "common/settings/settings.h"
#include "deploy/cli/plan/predict.h"

/* More spare servers are not worth having if they cannot shorten the time by this much. */
#define WORTHWHILE_GAIN 0.05

struct plan {
    struct scenario scenario;
    uint32_t servers; /* as asked for, or else those worth having */
    uint32_t servers_worth_having;
    double ring_seconds;
    double seconds[MAX_MACHINES + 1]; /* by spare servers, up to one for each worker */
};

void plan_print_text(const struct plan *plan);
void plan_print_json(const struct plan *plan);
