#include "common/node/search.h"

#include <assert.h>
#include <stdio.h>

#include "common/base/clock.h"
#include "common/control/timing.h"

static enum status try_tried(struct search *search, struct control *control,
                             const struct settings *settings, bool is_patient, struct error *error)
{
    const struct node *node = &search->tried;
    double brief = 2 * timing_retry(settings->timeout);
    struct control_target target = {
        .host = node->deputy_port ? node->address : settings->scheduler_host,
        .port = node->deputy_port ? node->deputy_port : settings->scheduler_port,
        .answer_within = is_patient ? fmax(timing_data_silence(settings->timeout), brief) : brief,
        .accept_within =
            is_patient ? timing_longest_silence(settings->timeout, settings->heartbeat_interval)
                       : brief,
    };
    return control_move(control, &target, error);
}

static bool is_last(const struct search *search, const struct node *node)
{
    return node->deputy_port == search->last.deputy_port &&
           (!node->deputy_port || strcmp(node->address, search->last.address) == 0);
}

/* A server's odd turns are for the scheduler that it lost. False if there is nobody left. */
static bool choose(struct search *search, const struct roster *roster, double join_timeout)
{
    bool is_server = roster->self >= roster_worker_count(roster);
    assert(roster->machine_count > 0);
    for (;;) {
        uint32_t turn = search->turn++, machine = turn / 2;
        if (machine >= roster->machine_count &&
            !(search->may_return && clock_now() < search->began_at + join_timeout))
            return false;
        const struct node *deputy =
            &roster->nodes[machine % roster->machine_count * roster->local_size];
        search->tried = turn % 2 ? search->last : *deputy;
        if (turn % 2 == 0 ? deputy->deputy_port && !is_last(search, deputy)
                          : is_server && search->may_return)
            return true;
    }
}

enum status search_go_on(struct search *search, struct control *control,
                         const struct settings *settings, const struct roster *roster,
                         const struct control_event *event, struct error *error)
{
    bool is_worker = roster->self < roster_worker_count(roster);
    if (!search->is_on) {
        search->is_on = true;
        search->began_at = clock_now();
        search->cause = event->cause;
        search->lease_ends_at = event->lease_ends_at;
        search->may_return = !is_worker && event->kind == CONTROL_SILENT;
        search->turn = 0;
    } else if (event->kind == CONTROL_LOST && is_last(search, &search->tried)) {
        search->may_return = false;
        search->turn = 0;
    }
    bool is_declined = is_worker && event->kind == CONTROL_DECLINED;
    while (!is_declined && choose(search, roster, settings->join_timeout)) {
        if (try_tried(search, control, settings, is_worker, error) == STATUS_OK)
            return STATUS_OK;
        search->may_return &= !is_last(search, &search->tried);
    }
    *error = search->cause;
    return error->status;
}

enum status search_follow(struct search *search, struct control *control,
                          const struct settings *settings, const struct control_event *event,
                          struct error *error)
{
    search->tried = (struct node){.deputy_port = event->port};
    memcpy(search->tried.address, event->address, ADDRESS_SIZE);
    return try_tried(search, control, settings, true, error);
}

void search_end(struct search *search)
{
    search->is_on = false;
    search->last = search->tried;
}
