/* How much a peer may ask of a node. Each is checked before any memory is set aside. */
#pragma once

enum {
    MAX_REQUEST_BYTES = 16 << 10, /* of a message to the scheduler */
    MAX_ANSWER_BYTES = 64 << 20,  /* of one from it */
    MAX_NAME_BYTES = 255,         /* of a tensor, a host or a link */
    ADDRESS_SIZE = 64,            /* for a numeric address and its zero */
    MAX_TENSORS = 1 << 20,
    MAX_LINK_FAULT_PEERS = 2048,
    MAX_CLOSED_GROUPS = 1024,   /* that a worker restates */
    MAX_GROUPS = 1 << 16,       /* that are live at once */
    MAX_GROUPED_RANKS = 120000, /* in a job that has groups; a request has a bit for each */

    MIN_CHUNK_BYTES = 128, /* room for a block of int8 */
    MAX_CHUNK_BYTES = 4 << 20,
    MAX_CREDIT = 1 << 20,
    MAX_WEIGHT = 1 << 20,   /* of a reducer */
    MAX_GAUGE_TARGETS = 64, /* that one worker floods at once, for one link */

    /* Connections that have yet to prove themselves, beyond those that are awaited. */
    MAX_STRANGERS = 64,            /* on the scheduler's port, */
    STRANGER_SECONDS = 10,         /* where each has this long to join */
    MAX_STRANGER_BYTES = 64 << 10, /* and may send this much; ZeroMQ has read it by then */
    MAX_DATA_STRANGERS = 16,
};
