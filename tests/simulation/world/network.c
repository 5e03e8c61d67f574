#include "tests/simulation/world/network.h"

#include <stdlib.h>
#include <string.h>

#include "common/base/fifo.h"
#include "common/control/timing.h"
#include "common/net/transport/ring.h"

struct parcel {
    struct frame frame;
    const void *borrowed;
    char *copy; /* NULL until the payload has been read */
};

struct end {
    struct conn conn;
    struct host *host;
    struct conn_params params;
    uint32_t generation; /* of its host's connector */
    struct end *other;
    bool is_trunk, is_closed, is_broken;

    /* What is sent to this end, oldest first: consumed but still valid, arrived, on its way. */
    struct sequence sequence;
    struct fifo parcels;
    size_t consumed, arrived;
    uint64_t arrived_bytes; /* of all up to `arrived` */
    struct fifo landings;   /* the outputs of the results that are to land */
};

static struct end *last_used;

/* Real rings have so much slack that a lane hardly ever has to wait for room in one. */
WRAP(uint64_t, roster_ring_bytes)(const struct roster *roster, uint32_t lane, uint32_t reducer)
{
    uint64_t slack = job.shape.has_tight_rings ? frame_span(roster_lane_chunk(roster, lane)) : 0;
    return __real_roster_ring_bytes(roster, lane, reducer) - slack;
}

static struct end *end_of(struct conn *conn)
{
    return CONTAINER_OF(conn, struct end, conn);
}

static struct parcel *parcel_at(const struct end *end, size_t index)
{
    return fifo_at(&end->parcels, index);
}

/* What a frame counts against the window of its connection. */
static uint64_t counted_bytes(const struct end *end, const struct frame *frame)
{
    if (frame->type == FRAME_SUMMONS || frame->type == FRAME_CREDIT)
        return 0;
    return frame_span(end->is_trunk ? frame_payload_bytes(frame) : frame->bytes);
}

static bool is_kept(const struct end *end, const struct frame *frame)
{
    return !end->is_trunk && frame->type != FRAME_CHUNK;
}

static void read_payload(struct parcel *parcel)
{
    size_t bytes = frame_payload_bytes(&parcel->frame);
    parcel->copy = allocate(bytes);
    if (bytes > 0)
        memcpy(parcel->copy, parcel->borrowed, bytes);
}

/* A result stays readable even when spoilt, as it would in a ring. */
static void drop_oldest(struct end *end)
{
    struct parcel *parcel = parcel_at(end, 0);
    memset(parcel->copy, 0xa5, frame_payload_bytes(&parcel->frame));
    if (!is_kept(end, &parcel->frame))
        free(parcel->copy);
    end->arrived_bytes -= counted_bytes(end, &parcel->frame);
    fifo_pop(&end->parcels);
    end->consumed--;
    end->arrived--;
}

static void spoil_old_results(struct end *end)
{
    while (end->consumed > 0 &&
           end->arrived_bytes >=
               end->params.ring_bytes + frame_span(parcel_at(end, 0)->frame.bytes))
        drop_oldest(end);
}

static void report(struct end *end, enum link_fault_kind kind)
{
    struct error error;
    if (end->is_closed || end->conn.is_broken || end->generation != end->host->generation ||
        end->host->member.state == MEMBER_ENDED)
        return;
    error_set(&error, STATUS_PEER, "%s saw its connection to %s break", end->params.self,
              end->params.peer);
    error.link_fault = (struct link_fault){kind, end->params.peer_index};
    end->conn.is_broken = true;
    fault_report(end->params.faults, &error);
}

static void notice_closing(void *end)
{
    report(end, LINK_FAULT_CLOSED);
}

static void notice_silence(void *end)
{
    report(end, LINK_FAULT_SILENT);
}

/* A process that has exited answers with a reset, and one that has ended reads no more. */
static void arrive(void *subject)
{
    struct end *end = subject, *sender = end->other;
    double cut_for = path_cut_until(end->host, sender->host) - now();
    double patience = timing_data_silence(job.settings.timeout);
    if (cut_for > 0 && cut_for < patience && !end->is_broken) {
        after(cut_for, &job.world, arrive, end);
        return;
    }
    if (!end->is_broken && (cut_for > 0 || end->is_closed || end->host->actor.gone))
        after(cut_for > 0 ? patience : 0, &sender->host->actor,
              cut_for > 0 ? notice_silence : notice_closing, sender);
    end->is_broken |= cut_for > 0 || end->is_closed || end->host->actor.gone;
    if (end->is_broken)
        return;
    struct parcel *parcel = parcel_at(end, end->arrived);
    end->is_broken = !parcel->copy && (sender->is_closed || sender->host->actor.gone ||
                                       sender->host->member.state == MEMBER_ENDED);
    if (end->is_broken)
        return;
    if (!parcel->copy)
        read_payload(parcel);
    end->arrived++;
    conn_count_received(&end->params, frame_wire_bytes(&parcel->frame));
    end->arrived_bytes += counted_bytes(end, &parcel->frame);
    if (parcel->frame.type == FRAME_CHUNK)
        last_used = end;
    if (!is_kept(end, &parcel->frame) && end->arrived_bytes > end->params.ring_bytes)
        fail("%s overran a ring of %d bytes", sender->host->name, (int)end->params.ring_bytes);
    spoil_old_results(end);
    conn_wake_reader(&end->conn, end->params.loop);
}

/* Only floods are held to a link's rate, so that other frames can overtake each other at will. */
static double flood_delay(const struct end *end, const struct frame *frame)
{
    struct host *target = end->host;
    if (frame->description.collective != COLLECTIVE_PROBE || frame->type != FRAME_CHUNK)
        return 0;
    target->flooded_until = fmax(target->flooded_until, now()) + frame->bytes / target->rate;
    return fmax(target->flooded_until - fmax(end->sequence.last, now()), 0);
}

static void send_frame(struct conn *conn, const struct frame *frame, const void *payload)
{
    struct end *sender = end_of(conn), *end = sender->other;
    struct parcel *parcel = fifo_push(&end->parcels);
    if (!parcel)
        fail("out of memory");
    *parcel = (struct parcel){*frame, payload, NULL};
    if (one_in(2))
        read_payload(parcel);
    job.tally->paired_chunks +=
        end->host->is_server && frame->flags & FRAME_NEXT_PAIRS && frame->bytes > 0;
    job.tally->settled_chunks += (frame->flags & FRAME_IS_SETTLED) != 0;
    soon_in_order(&end->sequence, flood_delay(end, frame), &job.world, arrive, end);
}

static uint32_t locate(struct conn *conn, void *output, size_t bytes, bool lasts)
{
    (void)bytes;
    void **landing = lasts ? fifo_push(&end_of(conn)->landings) : NULL;
    if (landing)
        *landing = output;
    return landing != NULL;
}

static bool is_landing(const struct frame *frame)
{
    return frame->type == FRAME_RESULT && frame->landing;
}

static const struct frame *peek(struct conn *conn, const void **payload)
{
    struct end *end = end_of(conn);
    if (end->consumed == end->arrived)
        return NULL;
    const struct parcel *parcel = parcel_at(end, end->consumed);
    *payload = parcel->copy;
    if (is_landing(&parcel->frame))
        memcpy(*(void **)fifo_front(&end->landings), parcel->copy, parcel->frame.bytes);
    return &parcel->frame;
}

static void consume(struct conn *conn)
{
    struct end *end = end_of(conn);
    const struct frame *frame = &parcel_at(end, end->consumed++)->frame;
    if (is_landing(frame)) {
        fifo_pop(&end->landings);
        job.tally->landed_results++;
    }
    if (!is_kept(end, frame))
        drop_oldest(end);
}

static void close_end(struct conn *conn)
{
    struct end *end = end_of(conn);
    end->is_closed = true;
    if (now() >= path_cut_until(end->host, end->other->host))
        soon(&end->other->host->actor, notice_closing, end->other);
}

static const struct conn_ops ops = {
    .send = send_frame, .locate = locate, .peek = peek, .consume = consume, .destroy = close_end};

void network_join(struct host *const hosts[2], const struct route *const routes[2],
                  struct conn *conns[2])
{
    struct end *ends = allocate(2 * sizeof *ends);
    for (int i = 0; i < 2; i++) {
        ends[i] = (struct end){
            .conn = {&ops, .peer = routes[i]->params.peer},
            .host = hosts[i],
            .params = routes[i]->params,
            .generation = hosts[i]->generation,
            .other = &ends[1 - i],
            .is_trunk = routes[i]->purpose == PURPOSE_TRUNK,
            .parcels = FIFO_OF(struct parcel),
            .landings = FIFO_OF(void *),
        };
        conns[i] = &ends[i].conn;
    }
    if (ends[0].params.ring_bytes != ends[1].params.ring_bytes)
        fail("%s and %s disagree about the size of a ring", hosts[0]->name, hosts[1]->name);
}

void network_break(enum link_fault_kind kind)
{
    action *notice = kind == LINK_FAULT_CLOSED ? notice_closing : notice_silence;
    struct end *first = !last_used || one_in(2) ? last_used : last_used->other;
    if (!first)
        return;
    first->is_broken = first->other->is_broken = true;
    soon(&first->host->actor, notice, first);
    if (one_in(2) || first->host->is_struck)
        soon(&first->other->host->actor, notice, first->other);
}
