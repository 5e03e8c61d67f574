/* An allreduce library for host memory, as a module: mpi.so or gloo.so. A process loads one, and
 * makes one call to it at a time. */
#pragma once

#include "common/base/status.h"

/* The most bytes in one allreduce. */
#define RING_PIECE_BYTES (64 * MIB)

struct ring_members {
    int rank, size;
    const char *address; /* this rank's, for a library that cannot choose one */
    double timeout;      /* seconds */

    /* `all` gets each rank's `size` bytes. */
    enum status (*gather)(void *owner, const void *own, void *all, size_t size,
                          struct error *error);
    void *owner;

    /* Sums two arrays of the 16-bit type in use, which neither library can add as fast. NULL if
     * the elements are floats. */
    void (*add_halves)(void *output, const void *a, const void *b, size_t count);
};

struct ring_library {
    /* Only for a library with a launcher of its own. Gives this process's place among those that it
     * started, and replaces `card` by that of the first. */
    enum status (*introduce)(int *rank, int *size, void *card, int card_size, struct error *error);

    enum status (*connect)(const struct ring_members *members, struct error *error);

    /* Sums in place. If a rank is lost it may never return. */
    enum status (*allreduce)(void *elements, size_t count, struct error *error);
};
