/* How a connection moves off its socket, to verbs or to shared memory. After the proofs each end
 * sends an offer, and OFFER_ACCEPTED once it can receive. The socket then carries nothing more.
 * PROTOCOL_VERSION in frame.h is the version of this file too. */
#pragma once

#include <stdint.h>

enum {
    OFFER_ACCEPTED = 1,

    /* Over verbs, each write with immediate uses up one of the peer's receives. The immediate is
     * big-endian: the number of receives posted again since the last write, and maybe this flag. */
    VERBS_RECEIVES = 128,
    VERBS_HAS_FRAME = 1 << 16,

    /* An offer's flags. */
    VERBS_IS_INFINIBAND = 1,
    VERBS_NEEDS_GRH = 2,
};

struct verbs_offer {
    uint64_t ring_address;
    uint32_t ring_key;
    uint32_t queue_pair;
    uint8_t gid[16];
    uint16_t lid;
    uint8_t mtu; /* enum ibv_mtu */
    uint8_t flags;
    uint32_t first_packet;
};

/* A member writes this two rings' room from the start of its server's ring, before the first chunk
 * that names a landing. A landing is 1 more than an offset from `address`. */
struct verbs_inbound {
    uint64_t address;
    uint64_t key;
};

/* Where to send a datagram that holds `secret`, a memfd with the ring, and an eventfd. The ring is
 * followed by a 64-bit count of the bytes written into it. */
struct shm_offer {
    char mailbox[16]; /* an abstract socket's name, padded with zeros */
    uint8_t secret[16];
};

union offer {
    struct verbs_offer verbs;
    struct shm_offer shm;
};

_Static_assert(sizeof(union offer) == 40, "an offer has no padding");
