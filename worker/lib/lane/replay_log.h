/* A lane's chunks, from their cutting until no member can need them again. It outlasts epochs.
 *
 * A member that has a chunk's answer may have lost its input, or handed the tensor back, while
 * another still waits. So the replay log holds on to what it would take to answer that one: the
 * result, or the input where this member gets no result. An answer proves that every member has
 * sent the chunk, and so has all that lie more than a window before it. That window, and the one
 * that may be open, thus cover everything.
 *
 * Unless a GPU has done so, chunks are put into their wire format as they are cut, and results are
 * taken out of it as they arrive. All that the replay log holds, and sends again, is in that
 * format. */
#pragma once

#include "worker/lib/lane/segment.h"

struct chunk {
    struct frame frame;  /* its header, in whichever epoch it is sent */
    const void *payload; /* what to send if it must be sent again; NULL for nothing */
    char *own_output;    /* for a lone source that receives too, since no result returns to it */
    char *output;        /* NULL if this member does not receive */
    struct segment *segment; /* until that has been handed back */
    struct deal deal;
    bool is_last;    /* of its segment */
    char *keep;      /* its place in the replay log's own memory */
    uint32_t count;  /* of its elements */
    bool is_recoded; /* the segment's buffers are not in its wire format */
    bool answered;   /* in any epoch */

    /* A whole window of its operation follows it. So the operation ends on no rank until this
     * member has the chunk's answer, and ends here only when every member has. */
    bool is_early;

    /* For the epoch in which it was last sent. */
    bool awaited;
    const struct server *server;
    uint64_t server_at; /* the server's `sent_bytes` before this chunk */
};

struct replay_log {
    uint32_t member;
    uint64_t window_bytes, chunk_bytes; /* the most */
    struct segment *uncut;
    struct segment **uncut_end;

    struct chunk *chunks;
    uint64_t capacity;     /* a lane has at most half of them open */
    uint64_t oldest;       /* the first position without an answer */
    uint64_t answered_end; /* the position after the last one with an answer */
    uint64_t next;
    uint64_t first_kept; /* that could be sent again, as of the last epoch's end */

    char *keep;
    uint64_t keep_bytes; /* a chunk that starts before this may run past it */
    uint64_t keep_next;
};

/* On failure too, the caller closes it. */
enum status replay_log_open(struct replay_log *log, uint32_t member, uint64_t window_bytes,
                            uint64_t chunk_bytes, struct error *error);
void replay_log_close(struct replay_log *log);

/* Records are reused in stream order, so a chunk's position alone says where its record is. */
static inline struct chunk *replay_log_at(const struct replay_log *log, uint64_t position)
{
    return &log->chunks[position % log->capacity];
}

void replay_log_append(struct replay_log *log, struct segment *segment);

/* The next two are about a position for which this holds. It is at most `next`. */
static inline bool replay_log_has(const struct replay_log *log, uint64_t position)
{
    return position < log->next || log->uncut;
}

struct deal replay_log_deal(const struct replay_log *log, uint64_t position);

/* What the chunk takes of a window. One that is yet to be cut has at most `most_bytes`. */
uint64_t replay_log_span(const struct replay_log *log, uint64_t position, uint64_t most_bytes);

/* Makes the chunk at `next`. */
void replay_log_cut(struct replay_log *log, uint64_t most_bytes);

/* Forgets the chunks from `position` on, none of which has an answer, so that they are cut anew. */
void replay_log_uncut(struct replay_log *log, uint64_t position);

/* Takes a chunk's first answer. `result` is borrowed until replay_log_secure(), and may be written
 * over before that once every member has it. */
void replay_log_answer(struct replay_log *log, uint64_t position, uint8_t flags,
                       const void *result);

/* Hands back the segments that have all their answers. */
void replay_log_settle(struct replay_log *log);

/* Copies the borrowed results that another member may still lack. */
void replay_log_secure(struct replay_log *log);
