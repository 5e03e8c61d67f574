#include "common/node/link_reports.h"

/* A host whose process has exited refuses within a round trip. */
static const double probe_seconds = 0.25;

static void send_report(const struct link_reports *reports, const struct error *first,
                        uint32_t *peers, size_t count)
{
    Gs__LinkFault fault = GS__LINK_FAULT__INIT;
    fault.kind = first->link_fault.kind;
    fault.epoch = reports->mesh->roster->epoch;
    fault.peers = peers;
    fault.n_peers = min_u64(count, MAX_LINK_FAULT_PEERS);
    fault.message = (char *)first->message;
    control_send(reports->control, ENVELOPE(LINK_FAULT, link_fault, &fault));
}

static void report_closing(struct link_reports *reports)
{
    send_report(reports, &reports->closing, &reports->closing.link_fault.peer, 1);
}

static void probe_answered(const struct route *route, struct conn *conn)
{
    (void)conn;
    report_closing(route->owner);
}

static void probe_failed(const struct route *route, struct error *error)
{
    struct link_reports *reports = route->owner;
    struct link_fault fault = error->link_fault;
    if (fault.kind == LINK_FAULT_REFUSED) {
        error_set(error, STATUS_PEER,
                  "%s was lost: %s saw its connection close, and nothing listens there any more",
                  route->peer.label, roster_own_label(reports->mesh->roster));
        error->link_fault = fault;
        send_report(reports, error, &fault.peer, 1);
    }
    report_closing(reports);
}

/* A reset may come from anywhere on the path. Only a refusal says that the peer has exited. */
static void probe(struct link_reports *reports, const struct error *closing)
{
    struct route route = {
        .purpose = PURPOSE_TRIAL,
        .peer = reports->mesh->roster->nodes[closing->link_fault.peer],
        .patience = probe_seconds,
        .made = probe_answered,
        .failed = probe_failed,
        .owner = reports,
    };
    struct error ignored;
    reports->closing = *closing;
    if (connector_dial(reports->mesh->connector, &route, &ignored) != STATUS_OK)
        report_closing(reports);
}

static void send_all(struct task *task)
{
    struct link_reports *reports = CONTAINER_OF(task, struct link_reports, task);
    pthread_mutex_lock(&reports->mutex);
    for (struct link_report *each = reports->unsent; each < reports->unsent + LINK_FAULT_KINDS;
         each++) {
        if (each->peers.count > 0 && each->first.link_fault.kind == LINK_FAULT_CLOSED)
            probe(reports, &each->first);
        else if (each->peers.count > 0)
            send_report(reports, &each->first, fifo_front(&each->peers), each->peers.count);
        fifo_free(&each->peers);
    }
    pthread_mutex_unlock(&reports->mutex);
}

void link_reports_init(struct link_reports *reports, struct mesh *mesh, struct control *control)
{
    *reports = (struct link_reports){mesh, control, .task.run = send_all,
                                     .mutex = PTHREAD_MUTEX_INITIALIZER};
    for (int kind = 0; kind < LINK_FAULT_KINDS; kind++)
        reports->unsent[kind].peers = FIFO_OF(uint32_t);
}

void link_reports_add(struct link_reports *reports, const struct error *fault)
{
    struct link_report *report = &reports->unsent[fault->link_fault.kind];
    bool is_break = fault->link_fault.kind < LINK_FAULT_REFUSED;
    pthread_mutex_lock(&reports->mutex);
    uint32_t *peer = is_break && reports->has_break ? NULL : fifo_push(&report->peers);
    if (peer) {
        *peer = fault->link_fault.peer;
        reports->has_break |= is_break;
        if (report->peers.count == 1)
            report->first = *fault;
        loop_post(reports->mesh->loops[0], &reports->task);
    }
    pthread_mutex_unlock(&reports->mutex);
}

void link_reports_clear(struct link_reports *reports)
{
    reports->has_break = false;
    for (int kind = 0; kind < LINK_FAULT_KINDS; kind++)
        fifo_free(&reports->unsent[kind].peers);
}

static void answer_trial(const struct route *route, const char *failure, bool was_refused)
{
    const struct link_reports *reports = route->owner;
    Gs__Trial answer = GS__TRIAL__INIT;
    answer.number = route->lane;
    answer.was_refused = was_refused;
    answer.round_trip = route->round_trip;
    answer.failure = (char *)failure;
    control_send(reports->control, ENVELOPE(TRIAL, trial, &answer));
}

static void trial_passed(const struct route *route, struct conn *conn)
{
    (void)conn;
    answer_trial(route, "", false);
}

static void trial_failed(const struct route *route, struct error *error)
{
    answer_trial(route, error->message, error->link_fault.kind == LINK_FAULT_REFUSED);
}

enum status link_reports_try(struct link_reports *reports, uint32_t number,
                             const struct node *server, double patience, struct error *error)
{
    struct route route = {
        .purpose = PURPOSE_TRIAL,
        .lane = number, /* which a trial's hello does not have */
        .peer = *server,
        .patience = patience,
        .made = trial_passed,
        .failed = trial_failed,
        .owner = reports,
    };
    return connector_dial(reports->mesh->connector, &route, error);
}
