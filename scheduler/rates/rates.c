#include "scheduler/rates/rates.h"

#include <math.h>
#include <stdio.h>

#include "common/control/timing.h"
#include "scheduler/standby.h"
#include "scheduler/transport.h"

/* A job is behind if it moves at less than this part of its plan. If its links then turn out to be
 * as they were, that pace is excused, and only a clearly lower one counts. A passing cause must not
 * hide a lasting one, so the first excuse is short, and each lasts longer than the one before. */
static const double behind = 0.87, further_behind = 0.75;
static const double shortest_excuse = 2, excuse_growth = 3, longest_excuse = 300;

/* On a long path, TCP takes many round trips to reach its rate, and a survey takes more. */
static const double round_trips_behind = 40, round_trips_of_excuse = 400;

/* A reading counts if it differs by this factor, and a lower one only if it explains the pace. */
static const double least_change = 1.07, explains = 1.3;

/* New shares must gain this much, or the job's rate must have changed so much that the window
 * should follow. */
static const double least_gain = 1.03, window_change = 2;

/* A link that has been faster is read again every 2 s, and later less often. One that has always
 * been slow is read whenever the job has doubled its age. Either rests in between, for longer if
 * the job needs it and the change is not recent. */
static const double shortest_period = 2, readings_per_wait = 16, first_period = 10;
static const double rest_of_used_link = 10, rest_of_unused_link = 1, rest_between_surveys = 1;

/* Without a pace for so long, a machine is idle. An idle job's links are left alone. */
static const double idle_seconds = 10;

static const double running_patience = 15;

enum {
    MOST_HASTE = 4
};

static bool is_ready(const struct scheduler *scheduler)
{
    return scheduler->phase == PHASE_RUNNING &&
           scheduler->epochs.ready_count == scheduler->membership.peer_count;
}

static void add_all(struct survey *survey)
{
    for (uint32_t i = 0; i < survey->links->count; i++)
        survey_add(survey, survey->links->seated[i]);
}

/* A link that has carried nothing is read again over TCP, if RDMA was only on trial. */
static bool fails_trial(const struct membership *membership, const struct peer *peer, bool is_alone)
{
    char cause[LABEL_SIZE + 64];
    if (!peer->link || peer->link->gauge.stage != GAUGE_READ || peer->link->gauge.reading > 0 ||
        !transport_may_fall_back(membership, peer))
        return false;
    snprintf(cause, sizeof cause, "a trial transfer to %s did not arrive", peer->label);
    transport_fall_back(membership, is_alone ? peer : NULL, cause);
    return true;
}

/* ---- Before the job starts ---- */

/* A server that carries nothing gets no share. A machine cannot be done without. */
static void take_first_reading(struct link *link, double now)
{
    link->rate = fmax(link->gauge.reading, link->machine ? 0 : 1);
    link->changed_at = now;
    link->gauge.stage = GAUGE_IDLE;
}

static enum status conclude_first_survey(struct scheduler *scheduler, double now,
                                         struct error *error)
{
    struct epochs *epochs = &scheduler->epochs;
    for (struct link *link = epochs->links.newest; link; link = link->older) {
        link->rate = 0; /* what was only assumed */
        if (link->gauge.stage != GAUGE_READ)
            continue;
        epochs->round_trip = fmax(epochs->round_trip, link->gauge.round_trip);
        take_first_reading(link, now);
        if (epochs->links.is_one_host)
            link->rate /= epochs->links.machine_count; /* whose CPUs all the links share */
    }
    epochs->has_measured = epochs->has_worked = true;
    return scheduler_begin_epoch(scheduler, "", 0, error);
}

/* ---- While it runs ---- */

static double planned_pace(const struct links *links)
{
    struct cluster cluster = links_cluster(links);
    return 1 / shares_time(&cluster, links->weights);
}

/* The rate at which a seated link has been carrying the job, if that is behind; else 0. */
static double carried_by(const struct scheduler *scheduler, uint32_t index)
{
    const struct links *links = &scheduler->epochs.links;
    struct cluster cluster = links_cluster(links);
    double total = 0;
    for (uint32_t i = 0; i < links->count; i++)
        total += (double)links->weights[i];
    return scheduler->watch.low_pace *
           shares_load(&cluster, index, (double)links->weights[index] / total);
}

static bool has_risen(const struct link *link)
{
    return link->gauge.stage == GAUGE_READ && link->gauge.reading > link->rate * least_change;
}

static bool has_fallen_before(const struct link *link)
{
    return link->rate * least_change < link->best_rate;
}

/* A backlog that is let go makes a reading too high, so a rise is read twice. Links that fell
 * together may have recovered together. False if there is nothing more to read. */
static bool confirm_rises(struct survey *survey)
{
    const struct links *links = survey->links;
    survey->haste = 0;
    for (uint32_t i = 0; i < links->count; i++) {
        if (has_risen(links->seated[i]) && links->seated[i]->gauge.earlier_reading == 0)
            survey_confirm(survey, links->seated[i]);
    }
    for (uint32_t i = 0; !survey_is_idle(survey) && i < links->count; i++) {
        if (has_fallen_before(links->seated[i]))
            survey_add(survey, links->seated[i]);
    }
    return !survey_is_idle(survey);
}

/* A busy CPU makes a reading too low, so a fall must explain the job's pace. */
static bool is_news(const struct scheduler *scheduler, uint32_t index)
{
    const struct link *link = scheduler->epochs.links.seated[index];
    double reading = link->gauge.stage == GAUGE_READ ? link->gauge.reading : 0;
    return has_risen(link) || (reading > 0 && reading < link->rate / least_change &&
                               reading < explains * carried_by(scheduler, index));
}

/* `news` gets the largest change. False if there is none. */
static bool take_readings(struct scheduler *scheduler, char *news, size_t size, double now)
{
    struct links *links = &scheduler->epochs.links;
    double largest = 0;
    for (uint32_t i = 0; i < links->count; i++) {
        struct link *link = links->seated[i];
        if (!is_news(scheduler, i))
            continue;
        double change = fabs(log(link->gauge.reading / link->rate));
        if (change > largest)
            snprintf(news, size, "the link of %s now carries %s instead of %s", link->first->label,
                     describe_rate(link->gauge.reading).text, describe_rate(link->rate).text);
        largest = fmax(largest, change);

        /* It may have held back the readings of the others. */
        scheduler->watch.has_stale_rates |= link->machine && link->gauge.reading > 2 * link->rate;
        link->best_rate = fmax(link->best_rate, link->rate);
        link->rate = link->gauge.reading;
        link->changed_at = now;
    }
    if (largest > 0)
        links_even_out(links);
    return largest > 0;
}

static void rest(struct scheduler *scheduler, double now)
{
    struct watch_state *watch = &scheduler->watch;
    watch->surveyed_at = now;
    watch->low_pace = 0;
    for (struct peer *server = scheduler->membership.standing_by; server; server = server->older) {
        if (server->standby.awaits_gauge && fails_trial(&scheduler->membership, server, true))
            server->link->gauge.stage = GAUGE_IDLE;
    }
    for (struct link *link = scheduler->epochs.links.newest; link; link = link->older) {
        if (link->gauge.stage == GAUGE_READ && link->rate == 0)
            take_first_reading(link, now);
        link->gauge.stage = GAUGE_IDLE;
    }
    for (struct peer *peer = scheduler->membership.newest; peer; peer = peer->older)
        peer->paces[0] = peer->paces[1] = 0;
}

static enum status conclude_survey(struct scheduler *scheduler, double now, struct error *error)
{
    struct watch_state *watch = &scheduler->watch;
    struct links *links = &scheduler->epochs.links;
    char news[2 * LABEL_SIZE];
    bool has_news = take_readings(scheduler, news, sizeof news, now);
    if (has_news || watch->low_pace > 0) {
        watch->excused_pace = has_news ? 0 : watch->low_pace;
        watch->excuse_count = has_news ? 0 : watch->excuse_count + 1;
        watch->excused_at = now;
    }
    rest(scheduler, now);
    if (has_news) {
        double pace = 1 / links_plan(links);
        if (pace > least_gain * planned_pace(links) ||
            fabs(log(pace / scheduler->epochs.pace)) > log(window_change)) {
            log_warning("%s; going on with new shares", news);
            return scheduler_begin_epoch(scheduler, news, 0, error);
        }
        log_info("%s", news);
    }
    return standby_seat_measured(scheduler, now, error);
}

static double time_of_next_reading(const struct links *links, const struct link *link,
                                   double fastest)
{
    double waited = link->gauged_at - link->changed_at;
    double rest =
        link->gauge_seconds *
        (link->machine || links->weights[link->index] ? rest_of_used_link : rest_of_unused_link);
    if (!has_fallen_before(link) && link->rate * least_change >= fastest)
        return INFINITY;
    double period = has_fallen_before(link) ? fmax(shortest_period, waited / readings_per_wait)
                                            : fmax(first_period, waited);
    return link->gauged_at + fmax(period, fmin(rest, fmax(shortest_period, waited / 2)));
}

static void add_slow_link(struct scheduler *scheduler, double now)
{
    const struct links *links = &scheduler->epochs.links;
    struct link *due = NULL;
    double fastest = links_fastest_machine(links);
    for (uint32_t i = 0; i < links->count; i++) {
        if (time_of_next_reading(links, links->seated[i], fastest) <=
            (due ? time_of_next_reading(links, due, fastest) : now))
            due = links->seated[i];
    }
    if (due)
        survey_add(&scheduler->epochs.survey, due);
}

static void add_what_is_due(struct scheduler *scheduler, double now)
{
    struct watch_state *watch = &scheduler->watch;
    struct survey *survey = &scheduler->epochs.survey;

    /* A job that crawls leaves room to read many links at once. */
    if (watch->low_pace > 0)
        survey->haste =
            (uint32_t)fmin(planned_pace(survey->links) / watch->low_pace / 3, MOST_HASTE);
    for (struct peer *server = scheduler->membership.standing_by; server; server = server->older) {
        if (server->standby.awaits_gauge)
            survey_add(survey, server->link);
    }
    if (watch->low_pace > 0 || watch->has_stale_rates)
        add_all(survey);
    else if (now - watch->surveyed_at >= rest_between_surveys &&
             now - watch->pace_heard_at < idle_seconds)
        add_slow_link(scheduler, now);
    watch->has_stale_rates = false;
}

/* The machine that waits least for the others knows best how fast the links are. */
void rates_hear_pace(struct scheduler *scheduler, struct peer *worker, const Gs__Pace *pace,
                     double now)
{
    struct watch_state *watch = &scheduler->watch;
    const struct epochs *epochs = &scheduler->epochs;
    if (pace->epoch != epochs->number || !epochs->has_geometry || epochs->links.is_one_host)
        return;
    watch->pace_heard_at = worker->pace_heard_at = now;
    if (!survey_is_idle(&epochs->survey))
        return;
    worker->paces[1] = worker->paces[0];
    worker->paces[0] = pace->bytes_per_second;

    double limit = behind * planned_pace(&epochs->links), highest = 0;
    double excuse = fmax(shortest_excuse, round_trips_of_excuse * epochs->round_trip) *
                    pow(excuse_growth, watch->excuse_count - 1.0);
    if (now - watch->excused_at > fmin(excuse, longest_excuse))
        watch->excused_pace = 0;
    if (watch->excused_pace > 0)
        limit = fmin(limit, further_behind * watch->excused_pace);
    if (worker->paces[1] == 0 || worker->paces[0] >= limit)
        watch->on_pace_at = now;
    if (worker->paces[1] == 0 || now - watch->on_pace_at < round_trips_behind * epochs->round_trip)
        return;
    for (uint32_t i = 0; i < epochs->links.machine_count; i++) {
        const struct peer *machine = epochs->links.seated[i]->first;
        if (now - machine->pace_heard_at > idle_seconds)
            continue;
        if (!(machine->paces[0] < limit && machine->paces[1] < limit))
            return;
        highest = fmax(highest, machine->paces[0]);
    }
    watch->low_pace = highest;
}

/* ---- Both ---- */

static enum status advance(struct scheduler *scheduler, double now, struct error *error)
{
    struct epochs *epochs = &scheduler->epochs;
    const struct settings *settings = scheduler->settings;
    const struct membership *membership = &scheduler->membership;

    /* At the start, a worker that cannot reach its target must have time to say so. */
    double patience = 2 * timing_longest_silence(settings->timeout, settings->heartbeat_interval);
    bool is_trial =
        !epochs->has_geometry && transport_may_fall_back(membership, membership->nodes[0]);
    epochs->survey.round_trip = epochs->round_trip;
    survey_advance(&epochs->survey,
                   running_patience + (epochs->has_geometry || is_trial ? 0 : patience), now);
    for (const struct peer *peer = membership->newest; is_trial && peer; peer = peer->older) {
        if (fails_trial(membership, peer, false))
            return scheduler_begin_epoch(scheduler, "", 0, error);
    }
    if (epochs->has_geometry && survey_is_idle(&epochs->survey) && confirm_rises(&epochs->survey))
        survey_advance(&epochs->survey, running_patience, now);
    if (!survey_is_idle(&epochs->survey))
        return STATUS_OK;
    return epochs->has_geometry ? conclude_survey(scheduler, now, error)
                                : conclude_first_survey(scheduler, now, error);
}

/* On one host, one link stands for all. */
enum status rates_hear_all_ready(struct scheduler *scheduler, double now, struct error *error)
{
    struct epochs *epochs = &scheduler->epochs;
    const struct links *links = &epochs->links;
    if (!links->is_one_host)
        add_all(&epochs->survey);
    else if (links->count > 1)
        survey_add(&epochs->survey, links->seated[1]);
    return advance(scheduler, now, error);
}

enum status rates_hear_reading(struct scheduler *scheduler, struct peer *peer,
                               const Gs__Reading *reading, double now, struct error *error)
{
    struct survey *survey = &scheduler->epochs.survey;
    if (survey_is_idle(survey))
        return STATUS_OK;
    survey_hear(survey, peer, reading, now);
    return advance(scheduler, now, error);
}

enum status rates_tick(struct scheduler *scheduler, double now, struct error *error)
{
    struct epochs *epochs = &scheduler->epochs;
    if (!is_ready(scheduler))
        return STATUS_OK;
    if (survey_is_idle(&epochs->survey) && epochs->has_geometry)
        add_what_is_due(scheduler, now);
    return survey_is_idle(&epochs->survey) ? STATUS_OK : advance(scheduler, now, error);
}
