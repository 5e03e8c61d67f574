/* Where a connection's frames land. They lie back to back, and are read where they lie. A frame
 * that starts before `size` may run past it; the next one then starts at 0. So a sender knows where
 * each of its frames will land. */
#pragma once

#include "common/base/util.h"
#include "proto/frame.h"

enum {
    RING_SLACK = 4096 /* for summonses and credits, which no window counts */
};

struct ring {
    char *bytes; /* `size` and the span of a chunk, which the ring's owner maps */
    size_t size;
    size_t oldest;  /* where the oldest whole frame starts */
    size_t partial; /* where the first frame that is not yet whole starts */
    size_t whole_count;
};

/* One that has no memory yet. */
static inline struct ring ring_make(uint64_t ring_bytes)
{
    return (struct ring){.size = round_up(ring_bytes, FRAME_ALIGNMENT) + RING_SLACK};
}

static inline size_t frame_wire_bytes(const struct frame *frame)
{
    return frame_span(frame_payload_bytes(frame));
}

static inline const struct frame *ring_frame(const struct ring *ring, size_t offset)
{
    return (const struct frame *)(ring->bytes + offset);
}

/* Where the frame after the one at `offset` starts. Both ends' rings have the same size. */
static inline size_t ring_after(const struct ring *ring, size_t offset, const struct frame *frame)
{
    size_t end = offset + frame_wire_bytes(frame);
    return end < ring->size ? end : 0;
}

/* Whether the frame fits at `partial`. */
static inline bool ring_has_room(const struct ring *ring, const struct frame *frame)
{
    bool behind_oldest = ring->whole_count > 0 && ring->oldest >= ring->partial;
    return !behind_oldest || ring->partial + frame_wire_bytes(frame) <= ring->oldest;
}

/* The frame at `partial` has become whole. */
static inline void ring_push(struct ring *ring)
{
    ring->partial = ring_after(ring, ring->partial, ring_frame(ring, ring->partial));
    ring->whole_count++;
}

static inline const struct frame *ring_peek(const struct ring *ring, const void **payload)
{
    if (ring->whole_count == 0)
        return NULL;
    const struct frame *frame = ring_frame(ring, ring->oldest);
    *payload = frame + 1;
    return frame;
}

static inline void ring_pop(struct ring *ring)
{
    ring->oldest = ring_after(ring, ring->oldest, ring_frame(ring, ring->oldest));
    ring->whole_count--;
}
