/* Measures the links by timing allreduces on a measuring epoch's lane, from the calling thread. */
#pragma once

#include "worker/lib/lane/lane.h"

/* The mesh must be running. On failure it has been stopped. */
enum status probe_links(struct mesh *mesh, struct lane *lane, struct interrupt interrupt,
                        Gs__Ready *figures, struct error *error);
