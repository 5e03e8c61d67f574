/* Carries a process's messages, of all its groups, straight to the other ranks on trunks.
 *
 * A sender offers each message at once, with its first chunk. The receiver matches offers and
 * receives in the order in which they came, and the rest flows only once it has. So a message that
 * nobody receives yet holds no other up. A send ends when the receiver has confirmed its last byte,
 * so a new epoch needs no log: the sender offers it again, and goes on where the receipt says.
 *
 * It belongs to the progress thread. */
#pragma once

#include "worker/lib/message/state.h"

/* Becomes the mesh's sink for messages. */
void mailbox_open(struct mailbox *mailbox, struct mesh *mesh,
                  bool (*has_left)(struct mailbox *mailbox, uint32_t group));

/* Forgets every message. Harmless on one that is zeroed or closed. */
void mailbox_close(struct mailbox *mailbox);

/* At the start and the end of each epoch. */
void mailbox_connect(struct mailbox *mailbox);
void mailbox_disconnect(struct mailbox *mailbox);

/* It may be done before this returns. */
void mailbox_post(struct mailbox *mailbox, struct message *message);
