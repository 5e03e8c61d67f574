/* gradsum-server: a server that takes signals. */
#include <math.h>
#include <poll.h>

#include "common/base/clock.h"
#include "common/node/daemon.h"
#include "server/server.h"

/* Between a persistent server's tries. It grows while they lead to no work. */
static const double shortest_pause = 0.25, longest_pause = 4;

/* Told to stop, it goes on summing until the workers have been told to do without it. */
static enum status await_end(struct member *member, struct interrupt stop, struct error *error)
{
    if (member_await_end(member, stop, error) == STATUS_OK)
        return STATUS_OK;
    loop_lock(member->mesh.loops[0]);
    enum member_state state = member->state;
    loop_unlock(member->mesh.loops[0]);
    if (state == MEMBER_JOINING)
        return member_fail(member, error);
    member_leave(member, (Gs__Goodbye)GS__GOODBYE__INIT);
    return member_await_end(member, (struct interrupt){0}, error);
}

static enum status serve(const struct settings *settings, struct interrupt stop,
                         struct error *error)
{
    struct server_node server;
    enum status status = server_start(&server, settings, error);
    if (status == STATUS_OK)
        status = await_end(&server.member, stop, error);
    server_close(&server);
    return status;
}

enum outcome {
    OUTCOME_FINAL, /* the verdict is the process's */
    OUTCOME_UNUSED,
    OUTCOME_SERVED,
};

/* Told to stop while it is idle, it has nothing to report to anyone. */
static enum outcome await_outcome(struct member *member, struct interrupt stop,
                                  struct error *verdict)
{
    bool is_stopped = member_await_end(member, stop, verdict) != STATUS_OK &&
                      member_check(member, verdict) == STATUS_OK;
    bool is_answered = control_has_joined(member->control);
    if (is_stopped && is_answered)
        await_end(member, stop, verdict);
    else if (is_stopped)
        verdict->status = STATUS_OK;

    /* A failure that comes from no scheduler is its own: a wrong secret, or a port that is taken.
     */
    if (is_stopped || (!is_answered && verdict->status != STATUS_PEER))
        return OUTCOME_FINAL;
    loop_lock(member->mesh.loops[0]);
    bool has_served = member->roster != NULL;
    loop_unlock(member->mesh.loops[0]);
    return has_served ? OUTCOME_SERVED : OUTCOME_UNUSED;
}

static enum outcome serve_attempt(const struct settings *settings, struct interrupt stop,
                                  struct error *verdict)
{
    struct server_node server;
    enum outcome outcome = OUTCOME_FINAL;
    if (server_start(&server, settings, verdict) == STATUS_OK)
        outcome = await_outcome(&server.member, stop, verdict);
    server_close(&server);
    return outcome;
}

static void log_end(enum outcome outcome, const struct error *verdict)
{
    if (verdict->status == STATUS_OK)
        log_warning("an attempt has finished");
    else if (outcome == OUTCOME_SERVED)
        log_warning("an attempt has failed: %s", verdict->message);
    else
        log_warning("waiting for the next attempt, as %s", verdict->message);
}

static bool is_stopped_within(struct interrupt stop, double seconds)
{
    struct error signal;
    double deadline = clock_now() + seconds;
    while (interrupt_check(stop, &signal) == STATUS_OK) {
        if (clock_now() >= deadline)
            return false;
        poll(NULL, 0, clock_ms_until(fmin(deadline, clock_now() + INTERRUPT_PERIOD)));
    }
    return true;
}

static enum status persist(const struct settings *given, struct interrupt stop, struct error *error)
{
    struct settings settings = *given;
    settings.join_timeout = INFINITY;
    struct error previous = {.status = STATUS_OK};
    double pause = shortest_pause;
    do {
        enum outcome outcome = serve_attempt(&settings, stop, error);
        if (outcome == OUTCOME_FINAL)
            return error->status;
        if (outcome == OUTCOME_SERVED || strcmp(error->message, previous.message) != 0)
            log_end(outcome, error);
        previous = *error;
        pause = outcome == OUTCOME_SERVED ? shortest_pause : fmin(2 * pause, longest_pause);
    } while (!is_stopped_within(stop, pause));
    return STATUS_OK;
}

int main(int argc, char **argv)
{
    static const struct cli_command command = {
        .name = "gradsum-server",
        .usage = "[--persist]",
        .summary = "Sums a share of a job's tensors, and exits when the job ends.\n"
                   "It may join a running job, and SIGTERM makes it leave one.\n"
                   "The environment configures it; see docs/reference/settings.md.",
        .example = "DMLC_NUM_WORKER=4 DMLC_NUM_SERVER=2 DMLC_PS_ROOT_URI=node0 "
                   "DMLC_PS_ROOT_PORT=9000 gradsum-server",
    };
    return daemon_main(&(struct daemon){ROLE_SERVER, command, serve, persist}, argc, argv);
}
