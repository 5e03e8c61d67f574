#include "common/node/gauge/flood.h"

#include <math.h>
#include <stdlib.h>

#include "common/base/clock.h"
#include "common/net/verbs/fabric.h"

#define FIRST_WINDOW_BYTES (2 * KIB)
#define FAR_WINDOW_BYTES (32 * KIB)
#define LEAST_SPLIT_BYTES (8 * KIB)

enum {
    PINGS = 3,
    PIECES_PER_WINDOW = 4,
};

/* The queue keeps a link busy while a thread waits for a core. It forms slowly, or TCP would take
 * the delay for a loss, and waste the link on copies. */
static const double first_queue_seconds = 0.002, queue_growth = 0.04, longest_queue_seconds = 0.01;

/* An echo may be late by a round trip without any queue. But no switch could hold a long one. */
static const double longest_jitter = 0.01;

/* Until it has formed, a window grows by time and not by bytes, or a switch's burst allowance would
 * make it overshoot. It never shrinks, which would slow the frames that the target is timing. */
static const double doubling_seconds = 0.005;

/* Where round trips are long, as behind a job's queues, a window starts with what this fills. */
static const double first_bytes_per_second = 1e6;

/* Over RDMA it starts with no less than the port's nominal rate carries in a fabric's round trip.
 */
static const double fabric_round_trip = 10e-6;

/* A flow carries at most a ring in each round trip, so a long path takes several. They share a
 * first window. Their pieces are smaller too, or one's time at its flow's pace would look like a
 * queue. */
static const double round_trip_per_flow = 0.0125;

/* One connection. Once it is made, all but the first three belong to its loop. */
struct flow {
    struct flow *next;
    uint32_t number;
    struct node target;

    struct conn_params params;
    const char *zeros;
    uint32_t split; /* the flows that the path's length calls for */
    struct conn *conn;
    struct task reader;
    double began;
    uint64_t echo_count;
    double round_trip, least_round_trip;
    uint64_t first_window_bytes, window_bytes, open_bytes;
};

/* An echo repeats the header, so that carries the microseconds at which the frame was sent. It also
 * tells the target of the round trip. */
static void send_piece(struct flow *flow, uint64_t bytes)
{
    struct frame frame = {
        .type = FRAME_CHUNK,
        .flags = FRAME_HAS_PAYLOAD,
        .description.collective = COLLECTIVE_PROBE,
        .offset = (uint64_t)((clock_now() - flow->began) * 1e6),
        .bytes = (uint32_t)bytes,
        .key = bytes ? (uint32_t)fmax(flow->round_trip * 1e6, 1) : 0,
    };
    flow->open_bytes += frame_span(bytes);
    flow->conn->ops->send(flow->conn, &frame, flow->zeros);
}

static void take_echo(struct flow *flow, const struct frame *echo)
{
    double age = clock_now() - flow->began;
    double queue = fmin(first_queue_seconds + queue_growth * age, longest_queue_seconds);
    double seconds = fmax(age - (double)echo->offset * 1e-6, 1e-6);
    flow->open_bytes -= min_u64(frame_span(echo->bytes), flow->open_bytes);
    flow->round_trip = fmax(fmin(flow->round_trip, seconds), flow->least_round_trip);
    double growth = fmin(seconds / doubling_seconds, 1);
    double jitter = fmin(flow->round_trip, fmax(flow->least_round_trip, longest_jitter));
    if (seconds < flow->round_trip + jitter + queue)
        flow->window_bytes =
            min_u64(flow->window_bytes + (uint64_t)(growth * echo->bytes), GAUGE_RING_BYTES);
    if (++flow->echo_count == PINGS)
        flow->window_bytes = max_u64(
            min_u64((uint64_t)(flow->round_trip * first_bytes_per_second), FAR_WINDOW_BYTES) /
                flow->split,
            flow->first_window_bytes);
}

static void progress(struct task *task)
{
    struct flow *flow = CONTAINER_OF(task, struct flow, reader);
    struct conn *conn = flow->conn;
    const void *payload = NULL;
    for (const struct frame *echo; (echo = conn->ops->peek(conn, &payload));
         conn->ops->consume(conn))
        take_echo(flow, echo);
    if (flow->echo_count < PINGS && flow->open_bytes == 0)
        send_piece(flow, 0);
    uint64_t span = flow->window_bytes;
    if (span > LEAST_SPLIT_BYTES)
        span = clamp_u64(span / PIECES_PER_WINDOW / flow->split, LEAST_SPLIT_BYTES / 2,
                         GAUGE_CHUNK_BYTES);
    uint64_t bytes = round_down(span - sizeof(struct frame), FRAME_ALIGNMENT);
    while (flow->echo_count >= PINGS && flow->open_bytes + frame_span(bytes) <= flow->window_bytes)
        send_piece(flow, bytes);
}

static void begin(const struct route *route, struct conn *conn)
{
    struct flow *flow = route->owner;
    flow->conn = conn;
    flow->began = clock_now();
    conn->reader = &flow->reader;
    conn_wake_reader(conn, route->params.loop);
}

static void report_failure(const struct route *route, struct error *error)
{
    error_prefix(error, "%s ", route->params.self);
    fault_report(route->params.faults, error);
}

static void ignore(void *owner, const struct error *error)
{
    (void)owner, (void)error;
}

/* The job's own window comes and goes in this machine's queue. A flood that took that for the
 * target's would hold back. */
static double least_round_trip(const struct roster *roster)
{
    double rate = (double)roster->nodes[roster->self].rate;
    double queued = (double)roster->window_bytes / fmax(rate, 1) - roster->round_trip;
    return roster->measures ? 0 : fmax(queued, 0) / 2;
}

/* While the job runs, a link's rate is in doubt, and tensors need their part of it. */
static uint64_t first_window(const struct route *route, const struct roster *roster)
{
    const struct port *port = fabric_port(route->params.fabric, route->params.rail);
    double rate = route->transport && roster->measures ? port->gigabits * 1e9 / 8 : 0;
    return clamp_u64((uint64_t)(rate * fabric_round_trip), FIRST_WINDOW_BYTES, GAUGE_RING_BYTES);
}

static enum status add_flow(struct floods *floods, uint32_t number, const struct node *target,
                            uint32_t thread, uint32_t split, struct error *error)
{
    struct mesh *mesh = floods->mesh;
    struct flow *flow = malloc(sizeof *flow);
    if (!flow)
        return FAIL_MEMORY(error, "measuring a link");
    struct route route = mesh_gauge_route(mesh, thread, target);
    route.params.faults =
        mesh->roster->measures ? mesh->faults : (struct fault_sink){.report = ignore};
    route.params.self = roster_own_label(mesh->roster);
    route.params.peer = flow->target.label;
    route.params.peer_index = target->index;
    route.made = begin;
    route.failed = report_failure;
    route.owner = flow;
    *flow = (struct flow){floods->flows,
                          number,
                          *target,
                          route.params,
                          mesh->zeros,
                          split,
                          .reader.run = progress,
                          .round_trip = INFINITY,
                          .least_round_trip = least_round_trip(mesh->roster),
                          .first_window_bytes = first_window(&route, mesh->roster),
                          .window_bytes = FIRST_WINDOW_BYTES};
    floods->flows = flow;
    return connector_dial(mesh->connector, &route, error);
}

enum status floods_start(struct floods *floods, uint32_t number, const struct node *target,
                         double round_trip, struct error *error)
{
    const struct roster *roster = floods->mesh->roster;
    uint32_t lanes = (uint32_t)roster->geometry.lanes_per_order;
    uint32_t split = (uint32_t)fmin(fmax(round_trip / round_trip_per_flow, 1), MAX_LANES);
    struct node seated = *target;
    while (seated.index < roster->node_count && roster->nodes[seated.index].id != seated.id)
        seated.index++;
    if (seated.index < roster->node_count)
        seated = roster->nodes[seated.index];
    for (uint32_t i = 0; i < max_u64(split, lanes); i++) {
        uint32_t lane =
            roster_data_lane(roster, roster_own_local_rank(roster), i % lanes, ORDER_CALL);
        TRY(add_flow(floods, number, &seated, roster_lane_thread(roster, lane), split, error));
    }
    return STATUS_OK;
}

void floods_stop(struct floods *floods, uint32_t number)
{
    for (struct flow **link = &floods->flows, *flow; (flow = *link);) {
        if (flow->number != number) {
            link = &flow->next;
            continue;
        }
        *link = flow->next;
        connector_cancel(floods->mesh->connector, flow);
        mesh_lock(floods->mesh, flow->params.loop);
        if (flow->conn)
            flow->conn->ops->destroy(flow->conn);
        loop_cancel(flow->params.loop, &flow->reader);
        mesh_unlock(floods->mesh, flow->params.loop);
        free(flow);
    }
}

void floods_stop_all(struct floods *floods)
{
    while (floods->flows)
        floods_stop(floods, floods->flows->number);
}
