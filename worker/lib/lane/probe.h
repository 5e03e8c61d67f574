/* Measures the links by timing allreduces on a measuring epoch's lane, from the calling thread. */
#pragma once

#include "worker/lib/lane/lane.h"

/* The mesh must be running. On failure it has been stopped. */
enum status probe_links(struct mesh *mesh, struct lane *lane, struct interrupt interrupt,
                        Gs__Ready *figures, struct error *error);

/* One machine's buffer goes to the lane's servers and back, while the others send only headers. */
struct echo {
    uint32_t machine;
    void *buffer;
    uint64_t bytes;
};

/* Times an echo, after a short one to warm up. Every member of the lane calls it alike. */
enum status probe_echo(struct mesh *mesh, struct lane *lane, struct interrupt interrupt,
                       const struct echo *echo, double *seconds, struct error *error);
