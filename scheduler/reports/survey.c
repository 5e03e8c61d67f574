#include "scheduler/reports/survey.h"

#include <stdio.h>
#include <stdlib.h>

#include "scheduler/epoch/shares.h"

static const double seconds_to_answer = 2;

/* However many observers there are, and however eager. */
static const double shortest_period = 0.1;

static bool carries_tensors(const struct survey *survey)
{
    return survey->epochs->geometry.stripes > 0;
}

static void ask_nodes(struct survey *survey)
{
    Gs__Survey question = GS__SURVEY__INIT;
    question.number = survey->number;
    postman_send_to_all(survey->postman, survey->membership,
                        message_pack(ENVELOPE(SURVEY, survey, &question)));
}

static void tell_observers(const struct survey *survey, Gs__Overview *overview)
{
    struct packed packed = message_pack(ENVELOPE(OVERVIEW, overview, overview));
    for (uint32_t i = 0; packed.bytes && i < survey->observer_count; i++)
        survey->postman.send(survey->postman.owner, survey->observers[i], packed);
    free(packed.bytes);
}

static void fill_shares(const struct membership *membership, Gs__Sighting *sightings)
{
    uint32_t machines = membership->machine_count, count = machines + membership->server_count;
    uint64_t *weights = calloc(count, sizeof *weights);
    struct error ignored;
    uint64_t total = 0;
    if (weights && shares_assign(membership, weights, &ignored) == STATUS_OK) {
        for (uint32_t i = 0; i < count; i++)
            total += weights[i];
    }
    for (uint32_t i = 0; total > 0 && i < count; i++) {
        uint32_t seat = i < machines ? i * membership->local_size
                                     : membership_worker_count(membership) + i - machines;
        sightings[seat].share = (double)weights[i] / (double)total;
    }
    free(weights);
}

static void tell_with_nodes(const struct survey *survey, Gs__Overview *overview)
{
    Gs__Geometry geometry = survey->epochs->geometry;
    overview->geometry = &geometry;
    overview->n_nodes = membership_size(survey->membership);
    overview->nodes = calloc(overview->n_nodes, sizeof *overview->nodes);
    Gs__Sighting *sightings = calloc(overview->n_nodes, sizeof *sightings);
    if (overview->nodes && sightings) {
        for (size_t i = 0; i < overview->n_nodes; i++) {
            struct peer *peer = survey->membership->nodes[i];
            gs__sighting__init(overview->nodes[i] = &sightings[i]);
            sightings[i].node = peer->join->node;
            sightings[i].uses_rdma = peer->join->uses_rdma;
            if (peer->activity.survey == survey->number)
                sightings[i].activity = &peer->activity;
        }
        fill_shares(survey->membership, sightings);
        tell_observers(survey, overview);
    }
    free(sightings);
    free(overview->nodes);
    overview->geometry = NULL;
}

static void close_survey(struct survey *survey, double now)
{
    const struct membership *membership = survey->membership;
    char missing[MISSING_SIZE] = "";
    if (survey->epochs->number == 0)
        membership_describe_missing(membership, missing);
    Gs__Overview overview = GS__OVERVIEW__INIT;
    overview.epoch = survey->epochs->number;
    overview.machine_count = membership->machine_count;
    overview.local_size = membership->local_size;
    overview.server_count = membership->server_count;
    overview.age = now - survey->job_started_at;
    overview.waiting_for = missing;
    if (carries_tensors(survey))
        tell_with_nodes(survey, &overview);
    else
        tell_observers(survey, &overview);
    survey->is_open = false;
    survey->observer_count = 0;
}

void survey_tick(struct survey *survey, double now)
{
    if (!survey->is_open && survey->observer_count > 0 &&
        now >= survey->opened_at + shortest_period) {
        survey->number++;
        survey->is_open = true;
        survey->opened_at = now;
        survey->answer_count = 0;
        if (carries_tensors(survey))
            ask_nodes(survey);
        else
            close_survey(survey, now);
    }
    if (survey->is_open && (survey->answer_count >= survey->membership->peer_count ||
                            now > survey->opened_at + seconds_to_answer))
        close_survey(survey, now);
}

void survey_add_observer(struct survey *survey, uint64_t token, double now)
{
    if (survey->observer_count < COUNT_OF(survey->observers))
        survey->observers[survey->observer_count++] = token;
    survey_tick(survey, now);
}

void survey_note(struct survey *survey, struct peer *peer, const Gs__Activity *answer, double now)
{
    if (answer->survey != survey->number || peer->activity.survey == survey->number)
        return;
    snprintf(peer->awaits, sizeof peer->awaits, "%s", answer->awaits);
    peer->activity = *answer;
    peer->activity.base = (ProtobufCMessage)PROTOBUF_C_MESSAGE_INIT(&gs__activity__descriptor);
    peer->activity.awaits = peer->awaits;
    survey->answer_count++;
    survey_tick(survey, now);
}
