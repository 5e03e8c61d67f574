/* What the processes of a machine tell each other.
 *
 * A step takes one partition through three phases. A group's sequencer starts each phase on
 * all of its local ranks with a command, once all of them have reported the phase before. Steps of
 * one order pass each phase in turn, so a message need not say which step it means.
 *
 * While every local rank waits on a stream for a collective in GPU memory, the sequencer *runs
 * ahead*: it starts steps before their input is ready, and lets them leave before they have
 * combined. The stage then keeps the order, on the GPU. */
#pragma once

#include "common/control/roster.h"
#include "proto/frame.h"

enum {
    MAX_OPEN_STEPS = 1024
}; /* for each order */

enum phase {
    PHASE_ENTER,   /* the input goes into the local stage */
    PHASE_COMBINE, /* each local rank's slice goes through its lane */
    PHASE_LEAVE,   /* the slices go into the output */
    PHASE_COUNT,
};

enum local_message_type {
    LOCAL_READY,     /* to the sequencer: this operation's input is ready here */
    LOCAL_REPORT,    /* to the sequencer: this phase of a step has finished here */
    LOCAL_COMMAND,   /* from the sequencer: start this phase of a step */
    LOCAL_WAIT,      /* to the sequencer: a stream here is to wait for these collectives */
    LOCAL_RUN_AHEAD, /* from the sequencer: announce these collectives, ready or not */
};

/* Both count a group's collectives from its first. */
struct wait_extent {
    uint64_t awaited;

    /* Also those that follow, if the waiting stream itself produces their input. That stream loses
     * nothing if they enter before the awaited ones have left, and the links stay busy. */
    uint64_t reach;
};

struct local_message {
    uint8_t type;
    uint8_t order;
    uint8_t phase;
    uint8_t from; /* a local rank in the group */
    uint32_t group;
    uint64_t to;      /* a bit for each of the machine's processes that is to get it */
    int32_t priority; /* with LOCAL_READY */

    /* With the command to enter, this machine's flags of FRAME_PAIRING. With local rank 0's report
     * that a step has combined, those of all machines. */
    uint8_t pairing;
    uint8_t lane_part; /* with the command to enter, as cut_split() takes it */
    uint8_t is_paired; /* with that command: the step takes turns with another collective's */
    uint8_t is_early;  /* with the command to leave: the step may not have combined */

    union {
        struct {
            uint64_t staging_offset;        /* with the command to enter */
            struct description description; /* with that, and with LOCAL_READY */
        };
        struct wait_extent extent; /* with LOCAL_WAIT and LOCAL_RUN_AHEAD */
    };
};

/* An initialiser that named the extent might leave the rest of the union unset. */
static inline struct local_message local_message_of_wait(enum local_message_type type,
                                                         struct wait_extent extent)
{
    struct local_message message = {.type = (uint8_t)type};
    message.extent = extent;
    return message;
}

struct local_sink {
    void (*deliver)(void *owner, const struct local_message *message);
    void *owner;
};
