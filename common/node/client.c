#include "common/node/client.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>

#include "common/base/clock.h"
#include "common/node/line.h"

static const double notice_period = 30;

struct control {
    const struct settings *settings;
    struct control_hooks hooks;
    char scheduler_label[ENDPOINT_SIZE];
    uint64_t token;
    double opened_at;
    struct line *line;

    pthread_mutex_t mutex; /* guards what follows */
    pthread_cond_t changed;
    char label[LABEL_SIZE];
    bool contacted;
    char address[ADDRESS_SIZE];
    bool answered;
    char waiting_for[512];
    struct clock_offset clock_offset;
    struct roster *next_roster;
    struct loop *follower_loop; /* NULL unless someone follows the rosters */
    struct task *follower;
    uint32_t epoch;
    bool reported_link_fault; /* in this epoch */
    bool reported_failure;
    bool ended;
    struct error verdict;
};

static void conclude(void *owner, const struct error *verdict)
{
    struct control *control = owner;
    pthread_mutex_lock(&control->mutex);
    bool first = !control->ended;
    if (first)
        control->verdict = *verdict;
    control->ended = true;
    pthread_cond_broadcast(&control->changed);
    pthread_mutex_unlock(&control->mutex);
    if (first && verdict->status != STATUS_OK && control->hooks.failed)
        control->hooks.failed(control->hooks.owner, verdict);
}

void control_send(struct control *control, const Gs__Envelope *envelope)
{
    line_send(control->line, envelope);
}

static void report(void *owner, const struct error *error)
{
    struct control *control = owner;
    Gs__Fault fault = GS__FAULT__INIT;
    fault.status = error->status;
    fault.message = (char *)error->message;
    fault.link_fault = error->link_fault.kind;
    fault.peer = error->link_fault.peer;
    fault.attempt = settings_attempt(control->settings);
    fault.job_name = (char *)control->settings->job_name;

    pthread_mutex_lock(&control->mutex);
    fault.epoch = control->epoch;
    bool *reported = fault.link_fault ? &control->reported_link_fault : &control->reported_failure;
    bool repeated = *reported || control->ended;
    fault.has_joined = control->answered;
    *reported = true;
    pthread_mutex_unlock(&control->mutex);

    if (!repeated)
        control_send(control, ENVELOPE(FAULT, fault, &fault));
    if (!fault.has_joined)
        conclude(control, error);
}

static void accept_roster(struct control *control, const Gs__Roster *message)
{
    struct roster *roster = NULL;
    struct error error;
    if (roster_read(message, control->token, &roster, &error) != STATUS_OK) {
        FAULT(control_fault_sink(control), STATUS_SYSTEM, "%s %s", control->label, error.message);
        return;
    }
    pthread_mutex_lock(&control->mutex);
    roster_free(control->next_roster);
    control->next_roster = roster;
    memcpy(control->label, roster_own_label(roster), LABEL_SIZE);
    if (control->follower_loop)
        loop_post(control->follower_loop, control->follower);
    pthread_cond_broadcast(&control->changed);
    pthread_mutex_unlock(&control->mutex);
}

static void answer_status_query(struct control *control, const Gs__StatusQuery *status_query)
{
    char awaits[AWAITS_SIZE] = "";
    Gs__Activity activity = GS__ACTIVITY__INIT;
    activity.status_query = status_query->number;
    activity.clock = clock_now();
    activity.awaits = awaits;
    if (control->hooks.report_activity)
        control->hooks.report_activity(control->hooks.owner, &activity);
    control_send(control, ENVELOPE(ACTIVITY, activity, &activity));
}

static void check_clock(struct control *control, uint32_t repeats)
{
    if (!control->settings->trace)
        return;
    Gs__ClockCheck check = GS__CLOCK_CHECK__INIT;
    check.asked_at = clock_now();
    check.repeats = repeats;
    control_send(control, ENVELOPE(CLOCK_CHECK, clock_check, &check));
}

static void hear_clock(struct control *control, const Gs__ClockCheck *check)
{
    pthread_mutex_lock(&control->mutex);
    clock_offset_refine(&control->clock_offset, check->asked_at, check->answered_at, clock_now());
    pthread_mutex_unlock(&control->mutex);
    if (check->repeats > 0)
        check_clock(control, check->repeats - 1);
}

static void handle(void *owner, const Gs__Envelope *envelope)
{
    struct control *control = owner;
    pthread_mutex_lock(&control->mutex);
    control->answered = true;
    if (envelope->body_case == GS__ENVELOPE__BODY_HEARTBEAT)
        snprintf(control->waiting_for, sizeof control->waiting_for, "%s",
                 envelope->heartbeat->waiting_for);
    pthread_mutex_unlock(&control->mutex);

    struct error verdict;
    switch (envelope->body_case) {
    case GS__ENVELOPE__BODY_ROSTER:
        accept_roster(control, envelope->roster);
        break;
    case GS__ENVELOPE__BODY_HEARTBEAT:
        check_clock(control, CLOCK_CHECK_REPEATS);
        break;
    case GS__ENVELOPE__BODY_CLOCK_CHECK:
        hear_clock(control, envelope->clock_check);
        break;
    case GS__ENVELOPE__BODY_STATUS_QUERY:
        answer_status_query(control, envelope->status_query);
        break;
    case GS__ENVELOPE__BODY_END:
        control_send(control, EMPTY_ENVELOPE(HEARD_END, heard_end));
        error_set(&verdict, message_status(envelope->end->status), "%s",
                  envelope->end->message[0] ? envelope->end->message
                                            : "the scheduler ended the job");
        conclude(control, &verdict);
        break;
    case GS__ENVELOPE__BODY_PING:
        control_send(control, envelope);
        break;
    case GS__ENVELOPE__BODY_TENSOR_ID:
    case GS__ENVELOPE__BODY_LEAVING:
    case GS__ENVELOPE__BODY_STALL_QUERY:
        if (control->hooks.message)
            control->hooks.message(control->hooks.owner, envelope);
        break;
    default:
        break;
    }
}

static void note_contact(void *owner, const char *address)
{
    struct control *control = owner;
    pthread_mutex_lock(&control->mutex);
    if (!control->contacted)
        snprintf(control->address, sizeof control->address, "%s", address);
    control->contacted = true;
    pthread_cond_broadcast(&control->changed);
    pthread_mutex_unlock(&control->mutex);
}

enum status control_open(const struct control_params *params, struct control **created,
                         struct error *error)
{
    uint64_t token;
    if (getrandom(&token, sizeof token, 0) < 0)
        return FAIL_ERRNO(error, "cannot draw this node's token");
    struct control *control = malloc(sizeof *control);
    if (!control)
        return FAIL_MEMORY(error, "the control client");
    *control = (struct control){
        .settings = params->settings,
        .hooks = params->hooks,
        .token = token | 1, /* ZeroMQ reserves ids whose first byte is 0 */
        .opened_at = clock_now(),
        .mutex = PTHREAD_MUTEX_INITIALIZER,
        .changed = PTHREAD_COND_INITIALIZER,
    };
    snprintf(control->scheduler_label, ENDPOINT_SIZE, "%s", params->scheduler_label);
    snprintf(control->label, LABEL_SIZE, "%s", params->own_label);

    struct line_params line = {
        .settings = params->settings,
        .endpoint = params->endpoint,
        .scheduler_label = params->scheduler_label,
        .own_label = params->own_label,
        .token = control->token,
        .hooks = {note_contact, handle, conclude, control},
    };
    enum status status = line_open(&line, &control->line, error);
    if (status != STATUS_OK)
        control_close(control);
    else
        *created = control;
    return status;
}

void control_close(struct control *control)
{
    if (!control)
        return;
    line_close(control->line);
    roster_free(control->next_roster);
    free(control);
}

uint64_t control_token(const struct control *control)
{
    return control->token;
}

struct clock_offset control_clock_offset(struct control *control)
{
    pthread_mutex_lock(&control->mutex);
    struct clock_offset offset = control->clock_offset;
    pthread_mutex_unlock(&control->mutex);
    return offset;
}

/* Called with the mutex held, until the first roster has come. */
static enum status mind_assembly(const struct control *control, double *next_notice,
                                 struct error *error)
{
    char missing[sizeof control->waiting_for + ENDPOINT_SIZE];
    if (control->answered)
        snprintf(missing, sizeof missing, "%s", control->waiting_for);
    else
        snprintf(missing, sizeof missing,
                 "%s; is it running, and are DMLC_PS_ROOT_URI and DMLC_PS_ROOT_PORT right?",
                 control->scheduler_label);

    double waited = clock_now() - control->opened_at;
    if (waited > control->settings->join_timeout)
        return FAIL(error, STATUS_TIMEOUT,
                    "gave up after %g s (GRADSUM_JOIN_TIMEOUT) waiting for %s",
                    control->settings->join_timeout, missing);
    if (waited > *next_notice) {
        log_warning("still waiting after %.0f s for %s", waited, missing);
        *next_notice = waited + notice_period;
    }
    return STATUS_OK;
}

/* STATUS_PENDING once `has_come`; otherwise the verdict, or why this node gave up. */
static enum status await(struct control *control, bool (*has_come)(const struct control *),
                         struct interrupt interrupt, struct error *error)
{
    double next_notice = notice_period;
    enum status status = STATUS_OK;
    pthread_mutex_lock(&control->mutex);
    while (status == STATUS_OK && !control->ended && !has_come(control)) {
        if (control->epoch == 0)
            status = mind_assembly(control, &next_notice, error);
        if (status != STATUS_OK || condition_wait_until(&control->changed, &control->mutex,
                                                        clock_now() + INTERRUPT_PERIOD))
            continue;
        pthread_mutex_unlock(&control->mutex);
        status = interrupt_check(interrupt, error);
        pthread_mutex_lock(&control->mutex);
    }
    if (control->ended) {
        *error = control->verdict;
        status = error->status;
    } else if (status == STATUS_OK) {
        status = STATUS_PENDING;
    }
    pthread_mutex_unlock(&control->mutex);
    return status;
}

static bool has_contact(const struct control *control)
{
    return control->contacted;
}

static bool has_roster(const struct control *control)
{
    return control->next_roster != NULL;
}

static bool never(const struct control *control)
{
    (void)control;
    return false;
}

enum status control_await_contact(struct control *control, struct interrupt interrupt,
                                  char address[ADDRESS_SIZE], struct error *error)
{
    enum status status = await(control, has_contact, interrupt, error);
    pthread_mutex_lock(&control->mutex);
    memcpy(address, control->address, ADDRESS_SIZE);
    pthread_mutex_unlock(&control->mutex);
    return status == STATUS_PENDING ? STATUS_OK : status;
}

enum status control_await(struct control *control, struct interrupt interrupt, struct error *error)
{
    return await(control, has_roster, interrupt, error);
}

enum status control_leave(struct control *control, struct error *error)
{
    control_send(control, EMPTY_ENVELOPE(GOODBYE, goodbye));
    return await(control, never, (struct interrupt){0}, error);
}

void control_follow(struct control *control, struct loop *loop, struct task *task)
{
    pthread_mutex_lock(&control->mutex);
    control->follower_loop = loop;
    control->follower = task;
    if (loop && has_roster(control))
        loop_post(loop, task);
    pthread_mutex_unlock(&control->mutex);
}

bool control_epoch_is_over(struct control *control)
{
    pthread_mutex_lock(&control->mutex);
    bool over = has_roster(control) || control->ended;
    pthread_mutex_unlock(&control->mutex);
    return over;
}

struct roster *control_take_roster(struct control *control)
{
    pthread_mutex_lock(&control->mutex);
    struct roster *roster = control->next_roster;
    control->next_roster = NULL;
    control->epoch = roster->epoch;
    control->reported_link_fault = false;
    pthread_mutex_unlock(&control->mutex);
    return roster;
}

struct fault_sink control_fault_sink(struct control *control)
{
    return (struct fault_sink){report, control};
}

static enum status check_failed(void *owner, struct error *error)
{
    struct control *control = owner;
    pthread_mutex_lock(&control->mutex);
    enum status status = control->verdict.status;
    if (status != STATUS_OK)
        *error = control->verdict;
    pthread_mutex_unlock(&control->mutex);
    return status;
}

struct interrupt control_interrupt(struct control *control)
{
    return (struct interrupt){check_failed, control};
}

enum status control_fail(struct control *control, struct error *error)
{
    pthread_mutex_lock(&control->mutex);
    error_prefix(error, "%s ", control->label);
    pthread_mutex_unlock(&control->mutex);
    error->link_fault = (struct link_fault){0};
    report(control, error);

    /* The scheduler answers a report at once, or its silence becomes the verdict. */
    pthread_mutex_lock(&control->mutex);
    while (!control->ended)
        pthread_cond_wait(&control->changed, &control->mutex);
    if (control->verdict.status != STATUS_OK)
        *error = control->verdict;
    pthread_mutex_unlock(&control->mutex);
    return error->status;
}
