/* A lane: one ordered stream that its members fill with the same segments in the same order. It
 * cuts them into chunks, deals the chunks to the servers, and keeps one window over
 * all servers together. It runs on its own loop, and does nothing until it is first used.
 *
 * In a new epoch the members send again every chunk that any of them lacks, to the new servers. One
 * that has the result already sends that, and the server passes it on. Chunks beyond the last that
 * any member has an answer for are cut anew, to the sizes of that epoch. */
#pragma once

#include "common/control/roster.h"
#include "common/net/conn.h"
#include "worker/lib/lane/segment.h"

struct lane;

/* The lanes of one loop that are busy at once each take an equal part of their window. */
struct window_share {
    uint32_t busy_count;

    /* The chunks that have been answered while they stayed busy, and the time that this took. The
     * wait for a first answer does not count, since that may be for a late rank. */
    uint64_t answered_bytes;
    double seconds;
    double answered_at; /* 0 before a first answer */

    struct task *measured; /* if not NULL, posted when `seconds` passes PACE_SECONDS */
};

#define PACE_SECONDS 0.25

struct lane_params {
    const struct roster *roster;
    uint32_t id; /* in that roster */
    struct loop *loop;
    struct fault_sink faults;
    struct window_share *share; /* NULL for a window of its own */
};

/* On failure too, the caller destroys it. */
enum status lane_create(const struct lane_params *params, struct lane **created,
                        struct error *error);
void lane_destroy(struct lane *lane);

/* The rest is for the lane's loop, or any one thread while that is not running. */

/* Becomes the reader of one connection for each of the roster's reducers, and lets go of them and
 * of all that lies in their rings. Members give the same `turn`, which says where dealing starts.
 */
enum status lane_connect(struct lane *lane, const struct roster *roster, struct conn **to_servers,
                         uint32_t turn, struct error *error);
void lane_disconnect(struct lane *lane);

/* For a job that has ended. It forgets its results, some of which lie in callers' tensors. */
void lane_abandon(struct lane *lane);

/* Whether it is connected, and has nothing to send or to wait for. */
bool lane_is_quiet(const struct lane *lane);

/* Calls back, on the lane's loop, when another member waits for this one's segment `sequence`. */
void lane_on_summons(struct lane *lane, void (*summoned)(void *owner, uint64_t sequence),
                     void *owner);

/* For a segment that may have been appended to a lane which is about to be destroyed. */
void lane_withdraw(struct segment *segment);

/* From any one thread. */
void lane_append(struct lane *lane, struct segment *segment);
