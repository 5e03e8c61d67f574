#include "tests/simulation/world/links.h"

#include <math.h>

#include "common/net/transport/ring.h"

enum {
    MTU = 9000,
    PACKET_HEADER_BYTES = 66,
};

static const double switch_seconds = 5e-6;

struct packet {
    struct frame frame;
    char payload[FRAME_ALIGNMENT];
};

struct end {
    struct conn conn;
    struct host *host;
    struct conn_params params;
    struct end *other;
    bool is_closed;

    /* That are sent to this end: handled by its thread, received, past the switch, and before it.
     */
    struct fifo packets;
    size_t arrived, received, switched;
};

static struct end *end_of(struct conn *conn)
{
    return CONTAINER_OF(conn, struct end, conn);
}

/* The seconds until the frame has crossed a link that is otherwise busy until `*free_at`. */
static double cross(double *free_at, const struct frame *frame)
{
    uint64_t bytes = frame_wire_bytes(frame);
    bytes += divide_up(bytes, MTU) * PACKET_HEADER_BYTES;
    *free_at = fmax(*free_at, now()) + (double)bytes / job.shape.link_rate;
    return *free_at - now();
}

static void arrive(void *subject)
{
    struct end *end = subject;
    const struct packet *packet = fifo_at(&end->packets, end->arrived++);
    if (end->is_closed)
        return;
    conn_count_received(&end->params, frame_wire_bytes(&packet->frame));
    conn_wake_reader(&end->conn, end->params.loop);
}

/* A thread handles one frame at a time. Floods cost it nothing. */
static void receive(void *subject)
{
    struct end *end = subject;
    const struct frame *frame = &((struct packet *)fifo_at(&end->packets, end->received++))->frame;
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

static void reach_switch(void *subject)
{
    struct end *end = subject;
    const struct packet *packet = fifo_at(&end->packets, end->switched++);
    after(cross(&end->host->receiving_until, &packet->frame), &job.world, receive, end);
}

static void send_frame(struct conn *conn, const struct frame *frame, const void *payload)
{
    struct end *sender = end_of(conn);
    struct packet *packet = fifo_push(&sender->other->packets);
    if (!packet)
        fail("out of memory");
    packet->frame = *frame;
    if (frame_payload_bytes(frame) > 0 && frame->bytes <= sizeof packet->payload)
        memcpy(packet->payload, payload, frame->bytes);
    after(cross(&sender->host->sending_until, frame) + switch_seconds, &job.world, reach_switch,
          sender->other);
}

static const struct frame *peek(struct conn *conn, const void **payload)
{
    static char zeros[MAX_CHUNK_BYTES];
    struct end *end = end_of(conn);
    if (end->arrived == 0)
        return NULL;
    const struct packet *packet = fifo_front(&end->packets);
    *payload = packet->frame.bytes <= sizeof packet->payload ? packet->payload : zeros;
    return &packet->frame;
}

static void consume(struct conn *conn)
{
    struct end *end = end_of(conn);
    fifo_pop(&end->packets);
    end->arrived--;
    end->received--;
    end->switched--;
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
                               .packets = FIFO_OF(struct packet)};
        conns[i] = &ends[i].conn;
    }
}
