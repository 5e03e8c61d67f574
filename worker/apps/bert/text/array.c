#include "worker/apps/bert/text/array.h"

#include <stdlib.h>
#include <string.h>

#include "common/base/util.h"

bool array_grow(void *items_address, size_t *capacity, size_t count, size_t item_size)
{
    void *items;
    memcpy(&items, items_address, sizeof items);
    count = max_u64(count, 2 * *capacity);
    items = reallocarray(items, count, item_size);
    if (!items)
        return false;
    memcpy(items_address, &items, sizeof items);
    *capacity = count;
    return true;
}
