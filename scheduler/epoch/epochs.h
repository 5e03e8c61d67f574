/* The job's rosters. The first only measures the links; the next fixes the geometry for good; and
 * another follows whenever a node comes or goes, a connection breaks, or the shares change. */
#pragma once

#include "scheduler/rates/survey.h"

/* Set the survey's first two, and zero the rest. */
struct epochs {
    uint32_t number; /* of the latest; 0 until the job has assembled */
    uint32_t generation;
    uint64_t job, ticket; /* as in a roster */
    bool has_geometry;    /* the one that carries tensors; until then `geometry` is for measuring */
    Gs__Geometry geometry;
    struct roster *roster; /* the latest, as worker 0 has it */
    double pace;           /* the bytes a second that it was planned to sum */
    uint32_t ready_count;
    bool has_worked; /* the links have been measured, or every node has been ready for tensors */

    struct links links;
    struct survey survey;
    bool has_measured; /* with that geometry's lanes */
    double round_trip;
    char limit[LIMIT_SIZE]; /* as last logged */
};

void epochs_free(struct epochs *epochs);

/* Starts an epoch, and sends its roster. `roster` comes with its news, outage and quorum. */
enum status epochs_begin(struct epochs *epochs, const struct membership *membership,
                         Gs__Roster roster, struct error *error);

/* True when this was the last node to be ready. */
bool epochs_note_ready(struct epochs *epochs, const struct membership *membership,
                       struct peer *peer, const Gs__Ready *ready);
