/* The far end of a connection by shared memory or by verbs, for the `offers` target. */
#pragma once

#include "common/net/attempt.h"
#include "common/net/transport/channel.h"
#include "tests/fuzz/rig/fuzz.h"

struct peer {
    /* Chooses the transport, and may take from `input` until end(). */
    void (*begin)(struct attempt *attempt, struct input *input);

    /* Sees our offer, and its own as we will hear it. */
    void (*swap)(const union offer *ours, const union offer *peers);

    /* How many bytes it can write to, from the start of our ring. */
    size_t (*reach)(const struct channel *channel);

    /* Tells us that it has written. */
    void (*announce)(struct channel *channel, uint32_t value);

    /* Takes what we have sent, which is `bytes` of frames since the start. */
    void (*receive)(const struct channel *channel, uint64_t bytes);

    /* After the connection has been destroyed. */
    void (*end)(void);
};

/* The second has no functions in a build without verbs. */
extern const struct peer shm_peer, verbs_peer;
