/* Pieces of the scheduler's messages. */
#pragma once

#include "common/base/util.h"

/* What does not fit is cut off. */
PRINTF_LIKE(3) void phrase_append(char *text, size_t size, const char *format, ...);

/* Such as "1, 3", and after a dozen ranks ", ...". Zero it. */
struct rank_list {
    uint32_t count;
    uint32_t first;
    char text[128];
};

void rank_list_add(struct rank_list *list, uint32_t rank);
