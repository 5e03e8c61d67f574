#include "common/base/fifo.h"

#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

static bool grow(struct fifo *fifo)
{
    size_t capacity = fifo->capacity ? 2 * fifo->capacity : 16;
    char *items = malloc(capacity * fifo->item_size);
    if (!items)
        return false;
    for (size_t i = 0; i < fifo->count; i++)
        memcpy(items + i * fifo->item_size, fifo_at(fifo, i), fifo->item_size);
    free(fifo->items);
    fifo->items = items;
    fifo->capacity = capacity;
    fifo->first = 0;
    return true;
}

void *fifo_push(struct fifo *fifo)
{
    if (fifo->count == fifo->capacity && !grow(fifo))
        return NULL;
    return fifo_at(fifo, fifo->count++);
}

void fifo_free(struct fifo *fifo)
{
    free(fifo->items);
    *fifo = (struct fifo){.item_size = fifo->item_size};
}
