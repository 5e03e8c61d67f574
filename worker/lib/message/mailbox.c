#include "worker/lib/message/mailbox.h"

#include <stdlib.h>

#include "worker/lib/message/inquiry.h"
#include "worker/lib/message/receiving.h"
#include "worker/lib/message/sending.h"

static bool deliver(void *owner, struct trunk *trunk, uint32_t rank, const struct frame *frame,
                    const void *payload)
{
    struct mailbox *mailbox = owner;
    if (!mailbox_make_peers(mailbox) || rank >= mailbox->peer_count)
        return false;
    switch (frame->type) {
    case FRAME_OFFER:
        mailbox->peers[rank].incoming = trunk;
        return receiving_take_offer(mailbox, rank, frame, payload);
    case FRAME_PIECE:
        return receiving_take_piece(mailbox, &mailbox->peers[rank], frame, payload);
    case FRAME_RECEIPT:
        return sending_take_receipt(mailbox, &mailbox->peers[rank], frame);
    case FRAME_INQUIRY:
        if (mailbox->has_left(mailbox, frame->message.group))
            mailbox_answer(mailbox, (struct answer){rank, FRAME_GONE, frame->sequence,
                                                    .follows_offers = frame->offset == 0});
        mailbox_wake(mailbox);
        return true;
    case FRAME_GONE:
        inquiry_take_gone(mailbox, rank, frame->sequence);
        return true;
    default:
        return false;
    }
}

static void progress(struct task *task)
{
    struct mailbox *mailbox = CONTAINER_OF(task, struct mailbox, task);
    if (!mailbox->is_connected)
        return;
    mailbox_send_answers(mailbox);
    sending_fill_window(mailbox);
}

static void answer_late(struct task *task)
{
    mailbox_wake(CONTAINER_OF(task, struct mailbox, late_answers.expired));
}

void mailbox_post(struct mailbox *mailbox, struct message *message)
{
    if (!mailbox_make_peers(mailbox))
        return;
    message->ordinal = mailbox->ordinal_count++;
    if (message->header.count <= MAX_BRIEF_COUNT)
        loop_linger(mailbox->inquiry.loop);
    if (mailbox->is_connected && !message->of_collective)
        timer_arm(&mailbox->inquiry, INQUIRY_PERIOD);
    if (message->is_send)
        sending_post(mailbox, message);
    else
        receiving_post(mailbox, message);
}

/* These offers carry no data. The receipt for an earlier one may end the send before they leave. */
void mailbox_connect(struct mailbox *mailbox)
{
    mailbox->is_connected = true;
    for (uint32_t rank = 0; rank < mailbox->peer_count; rank++) {
        const struct message_list *offered = &mailbox->peers[rank].offered;
        for (struct message *send = TAILQ_FIRST(offered); send; send = TAILQ_NEXT(send, link))
            sending_offer(mailbox, send, 0);
    }
    if (mailbox->peers) {
        timer_arm(&mailbox->inquiry, INQUIRY_PERIOD);
        mailbox_wake(mailbox);
    }
}

void mailbox_disconnect(struct mailbox *mailbox)
{
    mailbox->is_connected = false;
    timer_cancel(&mailbox->inquiry);
    fifo_free(&mailbox->answers);
    for (uint32_t rank = 0; rank < mailbox->peer_count; rank++) {
        struct correspondent *peer = &mailbox->peers[rank];
        TAILQ_CONCAT(&peer->offered, &peer->flowing, link);
        peer->flowing_bytes = peer->open_bytes = 0;
        peer->outgoing = peer->incoming = NULL;
    }
}

void mailbox_open(struct mailbox *mailbox, struct mesh *mesh,
                  bool (*has_left)(struct mailbox *mailbox, uint32_t group))
{
    *mailbox = (struct mailbox){mesh,
                                has_left,
                                .task.run = progress,
                                .inquiry = {mesh->loops[0], .expired.run = inquiry_run},
                                .late_answers = {mesh->loops[0], .expired.run = answer_late},
                                .busy = FIFO_OF(uint32_t),
                                .answers = FIFO_OF(struct answer)};
    TAILQ_INIT(&mailbox->posted_for_any);
    mesh->messages = (struct message_sink){deliver, mailbox};
}

void mailbox_close(struct mailbox *mailbox)
{
    if (!mailbox->mesh)
        return;
    for (uint32_t rank = 0; rank < mailbox->peer_count; rank++) {
        message_free_copies(&mailbox->peers[rank].early);
        message_free_copies(&mailbox->peers[rank].offered);
        message_free_copies(&mailbox->peers[rank].flowing);
    }
    timer_cancel(&mailbox->late_answers);
    timer_cancel(&mailbox->inquiry);
    loop_cancel(mailbox->inquiry.loop, &mailbox->task);
    free(mailbox->peers);
    fifo_free(&mailbox->busy);
    fifo_free(&mailbox->answers);
    *mailbox = (struct mailbox){0};
}
