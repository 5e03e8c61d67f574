/* CUDA events of one GPU, kept for reuse so that the steady state creates none. Any thread may
 * call; to take one, that GPU must be its current device. */
#pragma once

#include <cuda_runtime.h>
#include <pthread.h>

#include "common/base/status.h"

struct ticket {
    cudaEvent_t event;
    struct ticket *next_free, *next_made;
};

/* Starts with its mutex initialised, and the rest zero. */
struct tickets {
    pthread_mutex_t mutex;
    struct ticket *free, *made;
};

/* A ticket for the present end of `stream`. */
enum status tickets_take(struct tickets *tickets, cudaStream_t stream, struct ticket **taken,
                         struct error *error);
void tickets_return(struct tickets *tickets, struct ticket *ticket);

/* Also those that were never returned. */
void tickets_destroy(struct tickets *tickets);
