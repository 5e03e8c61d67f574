#include "common/net/wiring.h"

#include <errno.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "common/auth/greeting.h"
#include "common/base/clock.h"
#include "common/base/descriptors.h"
#include "common/net/socket.h"

/* A peer that has yet to hear of this epoch hangs up, and is called again after this long. */
static const double redial_delay = 0.02;

/* A socket whose greeting is under way. */
struct attempt {
    struct wire *wire; /* NULL for an accepted socket, whose hello will say which it is */
    struct greeting greeting;
};

struct wiring {
    const struct wiring_params *params;
    const struct roster *roster;
    struct wire *wires;
    size_t wire_count;
    size_t missing_count;

    struct pollfd *polled; /* one for each attempt, then the listener */
    struct attempt *attempts;
    size_t attempt_count;
    size_t next_attempt;

    struct wire **undialled;
    size_t undialled_count;
    double dial_at;
};

static struct hello hello_for(const struct roster *roster, uint32_t lane, uint32_t from,
                              uint32_t to)
{
    return (struct hello){HELLO_MAGIC, PROTOCOL_VERSION, roster->job, roster->epoch, lane, from,
                          to,          .nonce = {0}};
}

static bool say_hello(const struct wiring *wiring, struct greeting *greeting,
                      const struct wire *wire)
{
    const struct roster *roster = wiring->roster;
    return greeting_say_hello(greeting, hello_for(roster, wire->lane, roster->self, wire->peer));
}

static bool is_hello_of(const struct wiring *wiring, const struct hello *heard,
                        const struct wire *wire)
{
    struct hello hello = hello_for(wiring->roster, wire->lane, wire->peer, wiring->roster->self);
    return memcmp(heard, &hello, offsetof(struct hello, nonce)) == 0;
}

static enum status fail_to_reach(const struct wiring *wiring, const struct wire *wire,
                                 struct error *error)
{
    const struct node *peer = &wiring->roster->nodes[wire->peer];
    const char *cause =
        errno == EKEYREJECTED ? "what answers there lacks the job's secret" : strerror(errno);
    error_set(error, STATUS_PEER, "cannot reach %s at %s port %d: %s", peer->label, peer->address,
              peer->port, cause);
    error->link_fault = (struct link_fault){LINK_FAULT_UNMADE, wire->peer};
    return STATUS_PEER;
}

static void drop(struct pollfd *polled)
{
    if (polled->fd >= 0)
        close(polled->fd);
    polled->fd = -1;
}

/* The first lap looks for a free slot. The second would also take that of an accepted socket which
 * has said no hello, and the third that of any accepted socket. */
static bool is_available(const struct wiring *wiring, size_t slot, size_t lap)
{
    const struct attempt *attempt = &wiring->attempts[slot];
    return wiring->polled[slot].fd < 0 ||
           (!attempt->wire && lap > (size_t)greeting_has_hello(&attempt->greeting));
}

static void add_attempt(struct wiring *wiring, int fd, struct wire *wire)
{
    size_t slot = wiring->next_attempt;
    for (size_t tried = 0; !is_available(wiring, slot, tried / wiring->attempt_count); tried++)
        slot = (slot + 1) % wiring->attempt_count;
    drop(&wiring->polled[slot]);
    wiring->polled[slot] = (struct pollfd){.fd = fd, .events = wire ? POLLOUT : POLLIN};
    wiring->attempts[slot] = (struct attempt){wire, {.fd = fd, .dialled = wire != NULL}};
    wiring->next_attempt = (slot + 1) % wiring->attempt_count;
}

static struct wire *find_inbound(const struct wiring *wiring, const struct hello *heard)
{
    for (struct wire *wire = wiring->wires; wire < wiring->wires + wiring->wire_count; wire++) {
        if (!wire->outbound && wire->fd < 0 && is_hello_of(wiring, heard, wire))
            return wire;
    }
    return NULL;
}

/* Moves an attempt on. False, with errno set, if it has failed. */
static bool advance(struct wiring *wiring, struct pollfd *polled, struct attempt *attempt)
{
    struct greeting *greeting = &attempt->greeting;
    if (attempt->wire && polled->events == POLLOUT) {
        polled->events = POLLIN;
        return say_hello(wiring, greeting, attempt->wire);
    }
    enum greeting_news news = greeting_hear(greeting, &wiring->params->key);
    if (news == GREETING_WAITS || news == GREETING_HAS_FAILED)
        return news == GREETING_WAITS;

    /* A hello alone reserves no wire, so a stranger cannot keep a peer from its place. */
    const struct hello *heard = &greeting->heard.hello;
    struct wire *wire = attempt->wire ? attempt->wire : find_inbound(wiring, heard);
    errno = EPROTO;
    if (!wire || !is_hello_of(wiring, heard, wire))
        return false;
    if (news == GREETING_HAS_HELLO)
        return wire->outbound ? greeting_prove(greeting, &wiring->params->key)
                              : say_hello(wiring, greeting, wire);
    wire->fd = polled->fd;
    polled->fd = -1;
    wiring->missing_count--;
    return true;
}

static enum status poll_once(struct wiring *wiring, struct error *error)
{
    double patience = wiring->undialled_count ? redial_delay : INTERRUPT_PERIOD;
    if (poll(wiring->polled, wiring->attempt_count + 1, (int)(patience * 1e3)) <= 0)
        return STATUS_OK;
    for (size_t i = 0; i < wiring->attempt_count; i++) {
        if (!wiring->polled[i].revents || advance(wiring, &wiring->polled[i], &wiring->attempts[i]))
            continue;
        struct wire *wire = wiring->attempts[i].wire;
        if (wire && errno != ECONNRESET && errno != EPIPE)
            return fail_to_reach(wiring, wire, error);
        if (wire)
            wiring->undialled[wiring->undialled_count++] = wire;
        drop(&wiring->polled[i]);
    }
    for (size_t i = 0; i < MAX_DATA_STRANGERS; i++) {
        int fd = accept4(wiring->params->listener, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);
        if (fd < 0)
            break;
        add_attempt(wiring, fd, NULL);
    }
    return STATUS_OK;
}

/* The end that connects knows more, so its wires are named first. */
static enum status fail_on_deadline(const struct wiring *wiring, struct error *error)
{
    const struct wire *missing = wiring->wires;
    for (const struct wire *wire = missing; wire < wiring->wires + wiring->wire_count; wire++) {
        if (wire->fd < 0 && (missing->fd >= 0 || (wire->outbound && !missing->outbound)))
            missing = wire;
    }
    errno = ETIMEDOUT;
    if (missing->outbound)
        return fail_to_reach(wiring, missing, error);
    const struct node *self = &wiring->roster->nodes[wiring->roster->self];
    error_set(error, STATUS_PEER, "got no connection from %s at %s port %d within %g s",
              wiring->roster->nodes[missing->peer].label, self->address, self->port,
              wiring->params->timeout);
    error->link_fault = (struct link_fault){LINK_FAULT_UNMADE, missing->peer};
    return STATUS_PEER;
}

static enum status dial(struct wiring *wiring, struct error *error)
{
    if (clock_now() < wiring->dial_at)
        return STATUS_OK;
    wiring->dial_at = clock_now() + redial_delay;
    for (size_t i = 0; i < wiring->undialled_count; i++) {
        struct wire *wire = wiring->undialled[i];
        const struct node *peer = &wiring->roster->nodes[wire->peer];
        int fd = socket_connect(peer->address, peer->port);
        if (fd < 0)
            return fail_to_reach(wiring, wire, error);
        add_attempt(wiring, fd, wire);
    }
    wiring->undialled_count = 0;
    return STATUS_OK;
}

static enum status connect_all(struct wiring *wiring, struct error *error)
{
    for (struct wire *wire = wiring->wires; wire < wiring->wires + wiring->wire_count; wire++) {
        if (wire->outbound)
            wiring->undialled[wiring->undialled_count++] = wire;
    }
    struct countdown countdown = countdown_start(wiring->params->timeout);
    while (wiring->missing_count > 0) {
        if (countdown_is_over(&countdown))
            return fail_on_deadline(wiring, error);
        TRY(interrupt_check(wiring->params->interrupt, error));
        TRY(dial(wiring, error));
        TRY(poll_once(wiring, error));
    }
    return STATUS_OK;
}

/* A server may count a wire as made before its proof has come back. */
static void end_attempts(struct wiring *wiring)
{
    for (size_t i = 0; i < wiring->attempt_count; i++) {
        if (wiring->attempts[i].wire && wiring->polled[i].fd >= 0)
            wiring->attempts[i].wire->fd = wiring->polled[i].fd;
        else
            drop(&wiring->polled[i]);
    }
}

enum status wiring_run(const struct wiring_params *params, struct wire *wires, size_t count,
                       struct error *error)
{
    size_t attempt_count = count + MAX_DATA_STRANGERS;
    TRY(descriptors_reserve(attempt_count, error));
    struct wiring wiring = {
        .params = params,
        .roster = params->roster,
        .wires = wires,
        .wire_count = count,
        .missing_count = count,
        .polled = calloc(attempt_count + 1, sizeof(struct pollfd)),
        .attempts = calloc(attempt_count, sizeof(struct attempt)),
        .attempt_count = attempt_count,
        .undialled = calloc(attempt_count, sizeof(struct wire *)),
    };
    enum status status = STATUS_OK;
    if (wiring.polled && wiring.attempts && wiring.undialled) {
        for (size_t i = 0; i < attempt_count; i++)
            wiring.polled[i].fd = -1;
        wiring.polled[attempt_count] = (struct pollfd){.fd = params->listener, .events = POLLIN};
        status = connect_all(&wiring, error);
        end_attempts(&wiring);
    } else {
        status = FAIL_MEMORY(error, "connections");
    }
    free(wiring.polled);
    free(wiring.attempts);
    free(wiring.undialled);
    return status;
}
