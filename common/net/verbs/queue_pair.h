/* Makes a reliable queue pair, and addresses its peer over InfiniBand or RoCE. */
#pragma once

#include "common/net/verbs/nic.h"
#include "proto/offer.h"

enum {
    SEND_SLOTS = 128,
    PARTS_PER_SEND = 2, /* a header and a payload */
};

struct queue_pair {
    const struct nic *nic;
    struct ibv_qp *qp;
    uint32_t inline_bytes; /* the most that a send may carry within itself */
    uint32_t first_packet;
};

/* It can take receives afterwards. Fills in all of the offer but the ring. On failure too, the
 * caller destroys `qp` if it is set. */
enum status queue_pair_open(struct queue_pair *pair, const struct nic *nic, struct ibv_cq *queue,
                            struct verbs_offer *own, struct error *error);

enum status queue_pair_connect(const struct queue_pair *pair, const struct verbs_offer *peers,
                               struct error *error);

/* The NIC gives up on all that it has yet to send. */
void queue_pair_halt(const struct queue_pair *pair);
