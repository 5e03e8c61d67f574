#include "scheduler/rates/survey.h"

#include <math.h>

enum {
    /* A survey takes this many turns at most, and a job needs this many connections for each node.
     */
    MOST_TURNS = 10,
    USUAL_SOURCES = 8,
};

/* A link that takes this part of what its sources can send may be able to take more. */
static const double sources_limit = 0.6;

/* Servers that stand by are measured before they are given a seat. */
static bool is_target(const struct peer *peer, const struct link *link)
{
    return peer->link == link && (!peer->stands_by || peer->standby.awaits_gauge);
}

static struct peer *next_peer(const struct membership *membership, const struct peer *peer)
{
    struct peer *next = peer ? peer->older : membership->newest;
    return next || (peer && peer->stands_by) ? next : membership->standing_by;
}

/* Spread over the other machines, since neighbours are measured at the same time. */
static uint32_t source_at(const struct survey *survey, const struct link *link, uint32_t index)
{
    uint32_t count = survey->membership->machine_count - (link->machine > 0);
    uint32_t machine = (link->gauge.number + index * count / link->gauge.source_count) % count;
    return link->machine && machine + 1 >= link->machine ? machine + 1 : machine;
}

/* A process floods the servers on the link, and its own counterpart among the workers. */
static void tell_sources(const struct survey *survey, const struct link *link, bool floods)
{
    const struct membership *membership = survey->membership;
    Gs__Node *targets[MAX_GAUGE_TARGETS];
    Gs__Gauge message = GS__GAUGE__INIT;
    message.number = link->gauge.number;
    message.round_trip = survey->round_trip;
    message.targets = targets;
    message.n_targets = floods && link->machine;
    for (struct peer *peer = NULL; floods && (peer = next_peer(membership, peer));) {
        if (peer->join->is_server && peer->metered_in == link->gauge.number)
            targets[message.n_targets++] = peer->join->node;
    }
    for (uint32_t i = 0; i < link->gauge.source_count * membership->local_size; i++) {
        uint32_t local_rank = i % membership->local_size;
        uint32_t machine = source_at(survey, link, i / membership->local_size);
        if (link->machine)
            targets[0] =
                membership->nodes[(link->machine - 1) * membership->local_size + local_rank]
                    ->join->node;
        session_send(&membership->nodes[machine * membership->local_size + local_rank]->session,
                     ENVELOPE(GAUGE, gauge, &message));
    }
}

/* With no sharers, it stops the meters that have yet to read. */
static void tell_targets(const struct survey *survey, const struct link *link, uint32_t sharers)
{
    Gs__Gauge message = GS__GAUGE__INIT;
    message.number = link->gauge.number;
    message.sharers = sharers;
    message.round_trip = survey->round_trip;
    for (struct peer *peer = NULL; (peer = next_peer(survey->membership, peer));) {
        if (peer->metered_in == message.number)
            session_send(&peer->session, ENVELOPE(GAUGE, gauge, &message));
    }
}

static void open_gauge(struct survey *survey, struct link *link, double now)
{
    const struct membership *membership = survey->membership;
    struct gauge *gauge = &link->gauge;
    uint32_t others = membership->machine_count - (link->machine > 0), servers = 0;
    *gauge = (struct gauge){
        .stage = GAUGE_OPEN,
        .uses_all_machines = gauge->uses_all_machines,
        .number = ++survey->number,
        .source_count =
            gauge->uses_all_machines ? others : (uint32_t)min_u64(others, USUAL_SOURCES),
        .earlier_reading = gauge->earlier_reading,
        .opened_at = now,
    };
    survey->waiting_count--;
    survey->open_count++;
    for (struct peer *peer = NULL; (peer = next_peer(membership, peer));) {
        if (!is_target(peer, link) || (servers += peer->join->is_server) >= MAX_GAUGE_TARGETS)
            continue;
        peer->metered_in = gauge->number;
        gauge->awaited_count++;
    }
    tell_targets(survey, link, gauge->awaited_count);
    tell_sources(survey, link, true);
}

static void close_gauge(struct survey *survey, struct link *link, double now)
{
    tell_sources(survey, link, false);
    tell_targets(survey, link, 0);
    log_debug("measured a link at %s, with a round trip of %.0f us, in %.3f s",
              describe_rate(link->gauge.reading).text, link->gauge.round_trip * 1e6,
              now - link->gauge.opened_at);
    link->gauge.stage = GAUGE_READ;
    link->gauged_at = now;
    link->gauge_seconds = now - link->gauge.opened_at;
    if (link->gauge.earlier_reading > 0)
        link->gauge.reading = fmin(link->gauge.reading, link->gauge.earlier_reading);
    survey->open_count--;
}

static double best_guess(const struct link *link)
{
    return link->gauge.stage == GAUGE_READ ? link->gauge.reading : link->rate;
}

/* Once all are read, a link that its few sources may have held back is read again with all. */
static void widen(struct survey *survey, struct link *link)
{
    struct gauge *gauge = &link->gauge;
    double sources = 0;
    if (gauge->stage != GAUGE_READ || survey->links->is_one_host ||
        gauge->source_count + (link->machine > 0) == survey->membership->machine_count)
        return;
    for (uint32_t i = 0; i < gauge->source_count; i++)
        sources += best_guess(survey->links->seated[source_at(survey, link, i)]);
    if (gauge->reading <= sources_limit * sources)
        return;
    gauge->stage = GAUGE_WAITING;
    gauge->uses_all_machines = true;
    gauge->earlier_reading = 0;
    survey->waiting_count++;
}

void survey_add(struct survey *survey, struct link *link)
{
    if (link->gauge.stage != GAUGE_IDLE ||
        (link->machine && survey->membership->machine_count == 1))
        return;
    link->gauge = (struct gauge){.stage = GAUGE_WAITING};
    survey->waiting_count++;
}

void survey_confirm(struct survey *survey, struct link *link)
{
    link->gauge.stage = GAUGE_WAITING;
    link->gauge.earlier_reading = link->gauge.reading;
    survey->waiting_count++;
}

void survey_advance(struct survey *survey, double patience, double now)
{
    const struct links *links = survey->links;
    for (struct link *link = links->newest; survey->open_count > 0 && link; link = link->older) {
        if (link->gauge.stage == GAUGE_OPEN && now - link->gauge.opened_at > patience) {
            link->gauge.reading = 0;
            close_gauge(survey, link, now);
        }
    }
    for (struct link *link = links->newest; survey_is_idle(survey) && link; link = link->older)
        widen(survey, link);
    for (struct link *link = links->newest; survey->waiting_count > 0 && link; link = link->older) {
        uint64_t usual = divide_up(links->count, MOST_TURNS) * (1 + survey->haste);
        uint64_t most = link->gauge.uses_all_machines ? 1 : usual;
        if (link->gauge.stage == GAUGE_WAITING && survey->open_count < most)
            open_gauge(survey, link, now);
    }
}

void survey_hear(struct survey *survey, struct peer *peer, const Gs__Reading *reading, double now)
{
    struct link *link = peer->link;
    if (!link || link->gauge.stage != GAUGE_OPEN || reading->number != link->gauge.number ||
        peer->metered_in != reading->number)
        return;
    peer->metered_in = 0;
    link->gauge.reading = fmin(link->gauge.reading + fmax(reading->bytes_per_second, 0), MAX_RATE);
    link->gauge.round_trip = fmin(fmax(link->gauge.round_trip, reading->round_trip), 1);
    if (--link->gauge.awaited_count == 0)
        close_gauge(survey, link, now);
}

void survey_cancel(struct survey *survey)
{
    for (struct link *link = survey->links->newest; link; link = link->older)
        link->gauge.stage = GAUGE_IDLE;
    survey->waiting_count = survey->open_count = survey->haste = 0;
}
