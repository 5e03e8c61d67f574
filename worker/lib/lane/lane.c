#include "worker/lib/lane/lane.h"

#include <stdlib.h>
#include <string.h>

#include "common/base/clock.h"
#include "worker/lib/lane/balancer.h"
#include "worker/lib/lane/replay_log.h"

enum lane_state {
    LANE_HALTED,
    LANE_UNUSED,   /* connected, but nothing has ever been appended */
    LANE_AGREEING, /* on the position at which this epoch starts */
    LANE_FLOWING,
};

/* An epoch of a lane opens by taking the minimum of each over the members. */
struct start {
    int64_t first_lacking;
    int64_t negated_answered_end;
};

struct lane {
    struct task task;
    struct loop *loop;
    struct fault_sink faults;
    uint32_t id, member_count;
    struct window_share *share;
    bool is_busy;
    void (*summoned)(void *owner, uint64_t sequence);
    void *summons_owner;
    struct replay_log log;

    /* The rest is for one epoch. While chunks are sent again, its positions trail the replay log's.
     */
    enum lane_state state;
    uint32_t epoch;
    struct balancer balancer;
    uint64_t window_bytes;
    struct start own_start;
    uint64_t first_awaited;
    uint64_t next;
    uint64_t open_bytes; /* of all positions between the two */
};

static bool window_admits(const struct lane *lane, const struct server *server, uint64_t span,
                          uint32_t halvings)
{
    if (lane->first_awaited == lane->next)
        return true;
    uint32_t others = lane->share ? lane->share->busy_count - lane->is_busy : 0;
    return lane->open_bytes + span <= (lane->window_bytes >> halvings) / (others + 1) &&
           lane->next - lane->first_awaited < lane->log.capacity / 2 &&
           server_has_room(server, span);
}

static void note_load(struct lane *lane)
{
    struct window_share *share = lane->share;
    if (share && !(share->busy_count += (lane->open_bytes > 0) - lane->is_busy))
        share->answered_at = 0;
    lane->is_busy = lane->open_bytes > 0;
}

static void note_pace(const struct lane *lane, uint64_t answered_bytes)
{
    struct window_share *share = lane->share;
    if (!share || !share->measured || answered_bytes == 0)
        return;
    double now = clock_now();
    if (share->answered_at > 0) {
        share->answered_bytes += answered_bytes;
        share->seconds += now - share->answered_at;
    }
    share->answered_at = now;
    if (share->seconds >= PACE_SECONDS)
        loop_post(lane->loop, share->measured);
}

/* A failed job hands its tensors back at once, and the caller may then change a payload that was
 * lent and is still on its way. If that chunk is early, no rank can take the false sum for a
 * result. */
static void send_chunk(struct lane *lane, struct chunk *chunk)
{
    struct conn *conn = chunk->server->conn;
    bool is_early = chunk->is_early && !chunk->answered;
    bool may_land = conn->ops->locate && chunk->output && !chunk->answered && !chunk->is_recoded;
    bool lasts = is_early && chunk->segment->output_lasts;
    chunk->frame.landing =
        may_land ? conn->ops->locate(conn, chunk->output, chunk->frame.bytes, lasts) : 0;
    chunk->frame.flags = (chunk->frame.flags & ~FRAME_MAY_LEND) | (is_early ? FRAME_MAY_LEND : 0);
    chunk->frame.epoch = lane->epoch;
    conn->ops->send(conn, &chunk->frame, chunk->payload);
    if (description_is_brief(&chunk->frame.description))
        loop_linger(lane->loop);
}

/* Deals chunks until the window is full, or until a server that has had a chunk's worth is due for
 * more. True in that case. */
static bool deal_round(struct lane *lane)
{
    for (uint64_t round = lane->next + 1; replay_log_has(&lane->log, lane->next); lane->next++) {
        struct deal deal = replay_log_deal(&lane->log, lane->next);
        struct server *server = balancer_pick(&lane->balancer, deal);
        uint64_t most = max_u64(server->chunk_bytes >> deal.halvings, MIN_CHUNK_BYTES);
        uint64_t span = replay_log_span(&lane->log, lane->next, most);
        uint64_t had = server->round == round ? server->round_bytes : 0;
        if (!window_admits(lane, server, span, deal.halvings))
            return false;
        if (had >= most)
            return true;
        server->round = round;
        server->round_bytes = had + span;
        if (lane->next == lane->log.next)
            replay_log_cut(&lane->log, most);
        struct chunk *chunk = replay_log_at(&lane->log, lane->next);
        chunk->awaited = true;
        chunk->server = server;
        chunk->server_at = server->sent_bytes;
        balancer_charge(&lane->balancer, deal, server, span);
        lane->open_bytes += span;
    }
    return false;
}

/* If all members sent a whole window to one server after another, only one link would receive at a
 * time. So connections flush after each round, and each member starts its round elsewhere. */
static void fill_window(struct lane *lane)
{
    uint64_t first = lane->next;
    bool has_more = deal_round(lane);
    if (lane->next == first)
        return;
    uint64_t turn =
        (lane->log.member + 1) % lane->member_count * (lane->next - first) / lane->member_count;
    const struct server *pivot = replay_log_at(&lane->log, first + turn)->server;
    for (int pass = 0; pass < 2; pass++) {
        for (uint64_t position = first; position < lane->next; position++) {
            struct chunk *chunk = replay_log_at(&lane->log, position);
            if ((chunk->server < pivot) == pass)
                send_chunk(lane, chunk);
        }
    }
    if (has_more)
        loop_post(lane->loop, &lane->task);
}

/* The pace is the tensor's, so a chunk also stands for what NCCL has carried beside it. */
static void slide_window(struct lane *lane)
{
    uint64_t summed_bytes = 0;
    for (; lane->first_awaited < lane->next; lane->first_awaited++) {
        const struct chunk *chunk = replay_log_at(&lane->log, lane->first_awaited);
        uint64_t span = frame_span(chunk->frame.bytes);
        uint32_t part = chunk->deal.kind == DEAL_SPARES ? chunk->deal.part : WHOLE_PART;
        if (chunk->awaited)
            break;
        lane->open_bytes -= span;
        summed_bytes += part ? span * WHOLE_PART / part : 0;
    }
    note_pace(lane, summed_bytes);
}

static void ask_for_start(struct lane *lane)
{
    struct frame frame = {
        .type = FRAME_CHUNK,
        .flags = FRAME_HAS_PAYLOAD,
        .dtype = DTYPE_I64,
        .reduction = REDUCE_MIN,
        .epoch = lane->epoch,
        .description.collective = COLLECTIVE_START,
        .bytes = sizeof lane->own_start,
        .divisor = 1,
        .source = EVERYONE,
        .target = EVERYONE,
    };
    struct conn *conn = lane->balancer.lead->conn;
    lane->own_start = (struct start){(int64_t)lane->log.oldest, -(int64_t)lane->log.answered_end};
    lane->state = LANE_AGREEING;
    conn->ops->send(conn, &frame, &lane->own_start);
}

static bool take_start(struct lane *lane, const struct frame *frame, const void *payload)
{
    struct start start;
    if (frame->description.collective != COLLECTIVE_START ||
        frame_payload_bytes(frame) != sizeof start)
        return false;
    memcpy(&start, payload, sizeof start);
    uint64_t first = (uint64_t)start.first_lacking, end = -(uint64_t)start.negated_answered_end;
    if (first < lane->log.first_kept || first > lane->log.oldest || end < lane->log.answered_end ||
        end > lane->log.next)
        return false;
    replay_log_uncut(&lane->log, end);
    lane->first_awaited = lane->next = first;
    lane->state = LANE_FLOWING;
    return true;
}

static bool take_result(struct lane *lane, struct server *server, const struct frame *frame,
                        const void *payload)
{
    uint32_t ahead = frame->position - (uint32_t)lane->first_awaited;
    if (ahead >= lane->next - lane->first_awaited)
        return false;
    struct chunk *chunk = replay_log_at(&lane->log, lane->first_awaited + ahead);
    if (chunk->server != server || chunk->server_at != server->answered_bytes ||
        frame->landing != chunk->frame.landing ||
        frame_payload_bytes(frame) != (chunk->output ? chunk->frame.bytes : 0))
        return false;
    chunk->awaited = false;
    if (description_is_brief(&frame->description))
        loop_linger(lane->loop); /* for the caller's next one */
    server->answered_bytes += frame_span(chunk->frame.bytes);
    if (!chunk->answered)
        replay_log_answer(&lane->log, lane->first_awaited + ahead, frame->flags,
                          frame->landing ? chunk->output : payload);
    return true;
}

/* False if the server is not making sense. */
static bool take_frame(struct lane *lane, struct server *server, const struct frame *frame,
                       const void *payload)
{
    if (frame->type == FRAME_SUMMONS && lane->summoned) {
        lane->summoned(lane->summons_owner, frame->sequence);
        return true;
    }
    if (frame->type != FRAME_RESULT || frame->epoch != (uint8_t)lane->epoch ||
        lane->state == LANE_UNUSED)
        return false;
    return lane->state == LANE_AGREEING ? take_start(lane, frame, payload)
                                        : take_result(lane, server, frame, payload);
}

static void take_frames(struct task *task)
{
    struct server *server = CONTAINER_OF(task, struct server, reader);
    struct lane *lane = server->lane;
    struct conn *conn = server->conn;
    const void *payload = NULL;
    bool has_news = false;
    for (const struct frame *frame;
         lane->state != LANE_HALTED && (frame = conn->ops->peek(conn, &payload));) {
        if (!take_frame(lane, server, frame, payload)) {
            lane->state = LANE_HALTED;
            FAULT(lane->faults, STATUS_PEER, "%s sent a result that nobody asked for", conn->peer);
        }
        conn->ops->consume(conn);
        has_news = true;
    }
    if (has_news)
        loop_post(lane->loop, &lane->task);
}

static void progress(struct task *task)
{
    struct lane *lane = CONTAINER_OF(task, struct lane, task);
    if (lane->state == LANE_UNUSED && replay_log_has(&lane->log, 0))
        ask_for_start(lane);
    if (lane->state != LANE_FLOWING)
        return;
    slide_window(lane);
    replay_log_settle(&lane->log);
    fill_window(lane);
    note_load(lane);
}

static void arrive(struct task *task)
{
    struct segment *segment = CONTAINER_OF(task, struct segment, arrival);
    replay_log_append(&segment->lane->log, segment);
    loop_post(segment->lane->loop, &segment->lane->task);
}

void lane_append(struct lane *lane, struct segment *segment)
{
    segment->lane = lane;
    segment->arrival = (struct task){.run = arrive};
    loop_post(lane->loop, &segment->arrival);
}

void lane_withdraw(struct segment *segment)
{
    if (segment->lane)
        loop_cancel(segment->lane->loop, &segment->arrival);
}

bool lane_is_quiet(const struct lane *lane)
{
    return lane->state == LANE_UNUSED ||
           (lane->state == LANE_FLOWING && lane->first_awaited == lane->log.next);
}

void lane_on_summons(struct lane *lane, void (*summoned)(void *owner, uint64_t sequence),
                     void *owner)
{
    lane->summoned = summoned;
    lane->summons_owner = owner;
}

enum status lane_connect(struct lane *lane, const struct roster *roster, struct conn **to_servers,
                         uint32_t turn, struct error *error)
{
    TRY(balancer_open(&lane->balancer, roster, lane->id, to_servers, turn, error));
    for (uint32_t i = 0; i < lane->balancer.count; i++) {
        struct server *server = &lane->balancer.servers[i];
        server->lane = lane;
        server->reader.run = take_frames;
        server->conn->reader = &server->reader;
        conn_wake_reader(server->conn, lane->loop);
    }
    lane->epoch = roster->epoch;
    lane->window_bytes = roster_lane_window(roster, lane->id);
    lane->state = LANE_UNUSED;
    if (lane->log.next > 0)
        ask_for_start(lane);
    loop_post(lane->loop, &lane->task);
    return STATUS_OK;
}

static void drop_servers(struct lane *lane)
{
    for (uint32_t i = 0; i < lane->balancer.count; i++)
        loop_cancel(lane->loop, &lane->balancer.servers[i].reader);
    balancer_close(&lane->balancer);
}

void lane_abandon(struct lane *lane)
{
    lane->log.first_kept = lane->log.answered_end;
}

void lane_disconnect(struct lane *lane)
{
    for (uint32_t i = 0; i < lane->balancer.count; i++)
        lane->balancer.servers[i].conn->reader = NULL;
    replay_log_secure(&lane->log);
    lane->state = LANE_HALTED;
    lane->open_bytes = 0;
    note_load(lane);
    drop_servers(lane);
}

enum status lane_create(const struct lane_params *params, struct lane **created,
                        struct error *error)
{
    const struct roster *roster = params->roster;
    uint32_t id = params->id;
    struct lane *lane = *created = malloc(sizeof *lane);
    if (!lane)
        return FAIL_MEMORY(error, "a lane");
    *lane = (struct lane){
        .task.run = progress,
        .loop = params->loop,
        .faults = params->faults,
        .share = params->share,
        .id = id,
        .member_count = roster->machine_count,
    };
    return replay_log_open(&lane->log, roster_own_machine(roster),
                           roster_most_lane_window(roster, id), roster_lane_chunk(roster, id),
                           error);
}

void lane_destroy(struct lane *lane)
{
    if (!lane)
        return;
    loop_cancel(lane->loop, &lane->task);
    drop_servers(lane);
    replay_log_close(&lane->log);
    free(lane);
}
