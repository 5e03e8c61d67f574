/* One send or receive: a caller's, or a block of an all-to-all. */
#pragma once

#include <sys/queue.h>

#include "common/control/roster.h"
#include "proto/frame.h"

#define ANY_PEER UINT32_MAX

/* The poster owns it, and leaves it and its data alone until `done` or the job's failure. */
struct message {
    bool is_send;
    bool of_collective;
    enum dtype dtype;
    uint32_t peer;                /* a rank of the job. ANY_PEER becomes the sender's. */
    struct message_header header; /* a receive gets its source from the sender */
    const struct roster *roster;  /* the group's */
    char *data;                   /* in host memory */

    /* With a failure, which only a receive gets, the job goes on. */
    void (*done)(struct message *message, const struct error *failure);
    void *owner;

    /* The mailbox's own. */
    TAILQ_ENTRY(message) link;
    uint64_t ordinal; /* among all that this rank has posted or been offered */
    uint64_t number;  /* among the sender's messages to the receiver */
    uint64_t sent;
    uint64_t arrived;    /* the bytes that are known to be with the receiver */
    uint32_t gone_count; /* for ANY_PEER: the group's ranks below this have left, or are this one */
};

TAILQ_HEAD(message_list, message);

static inline uint64_t message_bytes(const struct message *message)
{
    return message->header.count * dtype_size(message->dtype);
}
