/* The receiver's half of a mailbox. */
#pragma once

#include "worker/lib/message/state.h"

void receiving_post(struct mailbox *mailbox, struct message *receive);

/* Each is false for a frame that makes no sense. */
bool receiving_take_offer(struct mailbox *mailbox, uint32_t rank, const struct frame *frame,
                          const void *payload);
bool receiving_take_piece(struct mailbox *mailbox, const struct correspondent *peer,
                          const struct frame *frame, const void *payload);
