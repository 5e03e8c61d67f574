#include "common/net/transport/handshake.h"

#include <errno.h>
#include <poll.h>
#include <string.h>
#include <sys/socket.h>

#include "common/base/clock.h"
#include "common/base/descriptors.h"

enum {
    MOST_DESCRIPTORS = 4 /* that a transport opens for one connection */
};

struct patience {
    struct countdown countdown;
    struct interrupt interrupt;
};

static enum status blame_peer(const struct handshake *handshake, struct error *error)
{
    error->link_fault = (struct link_fault){LINK_FAULT_UNMADE, handshake->params.peer_index};
    return error->status;
}

static enum status fail_to_hear(const struct handshake *handshake, struct error *error)
{
    error_set_errno(error, "could not set up its connection with %s", handshake->params.peer);
    error->status = STATUS_PEER;
    return blame_peer(handshake, error);
}

/* A new socket always has room for these few bytes. */
static enum status say(const struct handshake *handshake, const void *bytes, size_t count,
                       struct error *error)
{
    if (send(handshake->fd, bytes, count, MSG_NOSIGNAL) != (ssize_t)count)
        return fail_to_hear(handshake, error);
    return STATUS_OK;
}

static enum status hear(const struct handshake *handshake, void *bytes, size_t count,
                        struct patience *patience, struct error *error)
{
    for (size_t heard = 0; heard < count;) {
        TRY(interrupt_check(patience->interrupt, error));
        poll(&(struct pollfd){handshake->fd, POLLIN, 0}, 1, (int)(INTERRUPT_PERIOD * 1e3));
        ssize_t got = recv(handshake->fd, (char *)bytes + heard, count - heard, 0);
        if (got == 0)
            errno = ECONNRESET;
        else if (got < 0 && errno == EAGAIN && countdown_is_over(&patience->countdown))
            errno = ETIMEDOUT;
        if (got > 0)
            heard += (size_t)got;
        else if (errno != EAGAIN)
            return fail_to_hear(handshake, error);
    }
    return STATUS_OK;
}

static enum status make_offer(const struct handshake *handshake, struct error *error)
{
    union offer offer;
    memset(&offer, 0, sizeof offer);
    TRY(handshake->transport->open(&handshake->params, handshake->fd, handshake->conn, &offer,
                                   error));
    return say(handshake, &offer, sizeof offer, error);
}

static enum status answer_offers(const struct handshake *handshakes, size_t count,
                                 struct patience *patience, struct error *error)
{
    char ready = OFFER_ACCEPTED;
    for (const struct handshake *each = handshakes; each < handshakes + count; each++) {
        union offer offer;
        TRY(hear(each, &offer, sizeof offer, patience, error));
        if (each->transport->accept(*each->conn, &offer, error) != STATUS_OK)
            return blame_peer(each, error);
        TRY(say(each, &ready, 1, error));
    }
    for (const struct handshake *each = handshakes; each < handshakes + count; each++) {
        TRY(hear(each, &ready, 1, patience, error));
        if (each->transport->finish(*each->conn, error) != STATUS_OK)
            return blame_peer(each, error);
    }
    return STATUS_OK;
}

enum status handshakes_run(const struct handshake *handshakes, size_t count, double timeout,
                           struct interrupt interrupt, struct error *error)
{
    TRY(descriptors_reserve(count * MOST_DESCRIPTORS, error));
    for (size_t i = 0; i < count; i++)
        TRY(make_offer(&handshakes[i], error));
    struct patience patience = {countdown_start(timeout), interrupt};
    return answer_offers(handshakes, count, &patience, error);
}
