/* The job's rosters. The first only measures the links, unless the window is set; the next fixes
 * the geometry for good; and another follows whenever a server comes or goes. */
#pragma once

#include "scheduler/membership.h"

struct epochs {
    uint32_t number;       /* of the latest; 0 until the job has assembled */
    Gs__Geometry geometry; /* with no lanes per order while the links are being measured */
    struct measurement measurement;
    uint32_t ready_count;
};

/* Starts an epoch, and gives its packed roster. `news` says why, if the servers have changed. */
enum status epochs_begin(struct epochs *epochs, const struct membership *membership,
                         const char *news, struct packed *packed, struct error *error);

/* True when this was the last node to finish measuring, so that the next epoch is due. */
bool epochs_note_ready(struct epochs *epochs, const struct membership *membership,
                       struct peer *peer, const Gs__Ready *ready);
