#include "worker/lib/message/sending.h"

void sending_offer(struct mailbox *mailbox, const struct message *send, uint64_t most_bytes)
{
    mailbox_transmit(mailbox, send->peer,
                     (struct frame){FRAME_OFFER, send->of_collective ? FRAME_OF_COLLECTIVE : 0,
                                    send->dtype, .sequence = send->number, .message = send->header,
                                    .bytes = (uint32_t)min_u64(message_bytes(send), most_bytes)},
                     send->data);
}

/* A small block of a collective is sure to be received, so a copy waits for the receipt. */
static struct message *finish_with_copy(const struct mailbox *mailbox, struct message *send)
{
    struct message *copy = message_copy(mailbox, send, message_bytes(send));
    send->arrived = message_bytes(send);
    if (copy)
        send->done(send, NULL);
    return copy;
}

void sending_post(struct mailbox *mailbox, struct message *send)
{
    struct correspondent *peer = &mailbox->peers[send->peer];
    if (message_is_eager(mailbox, send) && !(send = finish_with_copy(mailbox, send)))
        return;
    send->number = peer->send_count++;
    TAILQ_INSERT_TAIL(&peer->offered, send, link);
    if (mailbox->is_connected)
        sending_offer(mailbox, send, mailbox->mesh->roster->geometry.chunk_bytes);
}

static void start_flowing(struct mailbox *mailbox, struct message *send, uint64_t arrived)
{
    struct correspondent *peer = &mailbox->peers[send->peer];
    send->sent = send->arrived = arrived;
    peer->flowing_bytes += message_bytes(send) - arrived;
    TAILQ_REMOVE(&peer->offered, send, link);
    TAILQ_INSERT_TAIL(&peer->flowing, send, link);
    if (peer->is_busy)
        return;
    uint32_t *rank = mailbox_need(mailbox, fifo_push(&mailbox->busy));
    if ((peer->is_busy = rank))
        *rank = send->peer;
}

/* A receipt may come twice, if the message was offered again. */
bool sending_take_receipt(struct mailbox *mailbox, struct correspondent *peer,
                          const struct frame *frame)
{
    struct message *send = message_find(&peer->flowing, frame->sequence);
    if (!send && (send = message_find(&peer->offered, frame->sequence)))
        start_flowing(mailbox, send, min_u64(frame->offset, message_bytes(send)));
    if (!send)
        return true;
    if (frame->offset < send->arrived || frame->offset > send->sent)
        return false;
    peer->flowing_bytes -= frame->offset - send->arrived;
    peer->open_bytes -= frame->offset - send->arrived;
    send->arrived = frame->offset;
    if (peer->flowing_bytes > 0)
        mailbox_wake(mailbox);
    if (send->arrived == message_bytes(send)) {
        TAILQ_REMOVE(&peer->flowing, send, link);
        send->done(send, NULL);
    }
    return true;
}

static bool send_piece(struct mailbox *mailbox, struct correspondent *peer, double window)
{
    uint64_t chunk = mailbox->mesh->roster->geometry.chunk_bytes;
    struct message *send = TAILQ_FIRST(&peer->flowing);
    if ((double)peer->open_bytes >= window && peer->open_bytes >= 2 * chunk)
        return false;
    while (send && send->sent == message_bytes(send))
        send = TAILQ_NEXT(send, link);
    if (!send)
        return false;
    uint32_t bytes = (uint32_t)min_u64(message_bytes(send) - send->sent, chunk);
    mailbox_transmit(
        mailbox, send->peer,
        (struct frame){FRAME_PIECE, .sequence = send->number, .offset = send->sent, .bytes = bytes},
        send->data + send->sent);
    send->sent += bytes;
    peer->open_bytes += bytes;
    return true;
}

/* The peers share one window. Half is divided equally, and half by what is left to send, so that
 * uneven blocks end together. Connections flush after each round of one piece a peer, or only one
 * peer's link would receive at a time. */
void sending_fill_window(struct mailbox *mailbox)
{
    const struct roster *roster = mailbox->mesh->roster;
    struct fifo *busy = &mailbox->busy;
    uint64_t total = 0;
    for (size_t count = busy->count; count > 0; count--) {
        uint32_t rank = *(uint32_t *)fifo_front(busy);
        struct correspondent *peer = &mailbox->peers[rank];
        fifo_pop(busy);
        total += peer->flowing_bytes;
        if ((peer->is_busy = peer->flowing_bytes > 0))
            *(uint32_t *)fifo_push(busy) = rank;
    }
    double half = (double)roster->window_bytes / roster->local_size / 2;
    for (size_t i = 0; i < busy->count; i++) {
        struct correspondent *peer = &mailbox->peers[*(uint32_t *)fifo_at(busy, i)];
        double share = 1 / (double)busy->count + (double)peer->flowing_bytes / (double)total;
        if (send_piece(mailbox, peer, half * share))
            mailbox_wake(mailbox);
    }
}
