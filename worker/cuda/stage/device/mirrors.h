/* Pinned host memory that stands for GPU buffers in messages. Freeing it would wait for the whole
 * GPU, so blocks are kept: of each power of two, as many as were ever in use at once. */
#pragma once

#include <pthread.h>
#include <stdint.h>

#include "common/base/status.h"

struct mirror {
    char *host;
    void *buffer; /* on the GPU */
    uint64_t bytes, capacity;
    struct mirror *next_free;
};

/* Starts with its mutex initialised, and the rest zero. */
struct mirrors {
    pthread_mutex_t mutex;
    struct mirror *free;
};

/* On a caller's thread. It leaves `*taken` alone if there are no bytes to stand for. */
enum status mirrors_take(struct mirrors *mirrors, const void *buffer, uint64_t bytes,
                         struct mirror **taken, struct error *error);

/* On any thread, with no call to CUDA. `mirror` may be NULL. */
void mirrors_return(struct mirrors *mirrors, struct mirror *mirror);

/* Once all have been returned. */
void mirrors_destroy(struct mirrors *mirrors);
