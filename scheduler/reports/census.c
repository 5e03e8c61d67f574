#include "scheduler/reports/census.h"

#include <stdio.h>
#include <string.h>

#include "scheduler/reports/phrases.h"

static const double seconds_to_answer = 2;

bool census_open(struct census *census, const Gs__Stall *stall, double now, Gs__Census *question)
{
    bool is_explained = census->ordinal == stall->ordinal && !strcmp(census->name, stall->name);
    if (census->is_open || (is_explained && !stall->gives_up))
        return false;
    *census = (struct census){census->number + 1, true, now + seconds_to_answer,
                              .ordinal = stall->ordinal, .laggard = UINT32_MAX};
    snprintf(census->name, sizeof census->name, "%s", stall->name);
    error_set(&census->complaint, stall->gives_up ? STATUS_TIMEOUT : STATUS_OK, "%s",
              stall->complaint);
    question->number = census->number;
    question->name = census->name;
    question->ordinal = census->ordinal;
    return true;
}

void census_note(struct census *census, struct peer *worker, const Gs__CensusAnswer *answer)
{
    if (answer->number != census->number || worker->counted_in == census->number ||
        worker->join->is_server)
        return;
    worker->counted_in = census->number;
    worker->has_submitted = answer->has_submitted;
    census->answer_count++;
    uint32_t rank = worker->join->node->number;
    if (!answer->has_submitted && answer->awaits[0] && rank < census->laggard) {
        census->laggard = rank;
        snprintf(census->laggard_awaits, sizeof census->laggard_awaits, "%s", answer->awaits);
    }
}

static void append_clause(struct error *finding, const struct membership *membership,
                          const struct rank_list *ranks, const char *of_one, const char *of_many)
{
    if (ranks->count == 1)
        phrase_append(finding->message, sizeof finding->message, "; %s %s",
                      membership->nodes[ranks->first]->label, of_one);
    else if (ranks->count > 1)
        phrase_append(finding->message, sizeof finding->message, "; workers %s (%u of %u) %s",
                      ranks->text, ranks->count, membership_worker_count(membership), of_many);
}

static void write_finding(const struct census *census, const struct membership *membership,
                          struct error *finding)
{
    struct rank_list late = {0}, silent = {0};
    for (uint32_t rank = 0; rank < membership_worker_count(membership); rank++) {
        if (membership->nodes[rank]->counted_in != census->number)
            rank_list_add(&silent, rank);
        else if (!membership->nodes[rank]->has_submitted)
            rank_list_add(&late, rank);
    }
    *finding = census->complaint;
    append_clause(finding, membership, &late, "has not submitted it", "have not submitted it");
    if (census->laggard_awaits[0])
        phrase_append(finding->message, sizeof finding->message,
                      ", and worker %u is waiting for %s", census->laggard, census->laggard_awaits);
    append_clause(finding, membership, &silent, "does not answer", "do not answer");
    if (late.count + silent.count == 0)
        phrase_append(finding->message, sizeof finding->message,
                      "; every rank has submitted it, so a GPU or a link may be stuck");
}

enum status census_close_if_due(struct census *census, const struct membership *membership,
                                double now, struct error *error)
{
    if (!census->is_open ||
        (census->answer_count < membership_worker_count(membership) && now < census->deadline))
        return STATUS_OK;
    census->is_open = false;
    write_finding(census, membership, error);
    if (error->status == STATUS_OK)
        log_warning("%s", error->message);
    return error->status;
}
