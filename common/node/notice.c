#include "common/node/notice.h"

#include <limits.h>
#include <math.h>
#include <stdlib.h>
#include <unistd.h>
#include <zmq.h>

#include "common/control/message.h"

static void deliver(const char *endpoint, const struct secret *secret, struct packed packed,
                    double patience)
{
    const int patience_ms = (int)fmin(patience * 1e3, INT_MAX);
    const uint64_t stranger = (uint64_t)getpid() << 8 | 1;
    struct channel channel = {0};
    struct error ignored;
    if (channel_open(&channel, ZMQ_DEALER, endpoint, secret, &ignored) == STATUS_OK) {
        zmq_setsockopt(channel.socket, ZMQ_LINGER, &patience_ms, sizeof patience_ms);
        zmq_setsockopt(channel.socket, ZMQ_ROUTING_ID, &stranger, sizeof stranger);
        if (zmq_connect(channel.socket, endpoint) == 0)
            zmq_send(channel.socket, packed.bytes, packed.size, ZMQ_DONTWAIT);
    }
    channel_close(&channel);
}

void notice_send_within(const struct settings *settings, enum role role, const struct error *cause,
                        double patience)
{
    if (role == ROLE_SCHEDULER || !settings->scheduler_host[0] || settings->scheduler_port <= 0)
        return;
    char host[SETTING_TEXT_SIZE] = "unknown";
    gethostname(host, sizeof host - 1);
    struct error told = *cause;
    error_prefix(&told, "a %s (host %.80s) cannot join the job: ",
                 role == ROLE_WORKER ? "worker" : "server", host);

    Gs__Fault fault = GS__FAULT__INIT;
    fault.status = told.status;
    fault.message = told.message;
    fault.attempt = settings_attempt(settings);
    fault.job_name = (char *)settings->job_name;
    char endpoint[ENDPOINT_SIZE];
    endpoint_for_tcp(endpoint, settings->scheduler_host, settings->scheduler_port);
    struct packed packed = message_pack(ENVELOPE(FAULT, fault, &fault));
    if (packed.bytes)
        deliver(endpoint, &settings->secret, packed, patience);
    free(packed.bytes);
}
