#include "worker/lib/message/inquiry.h"

/* For ANY_PEER, the first other rank that may still be there, if there is one. A lone rank can only
 * mean itself. */
static uint32_t awaited_peer(struct message *message)
{
    const struct roster *group = message->roster;
    if (message->peer != ANY_PEER)
        return message->peer;
    message->gone_count += message->gone_count == group->self && roster_worker_count(group) > 1;
    return message->gone_count < roster_worker_count(group)
               ? group->nodes[message->gone_count].index
               : ANY_PEER;
}

static void inquire_after(struct mailbox *mailbox, struct message *message)
{
    uint32_t peer = awaited_peer(message);
    if (message->of_collective || peer == ANY_PEER)
        return;
    mailbox_transmit(mailbox, peer,
                     (struct frame){FRAME_INQUIRY, .sequence = message->ordinal,
                                    .offset = message->is_send, .message = message->header},
                     NULL);
    timer_arm(&mailbox->inquiry, INQUIRY_PERIOD);
}

static void inquire_after_all(struct mailbox *mailbox, const struct message_list *list)
{
    for (struct message *each = TAILQ_FIRST(list); each; each = TAILQ_NEXT(each, link))
        inquire_after(mailbox, each);
}

void inquiry_run(struct task *task)
{
    struct mailbox *mailbox = CONTAINER_OF(task, struct mailbox, inquiry.expired);
    for (uint32_t rank = 0; rank < mailbox->peer_count; rank++) {
        inquire_after_all(mailbox, &mailbox->peers[rank].offered);
        inquire_after_all(mailbox, &mailbox->peers[rank].posted);
    }
    inquire_after_all(mailbox, &mailbox->posted_for_any);
}

static struct message *find_ordinal(const struct message_list *list, uint64_t ordinal)
{
    struct message *message = TAILQ_FIRST(list);
    while (message && message->ordinal != ordinal)
        message = TAILQ_NEXT(message, link);
    return message;
}

/* A send that nobody will receive is lost data, and ends the job. A receive may have been posted
 * just in case, so it fails alone. */
void inquiry_take_gone(struct mailbox *mailbox, uint32_t rank, uint64_t ordinal)
{
    const struct roster *roster = mailbox->mesh->roster;
    const char *self = roster_own_label(roster), *other = roster->nodes[rank].label;
    struct message *message = find_ordinal(&mailbox->peers[rank].offered, ordinal);
    struct error error;
    if (message) {
        error_set(&error, STATUS_MISMATCH, "%s left without receiving %s from %s", other,
                  message_describe(message).text, self);
        error.group = message->header.group;
        fault_report(mailbox->mesh->faults, &error);
        return;
    }
    message = message_older(find_ordinal(&mailbox->peers[rank].posted, ordinal),
                            find_ordinal(&mailbox->posted_for_any, ordinal));
    if (!message || awaited_peer(message) != rank)
        return;
    message->gone_count++;
    if (message->peer == ANY_PEER && awaited_peer(message) != ANY_PEER) {
        inquire_after(mailbox, message);
        return;
    }
    error_set(&error, STATUS_MISMATCH, "%s left without sending %s to %s",
              message->peer == ANY_PEER ? "every other rank" : other,
              message_describe(message).text, self);
    TAILQ_REMOVE(mailbox_posted_list(mailbox, message), message, link);
    message->done(message, &error);
}
