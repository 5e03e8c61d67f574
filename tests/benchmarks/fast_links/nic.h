/* A NIC that moves no payload, under the real verbs transport. Its peers answer at once: each frame
 * that is sent brings one header into the sender's ring. */
#pragma once

#include "common/net/verbs/fabric.h"

/* Turns a frame that was sent into the one that comes back. */
typedef void answerer(struct frame *frame);

struct fabric *nic_open(answerer *answer, int most_per_poll);

struct conn *nic_connect(struct conn_params params);

/* The peer of the latest connection sends a frame of its own accord. */
void nic_receive(const struct frame *frame);

/* Ends the program unless all is well. */
void must(enum status status, const struct error *error);
