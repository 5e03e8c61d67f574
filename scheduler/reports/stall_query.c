#include "scheduler/reports/stall_query.h"

#include <stdio.h>
#include <string.h>

#include "scheduler/reports/phrases.h"

static const double seconds_to_answer = 2;

bool stall_query_open(struct stall_query *query, const Gs__Stall *stall, double now,
                      Gs__StallQuery *question)
{
    bool is_explained = query->ordinal == stall->ordinal && !strcmp(query->name, stall->name);
    if (query->is_open || (is_explained && !stall->gives_up))
        return false;
    *query = (struct stall_query){query->number + 1, true, now + seconds_to_answer,
                                  .ordinal = stall->ordinal, .laggard = UINT32_MAX};
    snprintf(query->name, sizeof query->name, "%s", stall->name);
    error_set(&query->complaint, stall->gives_up ? STATUS_TIMEOUT : STATUS_OK, "%s",
              stall->complaint);
    question->number = query->number;
    question->name = query->name;
    question->ordinal = query->ordinal;
    return true;
}

void stall_query_note(struct stall_query *query, struct peer *worker, const Gs__StallAnswer *answer)
{
    if (answer->number != query->number || worker->counted_in == query->number ||
        worker->join->is_server)
        return;
    worker->counted_in = query->number;
    worker->has_submitted = answer->has_submitted;
    query->answer_count++;
    uint32_t rank = worker->join->node->number;
    if (!answer->has_submitted && answer->awaits[0] && rank < query->laggard) {
        query->laggard = rank;
        snprintf(query->laggard_awaits, sizeof query->laggard_awaits, "%s", answer->awaits);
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

static void write_finding(const struct stall_query *query, const struct membership *membership,
                          struct error *finding)
{
    struct rank_list late = {0}, silent = {0};
    for (uint32_t rank = 0; rank < membership_worker_count(membership); rank++) {
        if (membership->nodes[rank]->counted_in != query->number)
            rank_list_add(&silent, rank);
        else if (!membership->nodes[rank]->has_submitted)
            rank_list_add(&late, rank);
    }
    *finding = query->complaint;
    append_clause(finding, membership, &late, "has not submitted it", "have not submitted it");
    if (query->laggard_awaits[0])
        phrase_append(finding->message, sizeof finding->message,
                      ", and worker %u is waiting for %s", query->laggard, query->laggard_awaits);
    append_clause(finding, membership, &silent, "does not answer", "do not answer");
    if (late.count + silent.count == 0)
        phrase_append(finding->message, sizeof finding->message,
                      "; every rank has submitted it, so a GPU or a link may be stuck");
}

enum status stall_query_close_if_due(struct stall_query *query, const struct membership *membership,
                                     double now, struct error *error)
{
    if (!query->is_open ||
        (query->answer_count < membership_worker_count(membership) && now < query->deadline))
        return STATUS_OK;
    query->is_open = false;
    write_finding(query, membership, error);
    if (error->status == STATUS_OK)
        log_warning("%s", error->message);
    return error->status;
}
