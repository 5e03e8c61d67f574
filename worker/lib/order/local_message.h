/* What the processes of a machine tell each other.
 *
 * A step takes one partition through three phases. A group's sequencer starts each phase on
 * all of its local ranks with a command, once all of them have reported the phase before. Steps of
 * one order pass each phase in turn, so a message need not say which step it means. */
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
    LOCAL_READY,   /* to the sequencer: this operation's input is ready here */
    LOCAL_REPORT,  /* to the sequencer: this phase of a step has finished here */
    LOCAL_COMMAND, /* from the sequencer: start this phase of a step */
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
    uint16_t pairing;
    uint16_t is_paired; /* with that command: the step takes turns with another collective's */

    uint64_t staging_offset;        /* with the command to enter */
    struct description description; /* with either of those two */
};

struct local_sink {
    void (*deliver)(void *owner, const struct local_message *message);
    void *owner;
};
