#include "scheduler/epoch/epochs.h"

#include <math.h>
#include <stdlib.h>

#include "scheduler/epoch/shares.h"

/* Ranks cut their tensors by it, and keep chunks from one epoch to the next. */
static void settle_geometry(struct epochs *epochs, const struct membership *membership,
                            const uint64_t *weights, bool measured)
{
    if (epochs->geometry.lanes_per_order > 0)
        return;
    struct layout layout = membership_layout(membership, weights);
    gs__geometry__init(&epochs->geometry);
    geometry_choose(&layout, &membership->wishes, measured ? &epochs->measurement : NULL,
                    &epochs->geometry);
    epochs->measurement = (struct measurement){.bytes_per_second = INFINITY};
    epochs->ready_count = 0;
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
        roster->nodes[i] = membership->nodes[i]->join->node;
        roster->nodes[i]->memory_group = membership_memory_group(membership, (uint32_t)i);
    }
    settle_geometry(epochs, membership, roster->weights, epochs->number > 0 && !roster->news[0]);
    roster->epoch = ++epochs->number;
    return STATUS_OK;
}

enum status epochs_begin(struct epochs *epochs, const struct membership *membership,
                         const char *news, struct packed *packed, struct error *error)
{
    Gs__Roster roster = GS__ROSTER__INIT;
    roster.job = membership->nodes[0]->token;
    roster.machine_count = membership->machine_count;
    roster.local_size = membership->local_size;
    roster.geometry = &epochs->geometry;
    roster.news = (char *)news;
    roster.n_nodes = membership_size(membership);
    roster.nodes = calloc(roster.n_nodes, sizeof *roster.nodes);
    roster.n_weights = membership->machine_count + membership->server_count;
    roster.weights = calloc(roster.n_weights, sizeof *roster.weights);

    enum status status = fill_roster(epochs, membership, &roster, error);
    if (status == STATUS_OK && !(*packed = message_pack(ENVELOPE(ROSTER, roster, &roster))).bytes)
        status = FAIL_MEMORY(error, "the roster");
    free(roster.nodes);
    free(roster.weights);
    return status;
}

bool epochs_note_ready(struct epochs *epochs, const struct membership *membership,
                       struct peer *peer, const Gs__Ready *ready)
{
    if (epochs->geometry.lanes_per_order > 0 || ready->epoch != epochs->number ||
        peer->ready_in == epochs->number)
        return false;
    peer->ready_in = epochs->number;
    if (ready->bytes_per_second > 0) {
        struct measurement *measurement = &epochs->measurement;
        measurement->bytes_per_second =
            fmin(measurement->bytes_per_second, ready->bytes_per_second);
        measurement->round_trip = fmax(measurement->round_trip, ready->round_trip);
    }
    return ++epochs->ready_count == membership->peer_count;
}
