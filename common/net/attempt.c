#include "common/net/attempt.h"

#include <errno.h>
#include <sys/socket.h>
#include <unistd.h>

#include "common/base/descriptors.h"
#include "common/control/timing.h"
#include "common/net/encryption.h"
#include "common/net/socket.h"
#include "common/net/transport/encrypted.h"
#include "common/net/transport/long_path.h"
#include "common/net/transport/tcp.h"

enum {
    MOST_DESCRIPTORS = 4 /* that a transport opens for one connection */
};

static bool is_elsewhere(const struct attempt *attempt)
{
    return attempt->route.params.loop && attempt->route.params.loop != attempt->params->loop;
}

static void lock(const struct attempt *attempt)
{
    if (is_elsewhere(attempt))
        loop_lock(attempt->route.params.loop);
}

static void unlock(const struct attempt *attempt)
{
    if (is_elsewhere(attempt))
        loop_unlock(attempt->route.params.loop);
}

static bool adopt(struct attempt *attempt, int fd, enum attempt_stage stage)
{
    struct error ignored;
    attempt->stage = stage;
    attempt->greeting = (struct greeting){.fd = fd, .dialled = stage == ATTEMPT_CONNECTING};
    socket_tune(fd, timing_data_silence(attempt->params->settings->timeout));
    return loop_watch(attempt->params->loop, fd, &attempt->watch, &ignored) == STATUS_OK;
}

bool attempt_dial(struct attempt *attempt, struct hello hello)
{
    int fd = socket_connect(attempt->route.peer.address, attempt->route.peer.port);
    bool is_open = fd >= 0 && adopt(attempt, fd, ATTEMPT_CONNECTING);
    attempt->greeting.own = hello;
    return is_open;
}

bool attempt_accept(struct attempt *attempt, int fd)
{
    return adopt(attempt, fd, ATTEMPT_GREETING);
}

static struct hello reply_to(struct hello hello)
{
    uint32_t from = hello.from;
    hello.from = hello.to;
    hello.to = from;
    return hello;
}

static bool say_hello(struct attempt *attempt, struct hello hello)
{
    if (encryption_is_asked_on(attempt->params->settings, attempt->greeting.fd))
        hello.flags |= HELLO_ENCRYPTS;
    return greeting_say_hello(&attempt->greeting, hello);
}

bool attempt_answer(struct attempt *attempt)
{
    return say_hello(attempt, reply_to(attempt->greeting.heard.hello));
}

/* The socket is no longer the attempt's to watch or close. */
static int release(struct attempt *attempt)
{
    loop_unwatch(attempt->params->loop, attempt->greeting.fd);
    attempt->stage = ATTEMPT_IDLE;
    return attempt->greeting.fd;
}

void attempt_reset(struct attempt *attempt)
{
    if (attempt->stage != ATTEMPT_IDLE && attempt->conn)
        release(attempt);
    else if (attempt->stage != ATTEMPT_IDLE)
        close(release(attempt));
    if (attempt->conn) {
        lock(attempt);
        attempt->conn->ops->destroy(attempt->conn);
        unlock(attempt);
    }
    attempt->conn = NULL;
}

static enum attempt_news succeed(struct attempt *attempt)
{
    attempt->route.made(&attempt->route, attempt->conn);
    attempt->conn = NULL;
    return ATTEMPT_SUCCEEDED;
}

static enum attempt_news blame_link(const struct attempt *attempt, struct error *error)
{
    error->link_fault = (struct link_fault){LINK_FAULT_FAILED, attempt->route.peer.index};
    return ATTEMPT_FAILED;
}

/* A new socket always has room for these few bytes. */
static enum attempt_news say(struct attempt *attempt, const void *bytes, size_t count,
                             enum attempt_stage next)
{
    attempt->stage = next;
    attempt->heard_bytes = 0;
    return send(attempt->greeting.fd, bytes, count, MSG_NOSIGNAL) == (ssize_t)count ? ATTEMPT_WAITS
                                                                                    : ATTEMPT_BROKE;
}

/* False, with errno set, until `count` bytes have come. */
static bool hear(struct attempt *attempt, size_t count)
{
    while (attempt->heard_bytes < count) {
        ssize_t got = recv(attempt->greeting.fd, (char *)&attempt->heard + attempt->heard_bytes,
                           count - attempt->heard_bytes, 0);
        if (got == 0)
            errno = ECONNRESET;
        if (got <= 0)
            return false;
        attempt->heard_bytes += (size_t)got;
    }
    return true;
}

static enum status open_tcp(struct attempt *attempt, struct error *error)
{
    const struct greeting *greeting = &attempt->greeting;
    const struct conn_params *params = &attempt->route.params;
    if (!((greeting->own.flags | greeting->heard.hello.flags) & HELLO_ENCRYPTS))
        return tcp_create(params, release(attempt), &attempt->conn, error);
    char peer[ADDRESS_SIZE] = "a peer";
    address_of_peer(greeting->fd, peer);
    TRY(encryption_check_secret(attempt->params->settings, peer, error));
    struct connection_keys keys = greeting_keys(greeting, &attempt->params->key);
    return encrypted_create(params, release(attempt), &keys, &attempt->conn, error);
}

static enum attempt_news open_transport(struct attempt *attempt, struct error *error)
{
    const struct route *route = &attempt->route;
    int fd = attempt->greeting.fd;
    attempt->route.round_trip = socket_round_trip(fd);
    if (route->purpose == PURPOSE_TRIAL)
        return succeed(attempt);
    attempt->route.params.is_long = route->may_be_long && route->round_trip >= LONG_ROUND_TRIP;
    if (route->params.is_long)
        long_path_choose_congestion(fd);
    if (socket_set_congestion(fd, attempt->params->settings->congestion, error) != STATUS_OK)
        return ATTEMPT_FAILED;
    /* The room that was made for the epoch is one socket for each of its lanes' connections. */
    if ((route->transport || route->purpose != PURPOSE_LANE) &&
        descriptors_reserve(MOST_DESCRIPTORS, error) != STATUS_OK)
        return ATTEMPT_FAILED;
    if (!route->transport)
        return open_tcp(attempt, error) == STATUS_OK ? succeed(attempt) : ATTEMPT_FAILED;
    union offer offer;
    memset(&offer, 0, sizeof offer);
    if (route->transport->open(&route->params, fd, &attempt->conn, &offer, error) != STATUS_OK)
        return route->purpose == PURPOSE_GAUGE && !settings_require_rdma(attempt->params->settings)
                   ? blame_link(attempt, error) /* it was only a trial of RDMA */
                   : ATTEMPT_FAILED;
    return say(attempt, &offer, sizeof offer, ATTEMPT_OFFERING);
}

static enum attempt_news take_offer(struct attempt *attempt, struct error *error)
{
    if (!hear(attempt, sizeof attempt->heard))
        return errno == EAGAIN ? ATTEMPT_WAITS : ATTEMPT_BROKE;
    if (attempt->route.transport->accept(attempt->conn, &attempt->heard, error) != STATUS_OK)
        return blame_link(attempt, error);
    return say(attempt, &(char){OFFER_ACCEPTED}, 1, ATTEMPT_ACCEPTING);
}

static enum attempt_news take_acceptance(struct attempt *attempt, struct error *error)
{
    if (!hear(attempt, 1))
        return errno == EAGAIN ? ATTEMPT_WAITS : ATTEMPT_BROKE;
    release(attempt);
    if (attempt->route.transport->finish(attempt->conn, error) != STATUS_OK)
        return blame_link(attempt, error);
    return succeed(attempt);
}

/* For a peer that has proved itself. */
static enum attempt_news set_up(struct attempt *attempt, struct error *error)
{
    enum attempt_news news = ATTEMPT_WAITS;
    lock(attempt);
    if (attempt->stage == ATTEMPT_GREETING)
        news = open_transport(attempt, error);
    if (news == ATTEMPT_WAITS && attempt->stage == ATTEMPT_OFFERING)
        news = take_offer(attempt, error);
    if (news == ATTEMPT_WAITS && attempt->stage == ATTEMPT_ACCEPTING)
        news = take_acceptance(attempt, error);
    unlock(attempt);
    return news;
}

static bool prove(struct attempt *attempt)
{
    struct hello expected = reply_to(attempt->greeting.own);
    expected.flags |= attempt->greeting.heard.hello.flags & HELLO_ENCRYPTS;
    errno = EPROTO;
    return memcmp(&attempt->greeting.heard.hello, &expected, offsetof(struct hello, nonce)) == 0 &&
           greeting_prove(&attempt->greeting, &attempt->params->key);
}

static enum attempt_news greet(struct attempt *attempt, struct error *error)
{
    enum greeting_news news = greeting_hear(&attempt->greeting, &attempt->params->key);
    if (news == GREETING_HAS_HELLO && !attempt->greeting.dialled)
        return ATTEMPT_WAS_CALLED;
    if (news == GREETING_HAS_HELLO)
        news = prove(attempt) ? greeting_hear(&attempt->greeting, &attempt->params->key)
                              : GREETING_HAS_FAILED;
    if (news == GREETING_IS_DONE)
        return set_up(attempt, error);
    return news == GREETING_WAITS ? ATTEMPT_WAITS : ATTEMPT_BROKE;
}

enum attempt_news attempt_advance(struct attempt *attempt, struct error *error)
{
    if (attempt->stage == ATTEMPT_CONNECTING) {
        if (!say_hello(attempt, attempt->greeting.own))
            return errno == EAGAIN ? ATTEMPT_WAITS : ATTEMPT_BROKE;
        attempt->stage = ATTEMPT_GREETING;
    }
    if (attempt->stage == ATTEMPT_IDLE)
        return ATTEMPT_WAITS;
    return attempt->stage == ATTEMPT_GREETING ? greet(attempt, error) : set_up(attempt, error);
}
