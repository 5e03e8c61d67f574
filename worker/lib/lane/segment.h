/* A run of elements that the members of a lane send together. */
#pragma once

#include "common/net/loop.h"
#include "proto/frame.h"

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
    bool summon;       /* asks the server to prompt members that have not sent it yet */
    const char *input; /* read only if this member contributes */
    char *output;      /* written only if it receives; may be `input` */

    void (*done)(struct segment *segment); /* on the lane's loop, in stream order */
    void *owner;

    /* The lane's own. */
    struct lane *lane;
    struct task arrival;
    struct segment *next;
    uint64_t cut_count;
};
