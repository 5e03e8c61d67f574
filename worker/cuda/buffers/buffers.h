/* What buffers.so offers: device memory and a stream, for programs that have no other use for CUDA.
 * One thread calls, and the calls after open() are for the GPU that it chose. */
#pragma once

#include "common/base/status.h"

struct buffers_module {
    /* Makes GPU `local_rank`, modulo their number, the thread's current device. */
    enum status (*open)(int local_rank, void **stream, struct error *error);
    void (*close)(void *stream);

    enum status (*allocate)(size_t bytes, void **buffer, struct error *error);
    void (*free)(void *buffer);

    /* Enqueues a copy between any two kinds of memory. Memory from malloc() has been read or
     * written by the time that it returns. */
    enum status (*copy)(void *to, const void *from, size_t bytes, void *stream,
                        struct error *error);
    enum status (*synchronize)(void *stream, struct error *error);
};
