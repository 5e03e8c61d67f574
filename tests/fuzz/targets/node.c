/* The scheduler's messages to a worker. Each has a byte for what the worker does before it comes,
 * as `enum deed` says, and its length. */
#include <math.h>
#include <string.h>
#include <sys/random.h>

#include "common/node/line.h"
#include "tests/fuzz/rig/fuzz.h"
#include "worker/lib/intake/intake.h"

enum deed {
    ALLREDUCE = 1,
    PUSH_PULL = 2, /* of a tensor named "a", */
    NAMES = 4,     /* or of a later letter, by this many each */
};

struct worker {
    struct control *control;
    struct intake intake;
    struct roster *roster; /* the first */
    struct mesh mesh;
    struct task task;
};

static struct line_hooks line;
static uint64_t answers;

/* The token is 1. */
WRAP(ssize_t, getrandom)(void *bytes, size_t size, unsigned flags)
{
    (void)flags;
    memset(bytes, 0, size);
    return (ssize_t)size;
}

WRAP(enum status, line_open)
(const struct line_params *params, struct line **created, struct error *error)
{
    (void)created, (void)error;
    line = params->hooks;
    return STATUS_OK;
}

WRAP(void, line_close)(struct line *closed)
{
    (void)closed;
}

/* The scheduler would hang up on a longer one. */
WRAP(void, line_send)(struct line *sender, const Gs__Envelope *envelope)
{
    (void)sender;
    REQUIRE(gs__envelope__get_packed_size(envelope) <= MAX_REQUEST_BYTES);
    answers++;
}

static void submit(struct worker *worker, enum collective collective, const char *name)
{
    struct request *request = request_create();
    struct error error;
    REQUIRE(request);
    request->description = (struct description){.count = 1, .collective = collective};
    accepted(intake_submit(&worker->intake, request, name, 0, &error), &error);
    request_release(request);
}

/* The pipeline keeps tensors by their ids. */
static void take_ready(struct worker *worker)
{
    struct request_list ready = {0};
    struct error error;
    REQUIRE(intake_take_ready(&worker->intake, &ready, &error) == STATUS_OK);
    for (const struct request *request; (request = request_list_take(&ready, NULL));)
        REQUIRE(request->description.subject < MAX_TENSORS);
}

static void follow_roster(struct worker *worker)
{
    struct error error;
    if (!control_epoch_is_over(worker->control) ||
        control_await(worker->control, (struct interrupt){0}, &error) != STATUS_PENDING)
        return;
    struct roster *roster = control_take_roster(worker->control);
    if (worker->roster) {
        roster_free(roster);
        return;
    }
    worker->mesh.roster = worker->roster = roster;
    intake_attach(&worker->intake, &worker->mesh, worker->control, &worker->task);
}

/* Whoever asks a worker something is waiting for the answer. */
static bool deliver(struct worker *worker, struct input message)
{
    Gs__Envelope *envelope = gs__envelope__unpack(NULL, message.size, message.bytes);
    if (!envelope)
        return false;
    Gs__Envelope__BodyCase kind = envelope->body_case;
    bool asks = kind == GS__ENVELOPE__BODY_STATUS_QUERY || kind == GS__ENVELOPE__BODY_PING ||
                kind == GS__ENVELOPE__BODY_END ||
                (kind == GS__ENVELOPE__BODY_STALL_QUERY && worker->roster);
    answers = 0;
    line.heard(line.owner, envelope);
    REQUIRE(answers <= 1 && answers >= asks);
    message_free(envelope);

    /* A trace's times are shifted by it, and written as whole microseconds. */
    struct clock_offset offset = control_clock_offset(worker->control);
    REQUIRE(fabs(offset.seconds) < 1e12 && offset.error >= 0 && offset.error < 1e12);
    return true;
}

/* True if the job has ended well. */
bool fuzz(struct input input)
{
    static const struct settings settings = {.join_timeout = 60, .trace = true};
    static struct loop *loop;
    struct error error;
    log_configure(LOG_FATAL, false);
    REQUIRE(loop || loop_create(&loop, &error) == STATUS_OK);
    struct worker worker = {.mesh = {.loop_count = 1, .loops = &loop}};
    intake_init(&worker.intake);
    const struct control_params params = {&settings, "nowhere", "the scheduler", "a worker",
                                          intake_hooks(&worker.intake)};
    REQUIRE(control_open(&params, &worker.control, &error) == STATUS_OK);
    worker.mesh.faults = control_fault_sink(worker.control);

    bool all_taken = true;
    while (input.size > 0) {
        uint8_t deed = take_byte(&input);
        if (worker.roster && deed & ALLREDUCE)
            submit(&worker, COLLECTIVE_ALLREDUCE, NULL);
        if (worker.roster && deed & PUSH_PULL)
            submit(&worker, COLLECTIVE_PUSH_PULL, (char[]){(char)('a' + deed / NAMES % 26), 0});
        all_taken &= deliver(&worker, take_bytes(&input, take_byte(&input)));
        follow_roster(&worker);
        take_ready(&worker);
    }

    /* The callers hear the verdict that the client has. */
    bool has_ended = control_epoch_is_over(worker.control);
    enum status verdict =
        has_ended ? control_await(worker.control, (struct interrupt){0}, &error) : STATUS_OK;
    bool ended_well = accepted(verdict, &error) && has_ended;
    REQUIRE(intake_check(&worker.intake, &error) == verdict);
    loop_clear(loop);
    intake_fail_all(&worker.intake);
    intake_free(&worker.intake);
    control_close(worker.control);
    roster_free(worker.roster);
    return all_taken && ended_well;
}
