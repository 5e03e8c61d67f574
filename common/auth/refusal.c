#include "common/auth/refusal.h"

#include <stdint.h>
#include <string.h>
#include <zmq.h>

#include "common/base/clock.h"
#include "common/base/util.h"

/* The start of a greeting in ZMTP 3, ZeroMQ's protocol. */
struct zmtp_greeting {
    uint8_t signature[10];
    uint8_t major, minor;
    char mechanism[20];
};

/* A STREAM socket gives the peer's id before each piece. An empty piece announces the connection,
 * and another its end. */
static bool swap_greetings(void *stream, struct zmtp_greeting *heard)
{
    static const struct zmtp_greeting own = {.signature = {0xff, [9] = 0x7f}, .major = 3};
    double deadline = clock_now() + 1;
    zmq_pollitem_t item = {.socket = stream, .events = ZMQ_POLLIN};
    size_t filled = 0;
    for (int piece = 0; filled < sizeof *heard; piece++) {
        char id[UINT8_MAX];
        if (zmq_poll(&item, 1, clock_ms_until(deadline)) <= 0)
            return false;
        int id_size = zmq_recv(stream, id, sizeof id, 0);
        int got = zmq_recv(stream, (char *)heard + filled, sizeof *heard - filled, 0);
        if (id_size < 0 || got < (piece > 0))
            return false;
        filled += (size_t)got;
        if (piece == 0 && zmq_send(stream, id, (size_t)id_size, ZMQ_SNDMORE | ZMQ_DONTWAIT) > 0)
            zmq_send(stream, &own, offsetof(struct zmtp_greeting, minor), ZMQ_DONTWAIT);
    }
    return heard->signature[0] == own.signature[0];
}

static bool hear_greeting(void *context, const char *endpoint, bool allows_ipv6,
                          struct zmtp_greeting *heard)
{
    void *stream = zmq_socket(context, ZMQ_STREAM);
    if (!stream)
        return false;
    zmq_setsockopt(stream, ZMQ_LINGER, &(int){0}, sizeof(int));
    zmq_setsockopt(stream, ZMQ_IPV6, &(int){allows_ipv6}, sizeof(int));
    bool greeted = zmq_connect(stream, endpoint) == 0 && swap_greetings(stream, heard);
    zmq_close(stream);
    return greeted;
}

const char *refusal_explain(void *context, const char *endpoint, bool allows_ipv6, bool has_secret)
{
    struct zmtp_greeting heard;
    if (!hear_greeting(context, endpoint, allows_ipv6, &heard))
        return NULL;
    if (strncmp(heard.mechanism, "CURVE", sizeof heard.mechanism) != 0)
        return has_secret ? "this node has a secret, but the scheduler has none" : NULL;
    return has_secret ? "their secrets differ" : "the job has a secret, but this node has none";
}
