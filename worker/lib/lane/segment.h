/* A run of elements that the members of a lane send together. */
#pragma once

#include "common/net/loop.h"
#include "proto/frame.h"

/* How a chunk finds its server. */
enum deal_kind {
    DEAL_SHARES,
    DEAL_SPARES,  /* by the shares of the spare servers alone, if the epoch has any */
    DEAL_OPENING, /* an operation's first chunk: the machines in turn, whatever the operation is */
    DEAL_LEAD,    /* the machine that had the last opening */
    DEAL_DIRECT,  /* `reducer` */
    DEAL_RELAY,   /* any machine but `reducer`, by their rates */

    /* `reducer`, or a spare server for the part that suits two collectives in flight together. */
    DEAL_PAIRED_GATHER,
    DEAL_PAIRED_SUM,
};

enum {
    WHOLE_PART = 64
};

struct deal {
    enum deal_kind kind;
    uint32_t reducer;  /* a machine's number is its reducer's too */
    uint32_t halvings; /* of the chunks and the window */
    uint32_t part;     /* for DEAL_SPARES: how much of the tensor the lanes carry, of WHOLE_PART */
};

/* The appender owns it, and leaves it and its buffers alone until `done`. */
struct segment {
    struct description description;
    uint64_t sequence;
    uint64_t offset; /* of its first element within the operation */
    uint64_t count;  /* may be 0 */
    enum dtype dtype;
    enum reduction reduction;
    uint32_t divisor;
    uint32_t key;    /* as in a frame */
    uint16_t source; /* a machine, or EVERYONE */
    uint16_t target;
    struct deal deal;
    bool opens;        /* it is the first of its operation in this lane */
    uint8_t pairing;   /* flags of FRAME_PAIRING; by `done`, those that all members have set */
    bool summon;       /* asks the server to prompt members that have not sent it yet */
    const char *input; /* read only if this member contributes */
    char *output;      /* written only if it receives; may be `input` */
    enum wire_format buffer_wire; /* of those two: exact, or the description's */

    /* At least so many elements follow on this lane before the operation can end for any rank that
     * gets these. */
    uint64_t later_count;
    bool output_lasts; /* nothing else writes to it until the operation has ended */

    void (*done)(struct segment *segment); /* on the lane's loop, in stream order */
    void *owner;

    /* The lane's own. */
    struct lane *lane;
    struct task arrival;
    struct segment *next;
    uint64_t cut_count;
    bool has_opened;
};
