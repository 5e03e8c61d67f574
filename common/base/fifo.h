/* A first-in, first-out queue of fixed-size items that grows as needed. Growing moves the items, so
 * a pointer to one lasts until the next push. For one thread at a time. */
#pragma once

#include <stddef.h>

struct fifo {
    size_t item_size;
    char *items;
    size_t capacity; /* 0 or a power of two */
    size_t first;
    size_t count;
};

#define FIFO_OF(type) ((struct fifo){.item_size = sizeof(type)})

/* Room for a new last item, or NULL when memory has run out. */
void *fifo_push(struct fifo *fifo);

void fifo_free(struct fifo *fifo);

static inline void *fifo_at(const struct fifo *fifo, size_t index)
{
    return fifo->items + ((fifo->first + index) & (fifo->capacity - 1)) * fifo->item_size;
}

/* The oldest item, or NULL. */
static inline void *fifo_front(const struct fifo *fifo)
{
    return fifo->count ? fifo_at(fifo, 0) : NULL;
}

static inline void fifo_pop(struct fifo *fifo)
{
    fifo->first++;
    fifo->count--;
}
