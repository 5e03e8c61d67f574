#include "deploy/cli/status/report.h"

#include <math.h>
#include <stdlib.h>

#include "common/base/printable.h"
#include "scheduler/phrases.h"

#define FIND(report, ...) phrase_append((report)->finding, sizeof(report)->finding, __VA_ARGS__)

/* Ranks whose waiting differs by less than this part of the time count as even. */
static const double least_gap = 0.15;

/* Over less, a rate could be infinite. */
static const double least_seconds = 1e-9;

static size_t worker_count(const Gs__Overview *overview)
{
    return overview->n_nodes - overview->server_count;
}

static const char *transport_of(const Gs__Overview *overview, const struct node_report *node)
{
    bool is_colocated = node->is_server && node->node_status->node->memory_group;
    if (overview->machine_count == 1 && (overview->server_count == 0 || is_colocated))
        return "shm";
    if (node->node_status->node->uses_rdma)
        return is_colocated ? "rdma+shm" : "rdma";
    return is_colocated ? "tcp+shm" : "tcp";
}

static void measure(struct node_report *node, const Gs__NodeStatus *earlier)
{
    const Gs__Activity *before = earlier->activity, *after = node->node_status->activity;
    if (!before || !after)
        return;
    double seconds = after->clock - before->clock;
    if (isnan(seconds) || seconds < least_seconds)
        return;
    node->has_rates = true;
    node->bytes_per_second = (double)(after->bytes - before->bytes) / seconds;
    node->operations_per_second = (double)(after->finished - before->finished) / seconds;
    node->waiting = fmin(fmax((after->waited - before->waited) / seconds, 0), 1);
}

static void name_blamed(struct report *report)
{
    const size_t most_named = 4;
    size_t count = 0;
    for (size_t i = 0; i < report->overview->n_nodes; i++) {
        if (report->nodes[i].is_blamed && count++ < most_named)
            FIND(report, "%s%s", count > 1 ? ", " : "", report->nodes[i].label);
    }
    if (count > most_named)
        FIND(report, " and %zu more", count - most_named);
}

static bool blame_silent(struct report *report)
{
    bool any = false;
    for (size_t i = 0; i < report->overview->n_nodes; i++)
        any |= report->nodes[i].is_blamed = !report->nodes[i].node_status->activity;
    if (!any)
        return false;
    FIND(report, "No answer from ");
    name_blamed(report);
    FIND(report, ".");
    return true;
}

static bool blame_least_waiting(struct report *report)
{
    struct node_report *nodes = report->nodes;
    double least = 1, most = 0;
    for (size_t i = 0; i < worker_count(report->overview); i++) {
        least = nodes[i].has_rates ? fmin(least, nodes[i].waiting) : least;
        most = fmax(most, nodes[i].waiting);
    }
    if (most - least < least_gap)
        return false;
    for (size_t i = 0; i < worker_count(report->overview); i++)
        nodes[i].is_blamed = nodes[i].has_rates && nodes[i].waiting <= least + (most - least) / 4;
    FIND(report, "The others are waiting for ");
    name_blamed(report);
    FIND(report, ", for up to %.0f%% of the time.", 100 * (most - least));
    return true;
}

/* For a job that stands still although every rank waits for something. */
static bool blame_least_submitted(struct report *report)
{
    struct node_report *nodes = report->nodes;
    uint64_t most = 0;
    bool any = false;
    for (size_t i = 0; i < worker_count(report->overview); i++)
        most = max_u64(most, nodes[i].node_status->activity->submitted);
    for (size_t i = 0; i < worker_count(report->overview); i++)
        any |= nodes[i].is_blamed = nodes[i].node_status->activity->submitted < most;
    if (!any)
        return false;
    FIND(report, "Nothing has finished, and the others have submitted more than ");
    name_blamed(report);
    FIND(report, ".");
    return true;
}

static enum condition classify_running(struct report *report)
{
    if (blame_silent(report))
        return CONDITION_SILENT;
    if (blame_least_waiting(report))
        return CONDITION_LATE;
    bool moves = false, waits = false;
    for (size_t i = 0; i < worker_count(report->overview); i++) {
        const struct node_report *node = &report->nodes[i];
        moves |= node->bytes_per_second > 0 || node->operations_per_second > 0;
        waits |= node->waiting > 1 - least_gap;
    }
    if (moves || !waits) {
        FIND(report, moves ? "No rank holds the others up." : "No rank is exchanging anything.");
        return moves ? CONDITION_EVEN : CONDITION_IDLE;
    }
    if (blame_least_submitted(report))
        return CONDITION_LATE;
    FIND(report, "Every rank is waiting, and nothing has finished: they wait for different "
                 "operations, or a GPU or a link is stuck.");
    return CONDITION_STUCK;
}

static enum condition classify(struct report *report)
{
    if (report->overview->epoch == 0) {
        FIND(report, "The job is assembling, and waits for %s", report->overview->waiting_for);
        return CONDITION_ASSEMBLING;
    }
    if (report->overview->geometry)
        return classify_running(report);
    FIND(report, "The job is measuring its links.");
    return CONDITION_MEASURING;
}

bool report_is_possible(const Gs__Overview *earlier, const Gs__Overview *later)
{
    return later->n_nodes == 0 ||
           (earlier->n_nodes > 0 && earlier->nodes[0]->node->id == later->nodes[0]->node->id);
}

enum status report_make(const Gs__Overview *earlier, const Gs__Overview *later,
                        struct report *report, struct error *error)
{
    *report = (struct report){later, .nodes = calloc(later->n_nodes + 1, sizeof *report->nodes)};
    if (!report->nodes)
        return FAIL_MEMORY(error, "the job's nodes");
    for (size_t i = 0; i < later->n_nodes; i++) {
        struct node_report *node = &report->nodes[i];
        node->node_status = later->nodes[i];
        node->is_server = i >= worker_count(later);
        node->transport = transport_of(later, node);
        node_label(node->label, node->is_server, node->node_status->node->number,
                   node->node_status->node->host);
        if (!node->is_server && i < earlier->n_nodes)
            measure(node, earlier->nodes[i]);
    }
    report->condition = classify(report);
    make_printable(report->finding); /* a label may end within a character */
    return STATUS_OK;
}
