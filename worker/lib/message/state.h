/* What the parts of a mailbox share: its lists, and its way to the peers. */
#pragma once

#include "common/control/describe.h"
#include "common/net/mesh.h"
#include "worker/lib/message/message.h"

/* What passes between this rank and one other, or itself. */
struct correspondent {
    /* The trunk for this rank's offers, and that for the peer's. Receipts go back the way that an
     * offer came, so they do not queue behind data. Each is NULL until it is used in an epoch. */
    struct trunk *outgoing, *incoming;

    struct message_list offered; /* sends that have no receipt in this epoch */
    struct message_list flowing; /* the other sends */
    uint64_t send_count;
    uint64_t flowing_bytes, open_bytes; /* of those: all that have not arrived, and the part sent */
    bool is_busy;                       /* it is among the mailbox's */

    struct message_list posted;  /* receives without an offer */
    struct message_list early;   /* offers without a receive; the mailbox owns them */
    struct message_list filling; /* the other receives */
    uint64_t offer_count;
};

struct mailbox {
    struct mesh *mesh;
    bool (*has_left)(struct mailbox *mailbox, uint32_t group); /* and posts nothing more in it */
    struct task task;
    struct timer inquiry, late_answers;
    bool is_connected;

    struct correspondent *peers; /* by rank in the job; NULL until the first message */
    uint32_t peer_count;
    struct message_list posted_for_any;
    uint64_t ordinal_count;
    struct fifo busy;    /* the ranks with sends that are flowing, in turn */
    struct fifo answers; /* the receipts and the like that are due */
};

struct answer {
    uint32_t peer;
    enum frame_type type;
    uint64_t sequence;
    uint64_t offset;
    bool follows_offers; /* on the outgoing trunk, and not the receipts on the incoming one */
};

void mailbox_wake(struct mailbox *mailbox);

/* Gives `memory` back, and ends the job if it is NULL. */
void *mailbox_need(const struct mailbox *mailbox, void *memory);

/* Unless they exist. False without memory. */
bool mailbox_make_peers(struct mailbox *mailbox);

/* On the outgoing trunk, while it is connected. The payload is borrowed until the peer has it. */
void mailbox_transmit(struct mailbox *mailbox, uint32_t rank, struct frame frame,
                      const void *payload);

/* Sends it when the mailbox next wakes, in this epoch or not at all. */
void mailbox_answer(struct mailbox *mailbox, struct answer next);

void mailbox_send_answers(struct mailbox *mailbox);

/* Where a receive waits for its offer. */
struct message_list *mailbox_posted_list(struct mailbox *mailbox, const struct message *receive);

/* Whether its send ends before its receipt. */
static inline bool message_is_eager(const struct mailbox *mailbox, const struct message *message)
{
    return message->of_collective &&
           message_bytes(message) <= mailbox->mesh->roster->geometry.chunk_bytes;
}

/* With the first `bytes` of its data. It frees itself when it is done. NULL without memory. */
struct message *message_copy(const struct mailbox *mailbox, const struct message *message,
                             uint64_t bytes);
void message_free_copies(const struct message_list *list);

/* These may take and give NULL. */
struct message *message_find(const struct message_list *list, uint64_t number);
struct message *message_older(struct message *one, struct message *other);

/* Such as "f32[8] with tag 2". */
struct words message_describe(const struct message *message);
