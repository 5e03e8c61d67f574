/* Finds the messages whose peers have left. The scheduler tells of that for collectives. For a
 * message, only the peer can say that it has nothing left to match. */
#pragma once

#include "worker/lib/message/state.h"

#define INQUIRY_PERIOD 0.5

/* The task of the mailbox's timer: asks after every message that is not matched. */
void inquiry_run(struct task *task);

void inquiry_take_gone(struct mailbox *mailbox, uint32_t rank, uint64_t ordinal);
