#include "worker/lib/lane/lane.h"

#include <stdlib.h>
#include <string.h>

enum {
    MIN_OPEN_CHUNKS = 512
};

struct server {
    struct conn *conn;
    int64_t weight;
    int64_t owed; /* bytes of its share that it has not been dealt, times the total weight */
    uint64_t ring_bytes;
    uint64_t sent_bytes; /* these two count spans, from the lane's start */
    uint64_t answered_bytes;
};

struct chunk {
    struct segment *segment;
    uint64_t at; /* in the segment's bytes */
    uint32_t bytes;
    uint32_t landing;
    bool is_last;
    bool answered;
    struct server *server;
    uint64_t server_at; /* the server's `sent_bytes` before this chunk */
    const void *result;
};

struct lane {
    struct task task;
    struct loop *loop;
    struct fault_sink faults;
    bool halted;
    uint32_t epoch;
    uint32_t member;
    uint64_t window_bytes;
    uint64_t chunk_bytes;
    const struct lane *sibling;
    void (*summoned)(void *owner, uint64_t sequence);
    void *summons_owner;

    struct server *servers;
    uint32_t server_count;
    int64_t total_weight;
    struct server *next_server;

    struct segment *uncut;
    struct segment **uncut_end;

    /* At most half of the records are open; the rest describe retained results. */
    struct chunk *chunks;
    uint64_t chunk_capacity;
    uint64_t oldest; /* the first position without an answer */
    uint64_t next;
    uint64_t open_bytes; /* of all positions between the two */
};

/* Records are reused in stream order, so a chunk's position alone says where its record is. */
static struct chunk *chunk_at(const struct lane *lane, uint64_t position)
{
    return &lane->chunks[position % lane->chunk_capacity];
}

/* A weighted round robin over bytes. The next server depends only on the chunks before it, so
 * members that disagree about an operation still send its first chunk to the same place. */
static void charge_next_server(struct lane *lane, uint64_t span)
{
    struct server *most_owed = lane->next_server;
    most_owed->owed -= (int64_t)span * lane->total_weight;
    for (uint32_t i = 0; i < lane->server_count; i++)
        lane->servers[i].owed += (int64_t)span * lane->servers[i].weight;
    for (uint32_t i = 0; i < lane->server_count; i++) {
        if (lane->servers[i].owed > most_owed->owed)
            most_owed = &lane->servers[i];
    }
    lane->next_server = most_owed;
}

static bool window_admits(const struct lane *lane, uint64_t span)
{
    if (lane->oldest == lane->next)
        return true;
    const struct server *server = lane->next_server;
    bool shared = lane->sibling && lane->sibling->open_bytes > 0;
    return lane->open_bytes + span <= lane->window_bytes / (shared ? 2 : 1) &&
           lane->next - lane->oldest < lane->chunk_capacity / 2 &&
           server->sent_bytes + span - server->answered_bytes <= server->ring_bytes;
}

static uint32_t landing_for(const struct lane *lane, const struct segment *segment, uint64_t bytes)
{
    struct conn *conn = lane->next_server->conn;
    if (!conn->ops->locate || bytes == 0 || !party_includes(segment->target, lane->member))
        return 0;
    return conn->ops->locate(conn, segment->output + segment->cut_bytes, bytes);
}

static void send_chunk(struct lane *lane, const struct chunk *chunk)
{
    const struct segment *segment = chunk->segment;
    bool contributes = party_includes(segment->source, lane->member);
    struct frame frame = {
        .type = FRAME_CHUNK,
        .flags = (contributes ? FRAME_HAS_PAYLOAD : 0) | (segment->summon ? FRAME_SUMMON : 0),
        .dtype = segment->dtype,
        .reduction = segment->reduction,
        .epoch = lane->epoch,
        .position = lane->next,
        .sequence = segment->sequence,
        .description = segment->description,
        .offset = segment->offset + chunk->at / dtype_size(segment->dtype),
        .bytes = chunk->bytes,
        .divisor = segment->divisor,
        .source = segment->source,
        .target = segment->target,
        .landing = chunk->landing,
    };
    struct conn *conn = chunk->server->conn;
    conn->ops->send(conn, &frame, contributes && chunk->bytes ? segment->input + chunk->at : NULL);
}

static void fill_window(struct lane *lane)
{
    for (struct segment *segment; (segment = lane->uncut);) {
        uint64_t left = segment->count * dtype_size(segment->dtype) - segment->cut_bytes;
        uint64_t bytes = min_u64(left, lane->chunk_bytes);
        uint64_t span = frame_span(bytes);
        if (!window_admits(lane, span))
            return;

        struct chunk *chunk = chunk_at(lane, lane->next);
        *chunk = (struct chunk){
            .segment = segment,
            .at = segment->cut_bytes,
            .bytes = (uint32_t)bytes,
            .landing = landing_for(lane, segment, bytes),
            .is_last = bytes == left,
            .server = lane->next_server,
            .server_at = lane->next_server->sent_bytes,
        };
        send_chunk(lane, chunk);
        chunk->server->sent_bytes += span;
        charge_next_server(lane, span);
        lane->next++;
        lane->open_bytes += span;
        segment->cut_bytes += bytes;
        if (chunk->is_last && !(lane->uncut = segment->next))
            lane->uncut_end = &lane->uncut;
    }
}

/* The chunk that a frame is the result of, or NULL if the server is not making sense. */
static struct chunk *chunk_answered_by(const struct lane *lane, const struct server *server,
                                       const struct frame *frame)
{
    if (frame->type != FRAME_RESULT || frame->epoch != lane->epoch ||
        frame->position < lane->oldest || frame->position >= lane->next)
        return NULL;
    struct chunk *chunk = chunk_at(lane, frame->position);
    if (chunk->server != server || chunk->server_at != server->answered_bytes ||
        chunk->landing != frame->landing)
        return NULL;
    bool receives = party_includes(chunk->segment->target, lane->member);
    return frame_payload_bytes(frame) == (receives ? chunk->bytes : 0) ? chunk : NULL;
}

static bool take_frame(struct lane *lane, struct server *server, const struct frame *frame,
                       const void *payload)
{
    if (frame->type == FRAME_SUMMONS && lane->summoned) {
        lane->summoned(lane->summons_owner, frame->sequence);
        return true;
    }
    struct chunk *chunk = chunk_answered_by(lane, server, frame);
    if (!chunk)
        return false;
    chunk->answered = true;
    server->answered_bytes += frame_span(chunk->bytes);
    if (chunk->landing) {
        chunk->result = chunk->segment->output + chunk->at;
    } else if (frame_payload_bytes(frame) > 0) {
        chunk->result = payload;
        memcpy(chunk->segment->output + chunk->at, payload, chunk->bytes);
    }
    return true;
}

static void take_results(struct lane *lane, struct server *server)
{
    struct conn *conn = server->conn;
    const void *payload = NULL;
    for (const struct frame *frame; !lane->halted && (frame = conn->ops->peek(conn, &payload));) {
        lane->halted = !take_frame(lane, server, frame, payload);
        if (lane->halted)
            FAULT(lane->faults, STATUS_PEER, "%s sent a result that nobody asked for", conn->peer);
        conn->ops->consume(conn);
    }
}

static void slide_window(struct lane *lane)
{
    while (lane->oldest < lane->next && chunk_at(lane, lane->oldest)->answered) {
        struct chunk *chunk = chunk_at(lane, lane->oldest++);
        lane->open_bytes -= frame_span(chunk->bytes);
        if (chunk->is_last)
            chunk->segment->done(chunk->segment);
    }
}

static void progress(struct task *task)
{
    struct lane *lane = CONTAINER_OF(task, struct lane, task);
    for (uint32_t i = 0; i < lane->server_count; i++)
        take_results(lane, &lane->servers[i]);
    if (lane->halted)
        return;
    slide_window(lane);
    fill_window(lane);
}

static void arrive(struct task *task)
{
    struct segment *segment = CONTAINER_OF(task, struct segment, arrival);
    struct lane *lane = segment->lane;
    *lane->uncut_end = segment;
    lane->uncut_end = &segment->next;
    loop_post(lane->loop, &lane->task);
}

void lane_append(struct lane *lane, struct segment *segment)
{
    segment->lane = lane;
    segment->arrival = (struct task){.run = arrive};
    segment->next = NULL;
    segment->cut_bytes = 0;
    loop_post(lane->loop, &segment->arrival);
}

const void *lane_retained(const struct lane *lane, uint64_t position, size_t *bytes)
{
    if (position >= lane->next || lane->next - position > lane->chunk_capacity)
        return NULL;
    const struct chunk *chunk = chunk_at(lane, position);
    if (!chunk->answered ||
        chunk->server->answered_bytes - chunk->server_at > chunk->server->ring_bytes)
        return NULL;
    *bytes = chunk->bytes;
    return chunk->result;
}

void lane_share_window(struct lane *one, struct lane *other)
{
    one->sibling = other;
    other->sibling = one;
}

void lane_pin(struct lane *lane, const struct conn *conn)
{
    for (struct server *each = lane->servers; each < lane->servers + lane->server_count; each++) {
        each->weight = each->conn == conn ? lane->total_weight : 0;
        each->owed = 0;
        if (each->conn == conn)
            lane->next_server = each;
    }
}

void lane_on_summons(struct lane *lane, void (*summoned)(void *owner, uint64_t sequence),
                     void *owner)
{
    lane->summoned = summoned;
    lane->summons_owner = owner;
}

enum status lane_create(const struct mesh *mesh, uint32_t id, struct lane **created,
                        struct error *error)
{
    const struct roster *roster = mesh->roster;
    struct lane *lane = malloc(sizeof *lane);
    if (!lane)
        return FAIL_MEMORY(error, "a lane");
    uint64_t chunks_per_window = roster_lane_window(roster, id) / roster_lane_chunk(roster, id);
    *lane = (struct lane){
        .task.run = progress,
        .loop = mesh->lanes[id].loop,
        .faults = mesh->faults,
        .epoch = roster->epoch,
        .member = roster_own_machine(roster),
        .window_bytes = roster_lane_window(roster, id),
        .chunk_bytes = roster_lane_chunk(roster, id),
        .server_count = roster->summer_count,
        .total_weight = (int64_t)roster->total_weight,
        .uncut_end = &lane->uncut,
        .chunk_capacity = 2 * max_u64(2 * chunks_per_window, MIN_OPEN_CHUNKS),
    };
    lane->servers = calloc(lane->server_count, sizeof *lane->servers);
    lane->chunks = calloc(lane->chunk_capacity, sizeof *lane->chunks);
    if (!lane->servers || !lane->chunks) {
        lane_destroy(lane);
        return FAIL_MEMORY(error, "a lane");
    }

    /* Each lane starts its round at another server, so that lanes do not all load the same one. */
    for (uint32_t i = 0; i < lane->server_count; i++) {
        uint32_t summer = (i + roster_lane_thread(roster, id)) % lane->server_count;
        lane->servers[i] = (struct server){
            .conn = mesh->lanes[id].to_servers[summer],
            .weight = (int64_t)roster->summers[summer].weight,
            .ring_bytes = roster_ring_bytes(roster, id, summer),
        };
        lane->servers[i].conn->reader = &lane->task;
    }
    lane->next_server = lane->servers;
    *created = lane;
    return STATUS_OK;
}

void lane_destroy(struct lane *lane)
{
    if (!lane)
        return;
    free(lane->servers);
    free(lane->chunks);
    free(lane);
}
