#include "scheduler/port/service.h"

#include <stdlib.h>
#include <zmq.h>

#include "common/base/clock.h"
#include "common/base/descriptors.h"
#include "common/net/socket.h"
#include "proto/quotas.h"
#include "scheduler/port/listener.h"
#include "scheduler/scheduler.h"

struct service {
    const struct settings *settings;
    struct listener listener;
    struct scheduler *scheduler;
    uint32_t room; /* for descriptors */

    bool must_exit;
    struct error failure; /* its own, as opposed to a job's */
};

static bool send_packed(void *owner, uint64_t token, struct packed packed)
{
    void *socket = ((struct service *)owner)->listener.channel.socket;
    return zmq_send(socket, &token, sizeof token, ZMQ_SNDMORE | ZMQ_DONTWAIT) >= 0 &&
           zmq_send(socket, packed.bytes, packed.size, ZMQ_DONTWAIT) >= 0;
}

static enum status renew_scheduler(struct service *service, struct error *error)
{
    scheduler_destroy(service->scheduler);
    service->scheduler = NULL;
    return scheduler_create(service->settings, (struct outbox){send_packed, service}, clock_now(),
                            &service->scheduler, error);
}

static enum status start(struct service *service, const struct settings *settings, bool waits,
                         struct error *error)
{
    service->settings = settings;
    TRY(listener_open(&service->listener, settings, waits, error));
    return renew_scheduler(service, error);
}

enum status service_open(const struct settings *settings, bool waits, struct service **created,
                         struct error *error)
{
    struct service *service = calloc(1, sizeof *service);
    if (!service)
        return FAIL_MEMORY(error, "the scheduler");
    enum status status = start(service, settings, waits, error);
    if (status != STATUS_OK)
        service_close(service);
    else
        *created = service;
    return status;
}

/* The status names hosts, ports and tensors. */
static bool may_look(const struct service *service, struct sender sender)
{
    return service->listener.checker || socket_peer_is_local(sender.fd);
}

static void refuse_look(struct service *service, struct sender sender)
{
    Gs__End end = GS__END__INIT;
    end.status = STATUS_SETTING;
    end.message = "a job without a secret shows its status only on the scheduler's host";
    outbox_send((struct outbox){send_packed, service}, sender.token, ENVELOPE(END, end, &end));
}

static void deliver(struct service *service, struct sender sender, Gs__Envelope *envelope)
{
    if (envelope->body_case == GS__ENVELOPE__BODY_LOOK && !may_look(service, sender)) {
        refuse_look(service, sender);
        message_free(envelope);
        return;
    }
    bool joins =
        envelope->body_case == GS__ENVELOPE__BODY_JOIN ||
        (envelope->body_case == GS__ENVELOPE__BODY_HEARTBEAT && envelope->heartbeat->resumes);
    scheduler_receive(service->scheduler, sender.token, envelope, clock_now());
    const char *address = joins ? scheduler_address_of(service->scheduler, sender.token) : NULL;
    if (address)
        listener_admit(&service->listener, sender.fd, address);
}

/* False if it had to leave some, so that a stranger who never pauses can be stopped. */
static bool deliver_mail(struct service *service)
{
    struct sender sender;
    Gs__Envelope *envelope = NULL;
    double deadline = clock_now() + INTERRUPT_PERIOD;
    while (clock_now() < deadline) {
        if (!message_receive(service->listener.channel.socket, &sender, &envelope))
            return true;
        if (envelope)
            deliver(service, sender, envelope);
    }
    return false;
}

/* ZeroMQ stops accepting, without a word, at the limit on open files. */
static enum status make_room(struct service *service, struct error *error)
{
    uint32_t expected = scheduler_expected_nodes(service->scheduler) + MAX_STRANGERS;
    if (expected <= service->room)
        return STATUS_OK;
    TRY(descriptors_reserve(expected - service->room, error));
    service->room = expected;
    return STATUS_OK;
}

static void give_up(struct service *service, struct error *cause, double now)
{
    error_prefix(cause, "the scheduler ");
    service->must_exit = true;
    if (cause->status != STATUS_ABORTED || scheduler_is_busy(service->scheduler))
        service->failure = *cause;
    scheduler_end(service->scheduler, cause, now);
}

enum status service_run(struct service *service, struct interrupt stop, struct error *error)
{
    double next_check = 0;
    while (!scheduler_finished(service->scheduler, clock_now(), error)) {
        listener_wait(&service->listener, next_check);
        bool has_read_all = deliver_mail(service);
        double now = clock_now();
        strangers_evict(&service->listener.strangers,
                        scheduler_expected_nodes(service->scheduler) + MAX_STRANGERS, now);
        if (now < next_check)
            continue;
        next_check = now + INTERRUPT_PERIOD;
        strangers_silence(&service->listener.strangers);
        if (has_read_all) /* or a node might be judged silent that is not */
            scheduler_tick(service->scheduler, now);
        if (interrupt_check(stop, error) != STATUS_OK || make_room(service, error) != STATUS_OK)
            give_up(service, error, now);
    }
    return error->status;
}

enum status service_persist(struct service *service, struct interrupt stop, struct error *error)
{
    while (!service->must_exit) {
        TRY(renew_scheduler(service, error));
        scheduler_persist(service->scheduler);
        service_run(service, stop, error);
    }
    *error = service->failure;
    return error->status;
}

void service_close(struct service *service)
{
    if (!service)
        return;
    scheduler_destroy(service->scheduler);
    listener_close(&service->listener);
    free(service);
}
