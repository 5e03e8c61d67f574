#include "worker/cuda/stage/device/mirrors.h"

#include <stdlib.h>

#include "worker/cuda/gpu.h"

static struct mirror *take_free(struct mirrors *mirrors, uint64_t capacity)
{
    pthread_mutex_lock(&mirrors->mutex);
    struct mirror **link = &mirrors->free;
    while (*link && (*link)->capacity != capacity)
        link = &(*link)->next_free;
    struct mirror *mirror = *link;
    if (mirror)
        *link = mirror->next_free;
    pthread_mutex_unlock(&mirrors->mutex);
    return mirror;
}

enum status mirrors_take(struct mirrors *mirrors, const void *buffer, uint64_t bytes,
                         struct mirror **taken, struct error *error)
{
    if (!buffer || bytes == 0)
        return STATUS_OK;
    uint64_t capacity = 4 * KIB;
    while (capacity < bytes)
        capacity *= 2;
    struct mirror *mirror = take_free(mirrors, capacity);
    if (!mirror && !(mirror = calloc(1, sizeof *mirror)))
        return FAIL_MEMORY(error, "a message");
    if (!mirror->host &&
        GPU_CHECK(cudaHostAlloc((void **)&mirror->host, capacity, 0), error) != STATUS_OK) {
        free(mirror);
        error_prefix(error, "cannot get %.1f MiB of pinned host memory for a message: ",
                     (double)capacity / MIB);
        return error->status;
    }
    *mirror = (struct mirror){mirror->host, (void *)buffer, bytes, .capacity = capacity};
    *taken = mirror;
    return STATUS_OK;
}

void mirrors_return(struct mirrors *mirrors, struct mirror *mirror)
{
    if (!mirror)
        return;
    pthread_mutex_lock(&mirrors->mutex);
    mirror->next_free = mirrors->free;
    mirrors->free = mirror;
    pthread_mutex_unlock(&mirrors->mutex);
}

void mirrors_destroy(struct mirrors *mirrors)
{
    for (struct mirror *mirror = mirrors->free, *next; mirror; mirror = next) {
        next = mirror->next_free;
        cudaFreeHost(mirror->host);
        free(mirror);
    }
}
