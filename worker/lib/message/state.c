#include "worker/lib/message/state.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

void mailbox_wake(struct mailbox *mailbox)
{
    loop_post(mailbox->inquiry.loop, &mailbox->task);
}

void *mailbox_need(const struct mailbox *mailbox, void *memory)
{
    if (!memory)
        FAULT(mailbox->mesh->faults, STATUS_MEMORY, "%s ran out of memory for messages",
              roster_own_label(mailbox->mesh->roster));
    return memory;
}

bool mailbox_make_peers(struct mailbox *mailbox)
{
    uint32_t count = roster_worker_count(mailbox->mesh->roster);
    if (!mailbox->peers &&
        !(mailbox->peers = mailbox_need(mailbox, calloc(count, sizeof *mailbox->peers))))
        return false;
    for (; mailbox->peer_count < count; mailbox->peer_count++) {
        struct correspondent *peer = &mailbox->peers[mailbox->peer_count];
        TAILQ_INIT(&peer->offered);
        TAILQ_INIT(&peer->flowing);
        TAILQ_INIT(&peer->posted);
        TAILQ_INIT(&peer->early);
        TAILQ_INIT(&peer->filling);
    }
    return true;
}

void mailbox_transmit(struct mailbox *mailbox, uint32_t rank, struct frame frame,
                      const void *payload)
{
    struct correspondent *peer = &mailbox->peers[rank];
    frame.flags |= frame.bytes > 0 ? FRAME_HAS_PAYLOAD : 0;
    if (peer->outgoing ||
        (peer->outgoing = mailbox_need(mailbox, mesh_trunk_to_worker(mailbox->mesh, rank))))
        trunk_send(peer->outgoing, &frame, payload);
}

/* Receipts for the pieces that come in one go become one. */
/* Without an incoming trunk the epoch is new, and the peer will offer again. */
void mailbox_send_answers(struct mailbox *mailbox)
{
    for (const struct answer *due; (due = fifo_front(&mailbox->answers));
         fifo_pop(&mailbox->answers)) {
        struct frame frame = {due->type, .sequence = due->sequence, .offset = due->offset};
        if (due->follows_offers)
            mailbox_transmit(mailbox, due->peer, frame, NULL);
        else if (mailbox->peers[due->peer].incoming)
            trunk_send(mailbox->peers[due->peer].incoming, &frame, NULL);
    }
}

void mailbox_answer(struct mailbox *mailbox, struct answer next)
{
    struct fifo *answers = &mailbox->answers;
    struct answer *last = answers->count ? fifo_at(answers, answers->count - 1) : NULL;
    if (!last || last->peer != next.peer || last->type != next.type ||
        last->sequence != next.sequence)
        last = mailbox_need(mailbox, fifo_push(answers));
    if (last)
        *last = next;
}

static void free_copy(struct message *copy, const struct error *failure)
{
    (void)failure;
    free(copy);
}

struct message *message_copy(const struct mailbox *mailbox, const struct message *message,
                             uint64_t bytes)
{
    struct message *copy = mailbox_need(mailbox, malloc(sizeof *copy + bytes));
    if (!copy)
        return NULL;
    *copy = *message;
    copy->data = (char *)(copy + 1);
    copy->done = free_copy;
    if (bytes > 0)
        memcpy(copy->data, message->data, bytes);
    return copy;
}

void message_free_copies(const struct message_list *list)
{
    for (struct message *each = TAILQ_FIRST(list), *next; each; each = next) {
        next = TAILQ_NEXT(each, link);
        if (each->done == free_copy)
            free(each);
    }
}

struct message *message_find(const struct message_list *list, uint64_t number)
{
    struct message *message = TAILQ_FIRST(list);
    while (message && message->number != number)
        message = TAILQ_NEXT(message, link);
    return message;
}

struct words message_describe(const struct message *message)
{
    struct words words;
    int length = snprintf(words.text, sizeof words.text, "%s[%" PRIu64 "] ",
                          dtype_name(message->dtype), message->header.count);
    if (message->of_collective)
        snprintf(words.text + length, sizeof words.text - length,
                 "in collective %" PRId64 ", an all_to_all", message->header.tag + 1);
    else
        snprintf(words.text + length, sizeof words.text - length, "with tag %" PRId64,
                 message->header.tag);
    return words;
}

struct message *message_older(struct message *one, struct message *other)
{
    return !one || (other && other->ordinal < one->ordinal) ? other : one;
}

struct message_list *mailbox_posted_list(struct mailbox *mailbox, const struct message *receive)
{
    return receive->peer == ANY_PEER ? &mailbox->posted_for_any
                                     : &mailbox->peers[receive->peer].posted;
}
