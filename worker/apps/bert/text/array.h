/* Arrays that grow by doubling. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

/* Makes room for `count` items in the malloc'ed `items`, which may be NULL. False, with nothing
 * changed, when memory runs out. */
#define ARRAY_RESERVE(items, capacity, count) \
    ((count) <= (capacity) || array_grow(&(items), &(capacity), (count), sizeof *(items)))

bool array_grow(void *items_address, size_t *capacity, size_t count, size_t item_size);
