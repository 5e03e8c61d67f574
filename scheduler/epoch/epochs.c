#include "scheduler/epoch/epochs.h"

#include <math.h>
#include <stdlib.h>

#include "scheduler/epoch/shares.h"

/* Ranks cut their tensors by it, and keep chunks from one epoch to the next. */
static void settle_geometry(struct epochs *epochs, const struct membership *membership,
                            const uint64_t *weights)
{
    if (epochs->has_geometry)
        return;
    struct layout layout = membership_layout(membership, weights);
    gs__geometry__init(&epochs->geometry);
    epochs->has_geometry =
        epochs->has_worked || !geometry_needs_measuring(&layout, &membership->wishes);
    if (epochs->has_geometry)
        geometry_choose(&layout, &membership->wishes,
                        epochs->has_worked ? &epochs->measurement : NULL, &epochs->geometry);
    else
        geometry_for_measuring(&layout, &epochs->geometry);
    epochs->measurement = (struct measurement){.bytes_per_second = INFINITY};
}

static void log_shares(const Gs__Roster *roster)
{
    uint64_t sums[2] = {0};
    for (size_t i = 0; i < roster->n_weights; i++)
        sums[i >= roster->machine_count] += roster->weights[i];
    if (roster->n_weights > roster->machine_count)
        log_info("the servers sum %.1f%% of each tensor, and the workers the rest",
                 100 * (double)sums[1] / (double)(sums[0] + sums[1]));
}

static enum status fill_roster(struct epochs *epochs, const struct membership *membership,
                               Gs__Roster *roster, struct error *error)
{
    if (!roster->nodes || !roster->weights)
        return FAIL_MEMORY(error, "the roster");
    TRY(shares_assign(membership, roster->weights, error));
    if (epochs->number == 0 || roster->news[0])
        log_shares(roster);
    for (size_t i = 0; i < roster->n_nodes; i++) {
        const Gs__Join *join = membership->nodes[i]->join;
        roster->nodes[i] = join->node;
        roster->nodes[i]->colocated = join->is_server ? membership_colocated(membership, join) : 0;
        roster->nodes[i]->memory_group = membership_memory_group(membership, (uint32_t)i);
    }
    settle_geometry(epochs, membership, roster->weights);
    roster->measures = !epochs->has_geometry;
    epochs->ready_count = 0;
    roster->epoch = ++epochs->number;
    return STATUS_OK;
}

enum status epochs_begin(struct epochs *epochs, const struct membership *membership,
                         const char *news, double outage, struct error *error)
{
    Gs__Roster roster = GS__ROSTER__INIT;
    roster.job = membership->nodes[0]->join->node->id;
    roster.machine_count = membership->machine_count;
    roster.local_size = membership->local_size;
    roster.geometry = &epochs->geometry;
    roster.news = (char *)news;
    roster.outage = outage;
    roster.n_nodes = membership_size(membership);
    roster.nodes = calloc(roster.n_nodes, sizeof *roster.nodes);
    roster.n_weights = membership->machine_count + membership->server_count;
    roster.weights = calloc(roster.n_weights, sizeof *roster.weights);

    enum status status = fill_roster(epochs, membership, &roster, error);
    if (status == STATUS_OK)
        membership_send_to_all(membership, ENVELOPE(ROSTER, roster, &roster));
    free(roster.nodes);
    free(roster.weights);
    return status;
}

bool epochs_note_ready(struct epochs *epochs, const struct membership *membership,
                       struct peer *peer, const Gs__Ready *ready)
{
    if (ready->epoch != epochs->number || peer->ready_in == epochs->number)
        return false;
    peer->ready_in = epochs->number;
    if (ready->bytes_per_second > 0) {
        struct measurement *measurement = &epochs->measurement;
        measurement->bytes_per_second =
            fmin(measurement->bytes_per_second, ready->bytes_per_second);
        measurement->round_trip = fmax(measurement->round_trip, ready->round_trip);
    }
    if (++epochs->ready_count < membership->peer_count)
        return false;
    if (epochs->has_geometry)
        session_send(&membership->nodes[0]->session, EMPTY_ENVELOPE(RESUMED, resumed));
    epochs->has_worked = true;
    return !epochs->has_geometry;
}
