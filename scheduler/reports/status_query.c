#include "scheduler/reports/status_query.h"

#include <stdio.h>
#include <stdlib.h>

static const double seconds_to_answer = 2;

/* However many observers there are, and however eager. */
static const double shortest_period = 0.1;

static void ask_nodes(struct status_query *query)
{
    Gs__StatusQuery question = GS__STATUS_QUERY__INIT;
    question.number = query->number;
    membership_send_to_all(query->membership, ENVELOPE(STATUS_QUERY, status_query, &question));
}

static void tell_observers(const struct status_query *query, Gs__Overview *overview)
{
    struct packed packed = message_pack(ENVELOPE(OVERVIEW, overview, overview));
    for (uint32_t i = 0; packed.bytes && i < query->observer_count; i++)
        query->outbox.send(query->outbox.owner, query->observers[i], packed);
    free(packed.bytes);
}

static void fill_shares(const struct roster *roster, Gs__NodeStatus *statuses)
{
    for (const struct reducer *each = roster->reducers;
         each < roster->reducers + roster->reducer_count; each++)
        statuses[each->node].share = (double)each->weight / (double)roster->total_weight;
}

static void tell_with_nodes(const struct status_query *query, Gs__Overview *overview)
{
    Gs__Geometry geometry = query->epochs->geometry;
    const struct links *links = &query->epochs->links;
    char limit[LIMIT_SIZE];
    const struct link *limiting = links_describe_limit(links, limit);
    geometry.window_bytes = query->epochs->roster->window_bytes;
    geometry.chunk_bytes = query->epochs->roster->nodes[0].chunk_bytes;
    overview->geometry = &geometry;
    overview->limit = limit;
    overview->n_nodes = membership_size(query->membership);
    overview->nodes = calloc(overview->n_nodes, sizeof *overview->nodes);
    Gs__NodeStatus *statuses = calloc(overview->n_nodes, sizeof *statuses);
    if (overview->nodes && statuses) {
        for (size_t i = 0; i < overview->n_nodes; i++) {
            struct peer *peer = query->membership->nodes[i];
            gs__node_status__init(overview->nodes[i] = &statuses[i]);
            statuses[i].node = peer->join->node;
            statuses[i].link_rate = links->is_one_host ? 0 : peer->link->rate;
            statuses[i].limits = peer->link == limiting;
            if (peer->activity.status_query == query->number)
                statuses[i].activity = &peer->activity;
        }
        fill_shares(query->epochs->roster, statuses);
        tell_observers(query, overview);
    }
    free(statuses);
    free(overview->nodes);
    overview->geometry = NULL;
    overview->limit = NULL;
}

static void close_status_query(struct status_query *query, double now)
{
    const struct membership *membership = query->membership;
    char missing[MISSING_SIZE] = "";
    if (query->epochs->number == 0)
        membership_describe_missing(membership, missing);
    Gs__Overview overview = GS__OVERVIEW__INIT;
    overview.epoch = query->epochs->number;
    overview.machine_count = membership->machine_count;
    overview.local_size = membership->local_size;
    overview.server_count = membership->server_count;
    overview.age = now - query->job_started_at;
    overview.waiting_for = missing;
    Gs__Change changes[KEPT_CHANGES], *pointers[KEPT_CHANGES];
    overview.changes = pointers;
    overview.n_changes = min_u64(query->change_count, KEPT_CHANGES);
    for (size_t i = 0; i < overview.n_changes; i++) {
        struct change *change =
            &query->changes[(query->change_count - overview.n_changes + i) % KEPT_CHANGES];
        gs__change__init(pointers[i] = &changes[i]);
        changes[i].news = change->news;
        changes[i].age = change->since - query->job_started_at;
        changes[i].pause = change->pause;
    }
    if (query->epochs->has_geometry)
        tell_with_nodes(query, &overview);
    else
        tell_observers(query, &overview);
    query->is_open = false;
    query->observer_count = 0;
}

void status_query_tick(struct status_query *query, double now)
{
    if (!query->is_open && query->observer_count > 0 && now >= query->opened_at + shortest_period) {
        query->number++;
        query->is_open = true;
        query->opened_at = now;
        query->answer_count = 0;
        if (query->epochs->has_geometry)
            ask_nodes(query);
        else
            close_status_query(query, now);
    }
    if (query->is_open && (query->answer_count >= query->membership->peer_count ||
                           now > query->opened_at + seconds_to_answer))
        close_status_query(query, now);
}

void status_query_add_observer(struct status_query *query, uint64_t token, double now)
{
    if (query->observer_count < COUNT_OF(query->observers))
        query->observers[query->observer_count++] = token;
    if (query->epochs->roster || !query->epochs->has_geometry) /* or a deputy is yet to take over */
        status_query_tick(query, now);
}

void status_query_note(struct status_query *query, struct peer *peer, const Gs__Activity *answer,
                       double now)
{
    if (peer->stands_by || answer->status_query != query->number ||
        peer->activity.status_query == query->number)
        return;
    snprintf(peer->awaits, sizeof peer->awaits, "%s", answer->awaits);
    peer->activity = *answer;
    peer->activity.base = (ProtobufCMessage)PROTOBUF_C_MESSAGE_INIT(&gs__activity__descriptor);
    peer->activity.awaits = peer->awaits;
    query->answer_count++;
    status_query_tick(query, now);
}

void status_query_note_change(struct status_query *query, const char *news, double since)
{
    struct change *change = &query->changes[query->change_count++ % KEPT_CHANGES];
    *change = (struct change){.since = since};
    snprintf(change->news, sizeof change->news, "%s", news);
}

void status_query_note_resumed(struct status_query *query, double now)
{
    for (size_t i = 0; i < min_u64(query->change_count, KEPT_CHANGES); i++) {
        if (query->changes[i].pause == 0)
            query->changes[i].pause = now - query->changes[i].since;
    }
}
