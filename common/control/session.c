#include "common/control/session.h"

#include <stdlib.h>

struct session session_make(struct outbox outbox, uint64_t token)
{
    return (struct session){outbox, token, .unacknowledged = FIFO_OF(struct packed)};
}

static void acknowledge(struct session *session, uint64_t sequence)
{
    struct fifo *kept = &session->unacknowledged;
    for (; kept->count > 0 && session->sent - kept->count < sequence; fifo_pop(kept))
        free(((struct packed *)fifo_front(kept))->bytes);
}

void session_free(struct session *session)
{
    acknowledge(session, session->sent);
    fifo_free(&session->unacknowledged);
}

/* These are repeated for as long as they matter, or are of use only when fresh. */
static bool may_be_lost(Gs__Envelope__BodyCase kind)
{
    return kind == GS__ENVELOPE__BODY_HEARTBEAT || kind == GS__ENVELOPE__BODY_PING ||
           kind == GS__ENVELOPE__BODY_END || kind == GS__ENVELOPE__BODY_HEARD_END ||
           kind == GS__ENVELOPE__BODY_CLOCK_CHECK || kind == GS__ENVELOPE__BODY_STATUS_QUERY ||
           kind == GS__ENVELOPE__BODY_ACTIVITY || kind == GS__ENVELOPE__BODY_PACE;
}

/* Two protobuf messages in a row read as one with the fields of both. */
static struct packed number(struct packed body, uint64_t sequence, uint64_t acknowledged)
{
    Gs__Envelope numbers = GS__ENVELOPE__INIT;
    numbers.sequence = sequence;
    numbers.acknowledged = acknowledged;
    struct packed whole = {.size = body.size + gs__envelope__get_packed_size(&numbers)};
    if (body.bytes && (whole.bytes = malloc(whole.size))) {
        memcpy(whole.bytes, body.bytes, body.size);
        gs__envelope__pack(&numbers, whole.bytes + body.size);
    }
    return whole;
}

static bool transmit(const struct session *session, struct packed packed)
{
    return session->outbox.send(session->outbox.owner, session->token, packed);
}

enum sending session_send_packed(struct session *session, Gs__Envelope__BodyCase kind,
                                 struct packed body)
{
    bool is_kept = !may_be_lost(kind);
    struct packed whole = number(body, is_kept ? session->sent + 1 : 0, session->received);
    struct packed *kept = whole.bytes && is_kept ? fifo_push(&session->unacknowledged) : NULL;
    if (!whole.bytes || (is_kept && !kept)) {
        free(whole.bytes);
        return SENDING_LACKS_MEMORY;
    }
    bool is_connected = transmit(session, whole);
    session->sent += is_kept;
    if (kept)
        *kept = whole;
    else
        free(whole.bytes);
    return is_connected ? SENDING_STARTED : SENDING_AWAITS_CONNECTION;
}

enum sending session_send(struct session *session, const Gs__Envelope *envelope)
{
    struct packed body = message_pack(envelope);
    enum sending sending = session_send_packed(session, envelope->body_case, body);
    free(body.bytes);
    return sending;
}

bool session_receive(struct session *session, const Gs__Envelope *envelope)
{
    acknowledge(session, envelope->acknowledged);
    bool is_next = envelope->sequence == session->received + 1;
    session->received += is_next;
    return is_next || envelope->sequence == 0;
}

void session_resend(struct session *session)
{
    for (size_t i = 0; i < session->unacknowledged.count; i++)
        transmit(session, *(struct packed *)fifo_at(&session->unacknowledged, i));
}

void outbox_send(struct outbox outbox, uint64_t token, const Gs__Envelope *envelope)
{
    struct packed packed = message_pack(envelope);
    if (packed.bytes)
        outbox.send(outbox.owner, token, packed);
    free(packed.bytes);
}
