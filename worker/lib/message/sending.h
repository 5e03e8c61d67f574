/* The sender's half of a mailbox. */
#pragma once

#include "worker/lib/message/state.h"

void sending_post(struct mailbox *mailbox, struct message *send);
void sending_offer(struct mailbox *mailbox, const struct message *send, uint64_t most_bytes);

/* False if it makes no sense. */
bool sending_take_receipt(struct mailbox *mailbox, struct correspondent *peer,
                          const struct frame *frame);

/* Sends a round of pieces, and wakes the mailbox for the next. */
void sending_fill_window(struct mailbox *mailbox);
