#include "scheduler/epoch/epochs.h"

#include <math.h>
#include <stdlib.h>

#include "proto/frame.h"

void epochs_free(struct epochs *epochs)
{
    links_free(&epochs->links);
    roster_free(epochs->roster);
}

/* A machine that has lost its last server or peer keeps its lanes, and serves them itself. */
static bool has_lanes(const struct membership *membership)
{
    return membership->settings->machine_count > 1 || membership->servers_ever > 0;
}

static struct layout layout_of(const struct links *links, const struct membership *membership)
{
    struct layout layout = membership_layout(membership);
    struct cluster cluster = links_cluster(links);
    layout.reducer_count = has_lanes(membership) ? shares_count(&cluster, links->weights) : 0;
    return layout;
}

/* Ranks cut their tensors by it, and make their buffers for it. It leaves room for the slowest
 * machine to become as fast as the fastest. Fast links are measured again with the lanes that they
 * will have. */
static void settle_geometry(struct epochs *epochs, const struct layout *layout,
                            const Gs__Geometry *wishes)
{
    const struct links *links = &epochs->links;
    struct cluster cluster = links_cluster(links);
    double fastest = links_fastest_machine(links);
    struct measurement measurement = {
        fmin(epochs->pace / (double)cluster_slowest_machine(&cluster), 1) * fastest,
        epochs->round_trip};
    uint64_t measured_lanes = epochs->geometry.lanes_per_order;
    Gs__Geometry wished = *wishes;
    if (measured_lanes > 1)
        wished.lanes_per_order = measured_lanes;
    gs__geometry__init(&epochs->geometry);
    geometry_choose(layout, &wished, epochs->has_measured ? &measurement : NULL, &epochs->geometry);

    bool needs_rates = layout->reducer_count > 0 && !(links->is_one_host && wishes->window_bytes);
    epochs->has_measured &= epochs->geometry.lanes_per_order == measured_lanes;
    epochs->has_geometry = epochs->has_measured || !needs_rates;
    if (epochs->has_geometry && layout->reducer_count > 0)
        geometry_log(&epochs->geometry, epochs->has_measured ? epochs->pace : 0,
                     epochs->round_trip);
}

static void fill_nodes(const struct epochs *epochs, const struct membership *membership,
                       uint64_t chunk_bytes, Gs__Node **nodes)
{
    const struct links *links = &epochs->links;
    struct cluster cluster = links_cluster(links);
    double bound = shares_bound(&cluster);
    for (uint32_t seat = 0; seat < membership_size(membership); seat++) {
        const Gs__Join *join = membership->nodes[seat]->join;
        const struct link *link = membership->nodes[seat]->link;
        Gs__Node *node = nodes[seat] = join->node;
        node->colocated = join->is_server ? membership_colocated(membership, join) : 0;
        node->memory_group = membership_memory_group(membership, seat);
        node->rate = join->is_server == !link->machine && has_lanes(membership)
                         ? divide_up(links->planned_rates[link->index],
                                     link->machine ? 1 : link->server_count)
                         : 0;
        node->link_rate = epochs->has_measured ? link->rate : 0;
        uint64_t part =
            (uint64_t)((double)chunk_bytes * shares_chunk_part(&cluster, bound, link->index));
        node->chunk_bytes = (uint32_t)max_u64(round_up(part, FRAME_ALIGNMENT), MIN_CHUNK_BYTES);
    }
}

static void log_shares(struct epochs *epochs)
{
    const struct roster *roster = epochs->roster;
    uint64_t of_servers = roster->total_weight;
    for (uint32_t i = 0; i < roster->machine_count; i++)
        of_servers -= roster->reducers[i].weight;
    if (roster->node_count > roster_worker_count(roster))
        log_info("the servers sum %.1f%% of each tensor, and the workers the rest",
                 100 * (double)of_servers / (double)roster->total_weight);
    char limit[LIMIT_SIZE];
    links_describe_limit(&epochs->links, limit);
    if (limit[0] && strcmp(limit, epochs->limit) != 0)
        log_line(links_are_uneven(&epochs->links) ? LOG_WARNING : LOG_INFO, "%s", limit);
    memcpy(epochs->limit, limit, LIMIT_SIZE);
}

static enum status fill_roster(struct epochs *epochs, const struct membership *membership,
                               Gs__Roster *roster, struct error *error)
{
    struct links *links = &epochs->links;
    if (!roster->nodes)
        return FAIL_MEMORY(error, "the roster");
    survey_cancel(&epochs->survey);
    TRY(links_seat(links, membership, error));
    epochs->pace = 1 / links_plan(links);
    memcpy(links->weights, links->trial_weights, links->count * sizeof *links->weights);

    struct layout layout = layout_of(links, membership);
    bool is_news = !epochs->has_geometry || roster->news[0];
    if (!epochs->has_geometry)
        settle_geometry(epochs, &layout, &membership->wishes);
    Gs__Geometry in_use = epochs->geometry;
    if (epochs->has_measured && !links->is_one_host)
        geometry_narrow(&layout, &membership->wishes,
                        &(struct measurement){epochs->pace, epochs->round_trip}, &in_use);
    fill_nodes(epochs, membership, in_use.chunk_bytes, roster->nodes);
    roster->window_bytes = in_use.window_bytes;
    roster->measures = !epochs->has_geometry;
    roster->epoch = ++epochs->number;
    epochs->ready_count = 0;

    roster_free(epochs->roster);
    epochs->roster = NULL;
    TRY(roster_read(roster, roster->nodes[0]->id, &epochs->roster, error));
    if (is_news && roster_has_lanes(epochs->roster))
        log_shares(epochs);
    return STATUS_OK;
}

enum status epochs_begin(struct epochs *epochs, const struct membership *membership,
                         Gs__Roster roster, struct error *error)
{
    roster.job = epochs->job;
    roster.ticket = epochs->ticket;
    roster.round_trip = epochs->round_trip;
    roster.generation = epochs->generation;
    roster.machine_count = membership->machine_count;
    roster.local_size = membership->local_size;
    roster.geometry = &epochs->geometry;
    roster.n_nodes = membership_size(membership);
    roster.nodes = calloc(roster.n_nodes, sizeof *roster.nodes);

    enum status status = fill_roster(epochs, membership, &roster, error);
    if (status == STATUS_OK)
        membership_send_to_all(membership, ENVELOPE(ROSTER, roster, &roster));
    free(roster.nodes);
    return status;
}

bool epochs_note_ready(struct epochs *epochs, const struct membership *membership,
                       struct peer *peer, const Gs__Ready *ready)
{
    if (ready->epoch != epochs->number || peer->ready_in == epochs->number)
        return false;
    peer->ready_in = epochs->number;
    peer->paces[0] = peer->paces[1] = 0;
    /* Floods miss a far node, since near ones have filled a link before it has connected. */
    if (!epochs->has_geometry)
        epochs->round_trip = fmin(fmax(epochs->round_trip, ready->round_trip), 1);
    if (++epochs->ready_count < membership->peer_count)
        return false;
    if (epochs->has_geometry)
        session_send(&membership->nodes[0]->session, EMPTY_ENVELOPE(RESUMED, resumed));
    epochs->has_worked |= epochs->has_geometry;
    return true;
}
