/* The data plane's wire format. A connection opens with a hello each way and a proof each way, and
 * then carries frames: a 64-byte header and, with FRAME_HAS_PAYLOAD, `bytes` of payload padded to a
 * multiple of 64. Numbers are little-endian.
 *
 * On an encrypted connection, a frame is a struct header_record and then its payload's ciphertext,
 * without padding. A header's nonce is the count of those that went the same way before it. A
 * payload has a key of its own, so the same ciphertext can go to many peers. */
#pragma once

#include <stdint.h>

#include "proto/quotas.h"
#include "proto/wire.h"

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "frames and tensors cross the wire as they lie in memory, which must be little-endian"
#endif

enum {
    PROTOCOL_VERSION = 4, /* of this file, offer.h and control.proto together */
    HELLO_MAGIC = 0x6d757367,
    FRAME_ALIGNMENT = 64,
    MAX_BRIEF_COUNT = 8192,
    GAUGE_RING_BYTES = 2 << 20,
    GAUGE_CHUNK_BYTES = 256 << 10,
    EVERYONE = 0xffff, /* as a frame's source or target */
};

enum purpose {
    PURPOSE_LANE,  /* carries one of the job's own lanes */
    PURPOSE_TRUNK, /* carries messages, and the lanes of any number of groups */

    /* These belong to no epoch, and `job` is the callee's id. */
    PURPOSE_TRIAL, /* ends after the proofs */
    PURPOSE_GAUGE, /* the callee answers each frame with one as large */
};

enum hello_flag {
    HELLO_LEAVES_SOCKET = 1, /* for RDMA or shared memory, which a gauge's callee cannot know */
    HELLO_ENCRYPTS = 2,      /* the callee's hello decides; it may add this, but not drop it */
};

struct hello {
    uint32_t magic;
    uint32_t version;
    uint64_t job;
    uint32_t epoch;
    uint8_t purpose;
    uint8_t flags;
    uint16_t lane; /* for a trunk or a gauge, the number that chooses the callee's thread */
    uint32_t from; /* indices into the roster */
    uint32_t to;
    uint8_t nonce[16]; /* random, so that no proof or key serves twice */
};

/* BLAKE2b of the sender's hello and then the receiver's, keyed with the job's data key. */
struct proof {
    uint8_t bytes[32];
};

enum collective {
    COLLECTIVE_PUSH_PULL,
    COLLECTIVE_ALLREDUCE,
    COLLECTIVE_REDUCE,
    COLLECTIVE_REDUCE_SCATTER,
    COLLECTIVE_BROADCAST,
    COLLECTIVE_ALLGATHER,
    COLLECTIVE_GATHER,
    COLLECTIVE_SCATTER,
    COLLECTIVE_ALL_TO_ALL,
    COLLECTIVE_BARRIER,
    COLLECTIVE_VOTE,
    COLLECTIVE_PROBE,
    COLLECTIVE_START, /* opens each epoch of a lane */
    COLLECTIVE_SEND,  /* these two are messages, and take no lane */
    COLLECTIVE_RECEIVE,
    COLLECTIVE_COUNT,
};

enum memory {
    MEMORY_HOST,
    MEMORY_DEVICE,
    MEMORY_COUNT,
};

/* The caller's shape, which is only compared: each size plus one as a protobuf varint, and then
 * zeros. A shape too long for that is a digest, with the last bit set, which ends no varint. */
struct packed_shape {
    uint8_t bytes[8];
};

/* What a rank asked for. Ranks agree exactly when their descriptions have the same bytes. */
struct description {
    uint64_t count;
    uint32_t subject;   /* the root rank, or a named tensor's id */
    uint8_t collective; /* enum collective */
    uint8_t dtype;      /* enum dtype */
    uint8_t reduction;  /* enum reduction */
    uint8_t memory : 4; /* enum memory */
    uint8_t wire : 4;   /* enum wire_format: the format of payloads */
    struct packed_shape shape;
};

enum frame_type {
    FRAME_CHUNK = 1, /* member to server */
    FRAME_RESULT,    /* server to member, once every member has sent the chunk */
    FRAME_SUMMONS,   /* server to member: another member is waiting with FRAME_SUMMON */

    /* On a trunk. None has a payload. */
    FRAME_SWITCH, /* the frames that follow are of `stream`; a member's first one opens it */
    FRAME_CLOSE,  /* the member is done with `stream` */
    FRAME_CREDIT, /* the sender has taken `offset` bytes from the trunk in all, credits apart */

    /* On a trunk between workers. Each is about the sender's message number `sequence`. */
    FRAME_OFFER,   /* it is `message`, of `dtype`, and the payload is its beginning */
    FRAME_PIECE,   /* the payload is its bytes from `offset` on */
    FRAME_RECEIPT, /* from the receiver: a receive has matched it, and has `offset` bytes */

    /* The same, but `sequence` is the asker's own. */
    FRAME_INQUIRY, /* has the peer left `message.group`? `offset` is 1 if a send asks */
    FRAME_GONE,    /* it has, and will match nothing more that was posted before the inquiry */
};

struct message_header {
    uint64_t count;
    int64_t tag; /* with FRAME_OF_COLLECTIVE, the collective's sequence number */
    uint32_t group;
    uint32_t source; /* the sender's rank in it */
};

/* All that a server needs to know of a group's lane, and of one member's place in it. */
struct stream_header {
    uint32_t group;
    uint16_t lane;
    uint16_t member;
    uint32_t member_count;
    uint32_t chunk_bytes;
    uint64_t ring_bytes;
};

enum frame_flag {
    FRAME_HAS_PAYLOAD = 1,
    FRAME_SUMMON = 2,
    FRAME_IS_SETTLED = 4, /* the chunk's payload is its result, from an earlier epoch */

    /* The next collective, or the next two, are ready and could travel beside the one before. A
     * result has those of these flags that every member's chunk had. */
    FRAME_NEXT_PAIRS = 8,
    FRAME_NEXT_TWO_PAIR = 16,
    FRAME_PAIRING = FRAME_NEXT_PAIRS | FRAME_NEXT_TWO_PAIR,

    FRAME_OF_COLLECTIVE = 32, /* the message is a block of an all-to-all */

    /* For the sender's own transport: the chunk's payload may be read until its result has arrived,
     * even if the connection has been halted or destroyed by then. */
    FRAME_MAY_LEND = 64,
};

struct frame {
    uint8_t type;
    uint8_t flags;

    /* From here to `landing`, every member's copy of a chunk is the same. */
    uint8_t dtype; /* of the payload, which a local stage may have widened */
    uint8_t reduction;
    uint32_t position;      /* counts the lane's chunks, and wraps around */
    uint64_t sequence : 45; /* counts the operations that the lane carries parts of */
    uint64_t divisor : 19;  /* for REDUCE_MEAN: at most the ranks of a job */
    union {
        struct description description;
        struct stream_header stream;
        struct message_header message;
    };
    uint64_t offset : 56; /* of the chunk's first element within the operation */
    uint64_t epoch : 8;   /* wraps around; the connection's hello has all of it */
    uint32_t bytes;
    uint32_t key;    /* of a codec's random rounding, from the tensor and its use; else 0 */
    uint16_t source; /* the member that contributes, or EVERYONE */
    uint16_t target; /* the member that receives, or EVERYONE */

    /* If not 0, where the member wants the result's payload, in its transport's terms. The result
     * repeats it, and the payload then does not follow the header. */
    uint32_t landing;
};

struct tag {
    uint8_t bytes[16];
};

/* What it takes to decrypt one payload and to check it. The nonce is zero. */
struct payload_key {
    uint8_t bytes[16];
    struct tag tag;
};

/* A header is checked before its payload is awaited, so an altered size is never acted on. */
struct header_record {
    struct frame frame;
    struct payload_key key; /* zeros if there is no payload */
    struct tag tag;         /* of the two before it, which are encrypted */
};

_Static_assert(sizeof(struct hello) == 48, "the hello has no padding");
_Static_assert(sizeof(struct description) == 24, "a description has no padding");
_Static_assert(sizeof(struct frame) == FRAME_ALIGNMENT, "a header keeps its payload aligned");

/* What a chunk of `bytes` takes in a ring and counts against a window. */
static inline uint64_t frame_span(uint64_t bytes)
{
    return sizeof(struct frame) + (bytes + FRAME_ALIGNMENT - 1) / FRAME_ALIGNMENT * FRAME_ALIGNMENT;
}

static inline uint32_t frame_payload_bytes(const struct frame *frame)
{
    return frame->flags & FRAME_HAS_PAYLOAD ? frame->bytes : 0;
}

static inline bool frame_lands(const struct frame *frame)
{
    return frame->type == FRAME_RESULT && frame->landing;
}

/* What a frame takes on an encrypted connection. */
static inline uint64_t frame_record_bytes(const struct frame *frame)
{
    return sizeof(struct header_record) + frame_payload_bytes(frame);
}

/* Whether it is a collective or a message so small that waking up would be most of its time. */
static inline bool description_is_brief(const struct description *description)
{
    enum collective kind = description->collective;
    return ((kind >= COLLECTIVE_ALLREDUCE && kind <= COLLECTIVE_BARRIER) ||
            kind >= COLLECTIVE_SEND) &&
           description->count <= MAX_BRIEF_COUNT;
}

/* For the rounding of a member's copy of the chunk or, for EVERYONE, of its result. */
static inline uint64_t frame_seed(const struct frame *frame, uint32_t party)
{
    return (uint64_t)party << 32 | frame->key;
}

/* Whether `party`, a source or a target, includes `member`. */
static inline bool party_includes(uint32_t party, uint32_t member)
{
    return party == EVERYONE || party == member;
}

/* Whether a member's result has a payload. A lone source has that already, but a probe's wants it
 * back. */
static inline bool frame_returns_to(const struct frame *frame, uint32_t member)
{
    return party_includes(frame->target, member) &&
           (frame->source != member || frame->description.collective == COLLECTIVE_PROBE);
}
