/* What tells the scheduler which nodes share a host, its cores or a link. */
#pragma once

#include "common/settings/settings.h"

struct place {
    char host[SETTING_TEXT_SIZE];
    char boot_id[SETTING_TEXT_SIZE];
    char network[2 * SETTING_TEXT_SIZE];
    uint32_t cpu_count;
};

void place_find(struct place *place);
