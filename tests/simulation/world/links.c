#include "tests/simulation/world/links.h"

#include <math.h>

#include "common/net/transport/ring.h"

enum {
    MTU = 9000,
    PACKET_HEADER_BYTES = 66,
};

static const double switch_seconds = 5e-6;

struct parcel {
    struct frame frame;
    char payload[FRAME_ALIGNMENT];
};

struct end {
    struct conn conn;
    struct host *host;
    struct conn_params params;
    struct end *other;
    bool is_closed;

    /* That are sent to this end: handled by its thread, received, sent, and waiting for the NIC. */
    struct fifo parcels;
    size_t arrived, received, sent;
    uint64_t sent_bytes; /* of the first that waits */
};

static struct end *end_of(struct conn *conn)
{
    return CONTAINER_OF(conn, struct end, conn);
}

static void arrive(void *subject)
{
    struct end *end = subject;
    const struct parcel *parcel = fifo_at(&end->parcels, end->arrived++);
    if (end->is_closed)
        return;
    conn_count_received(&end->params, frame_wire_bytes(&parcel->frame));
    conn_wake_reader(&end->conn, end->params.loop);
}

/* A thread handles one frame at a time. Floods cost it nothing. */
static void receive(void *subject)
{
    struct end *end = subject;
    const struct frame *frame = &((struct parcel *)fifo_at(&end->parcels, end->received++))->frame;
    if (frame->description.collective == COLLECTIVE_PROBE) {
        arrive(end);
        return;
    }
    double *busy_until = &end->host->busy_until[end->params.rail];
    *busy_until = fmax(*busy_until, now()) + (frame->type == FRAME_CHUNK
                                                  ? frame->bytes * job.shape.seconds_per_summed_byte
                                                  : job.shape.chunk_seconds);
    after(*busy_until - now(), &job.world, arrive, end);
}

static void await_turn(struct host *sender, struct end *end)
{
    struct end **place = fifo_push(&sender->turns);
    if (!place)
        fail("out of memory");
    *place = end;
}

/* A NIC sends one packet of each connection in turn. The switch queues packets for a link in the
 * order in which they come, and has room for all. */
static void send_packet(void *subject)
{
    struct host *sender = subject;
    if (!(sender->is_sending = sender->turns.count > 0))
        return;
    struct end *end = *(struct end **)fifo_front(&sender->turns);
    const struct parcel *parcel = fifo_at(&end->parcels, end->sent);
    uint64_t bytes = min_u64(frame_wire_bytes(&parcel->frame) - end->sent_bytes, MTU);
    double seconds = (double)(bytes + PACKET_HEADER_BYTES) / job.shape.link_rate;
    double *until = &end->host->receiving_until;
    *until = fmax(*until, now() + seconds + switch_seconds) + seconds;
    if ((end->sent_bytes += bytes) == frame_wire_bytes(&parcel->frame)) {
        end->sent++;
        end->sent_bytes = 0;
        after(*until - now(), &job.world, receive, end);
    }
    fifo_pop(&sender->turns);
    if (end->sent < end->parcels.count)
        await_turn(sender, end);
    after(seconds, &job.world, send_packet, sender);
}

static void send_frame(struct conn *conn, const struct frame *frame, const void *payload)
{
    struct end *sender = end_of(conn);
    struct parcel *parcel = fifo_push(&sender->other->parcels);
    if (!parcel)
        fail("out of memory");
    parcel->frame = *frame;
    if (frame_payload_bytes(frame) > 0 && frame->bytes <= sizeof parcel->payload)
        memcpy(parcel->payload, payload, frame->bytes);
    if (sender->other->sent + 1 == sender->other->parcels.count)
        await_turn(sender->host, sender->other);
    if (!sender->host->is_sending)
        send_packet(sender->host);
}

static const struct frame *peek(struct conn *conn, const void **payload)
{
    static char zeros[MAX_CHUNK_BYTES];
    struct end *end = end_of(conn);
    if (end->arrived == 0)
        return NULL;
    const struct parcel *parcel = fifo_front(&end->parcels);
    *payload = parcel->frame.bytes <= sizeof parcel->payload ? parcel->payload : zeros;
    return &parcel->frame;
}

static void consume(struct conn *conn)
{
    struct end *end = end_of(conn);
    fifo_pop(&end->parcels);
    end->arrived--;
    end->received--;
    end->sent--;
}

static void close_end(struct conn *conn)
{
    end_of(conn)->is_closed = true;
}

void timed_links_join(struct host *const hosts[2], const struct route *const routes[2],
                      struct conn *conns[2])
{
    static const struct conn_ops ops = {
        .send = send_frame, .peek = peek, .consume = consume, .destroy = close_end};
    struct end *ends = allocate(2 * sizeof *ends);
    for (int i = 0; i < 2; i++) {
        ends[i] = (struct end){{&ops, .peer = routes[i]->params.peer},
                               hosts[i],
                               routes[i]->params,
                               &ends[1 - i],
                               .parcels = FIFO_OF(struct parcel)};
        conns[i] = &ends[i].conn;
    }
}
