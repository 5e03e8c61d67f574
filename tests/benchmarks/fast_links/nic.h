/* A NIC that moves no payload, under the real verbs transport. Its peers answer at once: each frame
 * that is sent brings one header into the sender's ring, and a poll finds one of those at most. */
#pragma once

#include "common/net/verbs/fabric.h"

/* Turns a frame that was sent into the one that comes back. */
typedef void answerer(struct frame *frame);

struct fabric *nic_open(answerer *answer);

/* `params` lacks its fabric. */
struct conn *nic_connect(struct conn_params params);

/* The peer of the latest connection sends a frame of its own accord. */
void nic_receive(const struct frame *frame);

/* Ends the program unless all is well. */
void must(enum status status, const struct error *error);
