/* The job's rosters. The first only measures the links, unless the window is set; the next fixes
 * the geometry for good; and another follows whenever a server comes or goes, or a connection
 * breaks. */
#pragma once

#include "scheduler/membership.h"

struct epochs {
    uint32_t number;   /* of the latest; 0 until the job has assembled */
    bool has_geometry; /* the one that carries tensors; until then `geometry` is for measuring */
    Gs__Geometry geometry;
    struct measurement measurement;
    uint32_t ready_count;
    bool has_worked; /* every node has been ready in some epoch */
};

/* Starts an epoch, and sends its roster. `news` and `outage` are as in that. */
enum status epochs_begin(struct epochs *epochs, const struct membership *membership,
                         const char *news, double outage, struct error *error);

/* True when this was the last node to finish measuring, so that the next epoch is due. */
bool epochs_note_ready(struct epochs *epochs, const struct membership *membership,
                       struct peer *peer, const Gs__Ready *ready);
