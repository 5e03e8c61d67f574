#include "scheduler/reports/stall_query.h"

#include <stdio.h>
#include <string.h>

#include "scheduler/phrases.h"

static const double seconds_to_answer = 2;

static void ask(struct stall_query *query, const struct group *group)
{
    const struct membership *membership = query->groups->membership;
    Gs__StallQuery question = GS__STALL_QUERY__INIT;
    question.number = query->number;
    question.group = query->group;
    question.name = query->name;
    question.ordinal = query->ordinal;
    for (uint32_t rank = 0; rank < membership_worker_count(membership); rank++) {
        if (!group_has(group, rank))
            continue;
        session_send(&membership->nodes[rank]->session,
                     ENVELOPE(STALL_QUERY, stall_query, &question));
        query->asked_count++;
    }
}

void stall_query_open(struct stall_query *query, const Gs__Stall *stall, double now)
{
    const struct group *group = groups_find(query->groups, stall->group);
    bool is_explained = query->group == stall->group && query->ordinal == stall->ordinal &&
                        !strcmp(query->name, stall->name);
    if (!group || query->is_open || (is_explained && !stall->gives_up))
        return;
    *query = (struct stall_query){
        query->groups,           query->number + 1,     true,
        now + seconds_to_answer, .group = stall->group, .ordinal = stall->ordinal,
        .laggard = UINT32_MAX};
    snprintf(query->name, sizeof query->name, "%s", stall->name);
    error_set(&query->complaint, stall->gives_up ? STATUS_TIMEOUT : STATUS_OK, "%s",
              stall->complaint);
    ask(query, group);
}

void stall_query_note(struct stall_query *query, struct peer *worker, const Gs__StallAnswer *answer)
{
    if (answer->number != query->number || worker->counted_in == query->number)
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

static void append_clause(struct error *finding, const struct stall_query *query,
                          const struct rank_list *ranks, const char *of_one, const char *of_many)
{
    if (ranks->count == 1)
        phrase_append(finding->message, sizeof finding->message, "; %s %s",
                      query->groups->membership->nodes[ranks->first]->label, of_one);
    else if (ranks->count > 1)
        phrase_append(finding->message, sizeof finding->message, "; workers %s (%u of %u) %s",
                      ranks->text, ranks->count, query->asked_count, of_many);
}

static void write_finding(const struct stall_query *query, const struct group *group,
                          struct error *finding)
{
    const struct membership *membership = query->groups->membership;
    struct rank_list late = {0}, silent = {0};
    for (uint32_t rank = 0; rank < membership_worker_count(membership); rank++) {
        if (!group_has(group, rank))
            continue;
        if (membership->nodes[rank]->counted_in != query->number)
            rank_list_add(&silent, rank);
        else if (!membership->nodes[rank]->has_submitted)
            rank_list_add(&late, rank);
    }
    *finding = query->complaint;
    append_clause(finding, query, &late, "has not submitted it", "have not submitted it");
    if (query->laggard_awaits[0])
        phrase_append(finding->message, sizeof finding->message,
                      ", and worker %u is waiting for %s", query->laggard, query->laggard_awaits);
    append_clause(finding, query, &silent, "does not answer", "do not answer");
    if (late.count + silent.count == 0)
        phrase_append(finding->message, sizeof finding->message,
                      "; every rank has submitted it, so a GPU or a link may be stuck");
}

enum status stall_query_close_if_due(struct stall_query *query, double now, struct error *error)
{
    if (!query->is_open || (query->answer_count < query->asked_count && now < query->deadline))
        return STATUS_OK;
    query->is_open = false;
    const struct group *group = groups_find(query->groups, query->group);
    if (!group)
        return STATUS_OK;
    write_finding(query, group, error);
    if (error->status == STATUS_OK)
        log_warning("%s", error->message);
    return error->status;
}
