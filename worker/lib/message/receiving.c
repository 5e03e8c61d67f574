#include "worker/lib/message/receiving.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

/* Nobody waits for an eager block's receipt, so many can go together. */
static const double longest_eager_wait = 0.005;

static struct message *find_match(const struct message_list *list, const struct message *other)
{
    struct message *message = TAILQ_FIRST(list);
    while (message && (message->header.tag != other->header.tag ||
                       message->header.group != other->header.group ||
                       message->of_collective != other->of_collective))
        message = TAILQ_NEXT(message, link);
    return message;
}

static void fill(struct mailbox *mailbox, struct message *receive, const void *bytes,
                 uint64_t count)
{
    if (count > 0)
        memcpy(receive->data + receive->arrived, bytes, count);
    receive->arrived += count;
    mailbox_answer(mailbox, (struct answer){receive->peer, FRAME_RECEIPT, receive->number,
                                            .offset = receive->arrived});
    if (receive->arrived == message_bytes(receive) && message_is_eager(mailbox, receive))
        timer_arm(&mailbox->late_answers, longest_eager_wait);
    else
        mailbox_wake(mailbox);
    if (receive->arrived < message_bytes(receive))
        return;
    TAILQ_REMOVE(&mailbox->peers[receive->peer].filling, receive, link);
    receive->done(receive, NULL);
}

static void match(struct mailbox *mailbox, struct message *receive, const struct message *offered)
{
    const struct roster *roster = mailbox->mesh->roster;
    if (receive->dtype != offered->dtype || receive->header.count != offered->header.count) {
        struct error error;
        error_set(&error, STATUS_MISMATCH, "%s sent %s, but %s expects %s[%" PRIu64 "]",
                  roster->nodes[offered->peer].label, message_describe(offered).text,
                  roster_own_label(roster), dtype_name(receive->dtype), receive->header.count);
        error.group = receive->header.group;
        fault_report(mailbox->mesh->faults, &error);
        return;
    }
    receive->peer = offered->peer;
    receive->number = offered->number;
    receive->header.source = offered->header.source;
    TAILQ_INSERT_TAIL(&mailbox->peers[receive->peer].filling, receive, link);
    fill(mailbox, receive, offered->data, offered->arrived);
}

void receiving_post(struct mailbox *mailbox, struct message *receive)
{
    bool takes_any = receive->peer == ANY_PEER;
    uint32_t end = takes_any ? mailbox->peer_count : receive->peer + 1;
    struct message *offered = NULL;
    for (uint32_t rank = takes_any ? 0 : receive->peer; rank < end; rank++)
        offered = message_older(offered, find_match(&mailbox->peers[rank].early, receive));
    if (!offered) {
        TAILQ_INSERT_TAIL(mailbox_posted_list(mailbox, receive), receive, link);
        return;
    }
    TAILQ_REMOVE(&mailbox->peers[offered->peer].early, offered, link);
    match(mailbox, receive, offered);
    free(offered);
}

static void keep_offer(struct mailbox *mailbox, const struct message *offered)
{
    struct message *kept = message_copy(mailbox, offered, offered->arrived);
    if (kept)
        TAILQ_INSERT_TAIL(&mailbox->peers[kept->peer].early, kept, link);
}

/* One that is neither early nor filling has been received whole. */
static void take_repeated_offer(struct mailbox *mailbox, const struct message *offered)
{
    const struct correspondent *peer = &mailbox->peers[offered->peer];
    const struct message *receive = message_find(&peer->filling, offered->number);
    if (receive || !message_find(&peer->early, offered->number))
        mailbox_answer(mailbox, (struct answer){offered->peer, FRAME_RECEIPT, offered->number,
                                                .offset = receive ? receive->arrived
                                                                  : message_bytes(offered)});
}

bool receiving_take_offer(struct mailbox *mailbox, uint32_t rank, const struct frame *frame,
                          const void *payload)
{
    struct correspondent *peer = &mailbox->peers[rank];
    struct message offered = {
        .of_collective = frame->flags & FRAME_OF_COLLECTIVE,
        .dtype = frame->dtype,
        .peer = rank,
        .header = frame->message,
        .data = (char *)payload,
        .ordinal = mailbox->ordinal_count++,
        .number = frame->sequence,
        .arrived = frame_payload_bytes(frame),
    };
    if (offered.dtype >= DTYPE_PUBLIC_COUNT || offered.number > peer->offer_count ||
        offered.arrived > message_bytes(&offered))
        return false;
    if (offered.number < peer->offer_count) {
        take_repeated_offer(mailbox, &offered);
        mailbox_wake(mailbox);
        return true;
    }
    peer->offer_count++;
    struct message *receive = message_older(find_match(&peer->posted, &offered),
                                            find_match(&mailbox->posted_for_any, &offered));
    if (receive) {
        TAILQ_REMOVE(mailbox_posted_list(mailbox, receive), receive, link);
        match(mailbox, receive, &offered);
    } else {
        keep_offer(mailbox, &offered);
    }
    return true;
}

bool receiving_take_piece(struct mailbox *mailbox, const struct correspondent *peer,
                          const struct frame *frame, const void *payload)
{
    struct message *receive = message_find(&peer->filling, frame->sequence);
    if (!receive || frame->offset != receive->arrived ||
        frame_payload_bytes(frame) > message_bytes(receive) - receive->arrived)
        return false;
    fill(mailbox, receive, payload, frame_payload_bytes(frame));
    return true;
}
