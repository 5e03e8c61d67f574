/* What baseline.so offers to baseline.c. The calls are those of baseline.h. */
#pragma once

#include "common/base/thread.h"
#include "proto/types.h"

struct ring;

struct ring_members {
    int rank, size;
    struct interrupt interrupt; /* ends every wait */

    /* Every rank's bytes become those of rank 0. It is called with the interrupt's owner. */
    enum status (*share)(void *owner, void *bytes, size_t size, struct error *error);
};

struct baseline_module {
    /* Sets `ring` even if it fails, unless memory ran out. */
    enum status (*open)(const struct ring_members *members, struct ring **ring,
                        struct error *error);
    enum status (*narrow)(struct ring *ring, enum dtype type, uint64_t count, struct error *error);
    enum status (*start)(struct ring *ring, void *buffer, uint64_t count, enum dtype dtype,
                         void *stream, struct error *error);
    enum status (*finish)(struct ring *ring, struct error *error);
    void (*close)(struct ring *ring);
};
