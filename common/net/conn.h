/* A connection carries frames in order between one member of a lane and one of its servers. This is
 * all that lanes and engines know of a transport. Only the connection's own loop may call.
 *
 * There are no send completions and no flow control, because the lane's window implies both: a
 * member keeps at most `ring_bytes` of chunks unanswered on a connection. So the receiving ring
 * always has room; a chunk's payload is free once its result has arrived; and a result's payload is
 * free once every member has sent `ring_bytes` of later chunks. */
#pragma once

#include <stdatomic.h>

#include "common/net/loop.h"
#include "proto/frame.h"

/* Where the data plane reports what stops it. Any thread may report; the first cause wins. */
struct fault_sink {
    void (*report)(void *owner, const struct error *error);
    void *owner;
};

static inline void fault_report(struct fault_sink sink, const struct error *error)
{
    sink.report(sink.owner, error);
}

/* For what watches a device on `loop`, and reports in a node's name. */
struct reporter {
    struct loop *loop;
    struct fault_sink faults;
    const char *label; /* borrowed */
};

#define FAULT(sink, status, ...)                   \
    do {                                           \
        struct error fault_;                       \
        error_set(&fault_, (status), __VA_ARGS__); \
        fault_report((sink), &fault_);             \
    } while (0)

struct conn;
struct fabric;

/* A payload that goes to several peers. The first encrypted connection that sends it fills this in,
 * and the others send the same bytes. */
struct ciphertext {
    char *bytes; /* room for the payload, which is borrowed for as long as that */
    struct payload_key key;
    bool is_made;
};

struct conn_ops {
    /* Copies the header and borrows the payload. Frames leave together when the loop is idle. */
    void (*send)(struct conn *conn, const struct frame *frame, const void *payload);

    /* The same. NULL in a transport that has no use for `shared`. */
    void (*send_shared)(struct conn *conn, const struct frame *frame, const void *payload,
                        struct ciphertext *shared);

    /* A chunk's `landing`, so that its result is put straight into `output`; 0 if that cannot be.
     * NULL in a transport that never can. Exposed memory may be written at any time. Other memory
     * may be if it `lasts`, but only by the peek() that returns the result, since it may hold the
     * chunk's input. The chunk must be the next one sent. */
    uint32_t (*locate)(struct conn *conn, void *output, size_t bytes, bool lasts);

    /* The oldest whole frame, or NULL. */
    const struct frame *(*peek)(struct conn *conn, const void **payload);

    /* Moves past that frame. A result's payload stays where it is until `ring_bytes` of later
     * chunks have been answered. */
    void (*consume)(struct conn *conn);

    /* The loop has stopped, and payloads are about to be reused. NULL unless a device reads them.
     */
    void (*halt)(struct conn *conn);

    /* From a task, or while the loop is not running. */
    void (*destroy)(struct conn *conn);
};

struct conn {
    const struct conn_ops *ops;
    const char *peer;    /* the other end's label */
    const char *route;   /* such as "TCP", or an RDMA port; NULL within a process */
    struct task *reader; /* set by the owner; posted when frames have arrived */
    bool is_broken;      /* it has reported a fault, and carries nothing more */
};

static inline void conn_send_shared(struct conn *conn, const struct frame *frame,
                                    const void *payload, struct ciphertext *shared)
{
    if (conn->ops->send_shared)
        conn->ops->send_shared(conn, frame, payload, shared);
    else
        conn->ops->send(conn, frame, payload);
}

/* Frames may come before their reader, which looks for them when it starts. */
static inline void conn_wake_reader(struct conn *conn, struct loop *loop)
{
    if (conn->reader)
        loop_post(loop, conn->reader);
}

/* The bytes that have arrived over the node's link on one loop, which alone writes them. */
struct traffic {
    _Atomic uint64_t received;
    char rest_of_cache_line[56];
};

/* What every transport needs to make a connection. The labels are borrowed. */
struct conn_params {
    struct loop *loop;
    struct fault_sink faults;
    const char *self;
    const char *peer;
    uint64_t ring_bytes;
    uint64_t chunk_bytes;
    struct fabric *fabric;   /* for verbs */
    uint32_t rail;           /* which of its NICs to take, modulo their number */
    uint32_t peer_index;     /* in the roster */
    bool forgets_payloads;   /* its reader has no use for one that it has consumed */
    bool is_long;            /* its path, as the handshake has shown */
    struct traffic *traffic; /* NULL if the peer is on the same link */
};

static inline void conn_count_received(const struct conn_params *params, uint64_t bytes)
{
    struct traffic *traffic = params->traffic;
    if (traffic)
        atomic_store_explicit(&traffic->received, traffic->received + bytes, memory_order_relaxed);
}
