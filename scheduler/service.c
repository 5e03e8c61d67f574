#include "scheduler/service.h"

#include <errno.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <zmq.h>

#include "common/base/clock.h"
#include "common/control/member.h"
#include "common/net/socket.h"
#include "scheduler/scheduler.h"

#define MAX_MESSAGE_BYTES (16 * KIB)

struct service {
    struct channel channel;
    struct scheduler *scheduler;
};

static void send_packed(void *owner, uint64_t token, struct packed packed)
{
    struct service *service = owner;
    zmq_send(service->channel.socket, &token, sizeof token, ZMQ_SNDMORE | ZMQ_DONTWAIT);
    zmq_send(service->channel.socket, packed.bytes, packed.size, ZMQ_DONTWAIT);
}

static void choose_endpoint(char endpoint[ENDPOINT_SIZE], const struct settings *settings)
{
    if (!settings_distributed(settings)) {
        endpoint_for_machine(endpoint, settings);
        return;
    }
    /* A name may stand for a service in front of this host, or resolve to loopback only here. */
    const char *host = settings->scheduler_host;
    if (strcmp(host, "localhost") == 0)
        host = "127.0.0.1";
    else if (settings->kubernetes || !address_is_numeric(host))
        host = strchr(host, ':') ? "::" : "*";
    endpoint_for_tcp(endpoint, host, settings->scheduler_port);
}

/* The scheduler of the job's previous attempt may still be giving its verdict. */
static enum status bind_patiently(void *socket, const char *endpoint, struct error *error)
{
    const int retry_ms = 50;
    double deadline = clock_now() + 2;
    while (zmq_bind(socket, endpoint) != 0) {
        if (errno != EADDRINUSE || clock_now() > deadline)
            return FAIL_ERRNO(error, "the scheduler cannot listen at %s", endpoint);
        poll(NULL, 0, retry_ms);
    }
    return STATUS_OK;
}

static enum status start(struct service *service, const struct settings *settings,
                         struct error *error)
{
    char endpoint[ENDPOINT_SIZE];
    choose_endpoint(endpoint, settings);
    TRY(channel_open(&service->channel, ZMQ_ROUTER, endpoint, MAX_MESSAGE_BYTES, error));
    const int on = 1;
    zmq_setsockopt(service->channel.socket, ZMQ_ROUTER_HANDOVER, &on, sizeof on);
    TRY(bind_patiently(service->channel.socket, endpoint, error));
    struct postman postman = {send_packed, service};
    return scheduler_create(settings, postman, clock_now(), &service->scheduler, error);
}

enum status service_open(const struct settings *settings, struct service **created,
                         struct error *error)
{
    struct service *service = calloc(1, sizeof *service);
    if (!service)
        return FAIL_MEMORY(error, "the scheduler");
    enum status status = start(service, settings, error);
    if (status != STATUS_OK)
        service_close(service);
    else
        *created = service;
    return status;
}

/* All that has arrived is read before anyone is judged silent. */
static void deliver_mail(struct service *service)
{
    uint64_t token = 0;
    Gs__Envelope *envelope = NULL;
    while (message_receive(service->channel.socket, &token, &envelope)) {
        if (envelope)
            scheduler_receive(service->scheduler, token, envelope, clock_now());
    }
}

/* ZeroMQ stops accepting, without a word, at the limit on open files. */
static enum status make_room(struct service *service, uint32_t *room, struct error *error)
{
    uint32_t expected = scheduler_expected_nodes(service->scheduler);
    if (expected > *room)
        TRY(descriptors_reserve(expected - *room, error));
    *room = expected;
    return STATUS_OK;
}

enum status service_run(struct service *service, struct interrupt stop, struct error *error)
{
    zmq_pollitem_t item = {.socket = service->channel.socket, .events = ZMQ_POLLIN};
    uint32_t room = 0;
    double next_check = 0;
    while (!scheduler_finished(service->scheduler, clock_now(), error)) {
        zmq_poll(&item, 1, clock_ms_until(next_check));
        deliver_mail(service);
        double now = clock_now();
        if (now < next_check)
            continue;
        next_check = now + INTERRUPT_PERIOD;
        scheduler_tick(service->scheduler, now);
        if (interrupt_check(stop, error) != STATUS_OK ||
            make_room(service, &room, error) != STATUS_OK) {
            error_prefix(error, "the scheduler ");
            scheduler_end(service->scheduler, error, now);
        }
    }
    return error->status;
}

void service_close(struct service *service)
{
    if (!service)
        return;
    scheduler_destroy(service->scheduler);
    channel_close(&service->channel);
    free(service);
}
