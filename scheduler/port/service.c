#include "scheduler/port/service.h"

#include <stdlib.h>
#include <unistd.h>
#include <zmq.h>

#include "common/base/clock.h"
#include "common/base/descriptors.h"
#include "common/launch/registry.h"
#include "common/net/socket.h"
#include "proto/quotas.h"
#include "scheduler/port/forwarding.h"
#include "scheduler/port/listener.h"
#include "scheduler/scheduler.h"

struct service {
    const struct settings *settings;
    struct listener listener;
    struct scheduler *scheduler;
    uint32_t room; /* for descriptors */

    struct beacon beacon;
    struct forwarder forwarder;
    bool is_hosted, persists, is_listed;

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
    struct scheduler *renewed = NULL;
    TRY(scheduler_create(service->settings, (struct outbox){send_packed, service}, clock_now(),
                         &renewed, error));
    scheduler_destroy(service->scheduler);
    service->scheduler = renewed;
    if (service->persists)
        scheduler_persist(renewed);
    return STATUS_OK;
}

/* `status` is the listener's. */
static enum status start(struct service *service, enum status status, struct service **created,
                         struct error *error)
{
    if (status == STATUS_OK)
        status = renew_scheduler(service, error);
    if (status != STATUS_OK)
        service_close(service);
    else
        *created = service;
    return status;
}

enum status service_open(const struct settings *settings, bool waits, struct service **created,
                         struct error *error)
{
    struct service *service = calloc(1, sizeof *service);
    if (!service)
        return FAIL_MEMORY(error, "the scheduler");
    service->settings = settings;
    return start(service, listener_open(&service->listener, settings, waits, error), created,
                 error);
}

enum status service_open_deputy(const struct settings *settings, int fd, struct own_worker own,
                                struct service **created, struct error *error)
{
    struct service *service = calloc(1, sizeof *service);
    if (!service) {
        close(fd);
        return FAIL_MEMORY(error, "the scheduler");
    }
    service->settings = settings;
    TRY(start(service, listener_adopt(&service->listener, settings, fd, error), created, error));
    scheduler_deputize(service->scheduler, own);
    return STATUS_OK;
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

static void hear_move(struct service *service, Gs__Envelope *move)
{
    struct error ignored;
    if (service->listener.checker &&
        (service->forwarder.move || (scheduler_give_way(service->scheduler, move) &&
                                     renew_scheduler(service, &ignored) == STATUS_OK)))
        forwarder_follow(&service->forwarder, move, clock_now());
    else
        message_free(move);
}

static void deliver(struct service *service, struct sender sender, Gs__Envelope *envelope)
{
    if (envelope->body_case == GS__ENVELOPE__BODY_MOVED) {
        hear_move(service, envelope);
        return;
    }
    struct error ignored;
    if (service->forwarder.move) {
        if (forwarder_answer(&service->forwarder, (struct outbox){send_packed, service},
                             sender.token, envelope)) {
            message_free(envelope);
            return;
        }
        renew_scheduler(service, &ignored); /* so that its wait for the nodes starts now */
    }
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

/* `verdict` is NULL while the job runs. */
static void announce_move(struct service *service, const struct error *verdict)
{
    Gs__Moved moved;
    Gs__End end = GS__END__INIT;
    if (!scheduler_describe_move(service->scheduler, &moved))
        return;
    if (!service->is_listed)
        registry_publish_deputy(service->settings, moved.address, (int)moved.port);
    service->is_listed = true;
    if (verdict) {
        end.status = verdict->status;
        end.message = (char *)verdict->message;
        moved.end = &end;
    }
    beacon_send(&service->beacon, service->settings, &moved, clock_now());
}

static bool is_finished(struct service *service, struct error *verdict)
{
    if (service->forwarder.move)
        return forwarder_is_finished(&service->forwarder, service->settings, clock_now(), verdict);
    return scheduler_finished(service->scheduler, clock_now(), verdict);
}

enum status service_run(struct service *service, struct interrupt stop, struct error *error)
{
    double next_check = 0;
    while (!is_finished(service, error)) {
        listener_wait(&service->listener, next_check);
        bool has_read_all = deliver_mail(service);
        announce_move(service, NULL);
        double now = clock_now();
        strangers_evict(&service->listener.strangers,
                        scheduler_expected_nodes(service->scheduler) + MAX_STRANGERS, now);
        if (now < next_check)
            continue;
        next_check = now + INTERRUPT_PERIOD;
        strangers_silence(&service->listener.strangers);
        if (has_read_all &&
            !service->forwarder.move) /* or a node might be judged silent that is not */
            scheduler_tick(service->scheduler, now);
        if (interrupt_check(stop, error) == STATUS_OK && make_room(service, error) == STATUS_OK)
            continue;
        if (service->forwarder.move ||
            (service->is_hosted && scheduler_may_be_succeeded(service->scheduler))) {
            service->must_exit = true;
            return error->status = STATUS_OK;
        }
        give_up(service, error, now);
    }
    forwarder_stop(&service->forwarder);
    announce_move(service, error);
    return error->status;
}

void service_host(struct service *service, struct interrupt stop)
{
    struct error verdict; /* this process hears it as every other does */
    service->is_hosted = true;
    service_run(service, stop, &verdict);
}

enum status service_persist(struct service *service, struct interrupt stop, struct error *error)
{
    service->persists = true;
    while (!service->must_exit) {
        TRY(renew_scheduler(service, error));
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
    channel_close(&service->beacon.channel);
    forwarder_stop(&service->forwarder);
    if (service->is_listed)
        registry_withdraw();
    free(service);
}
