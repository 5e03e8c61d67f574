#include "common/node/gauge/meter.h"

#include <math.h>
#include <stdlib.h>

#include "common/base/clock.h"

/* A flood is timed once it has outlasted TCP's slow start and a switch's burst allowance. */
static const double warm_seconds = 0.015, warm_round_trips = 5, warm_bytes = 192 << 10;

/* For this many of the job's round trips, what is left of an earlier flood may take up the link. */
static const double draining_round_trips = 2;

/* It is timed in blocks, until two in a row agree. If none do, as when a CPU is the limit, the rate
 * over all of them counts. */
static const double block_seconds = 0.02, block_bytes = 96 << 10, agreement = 0.025;

/* On a long path, bytes come in bursts that are a round trip apart, and TCP's slow start may last
 * for seconds. While a block is this much faster than the one before, the timing starts over. */
static const double block_round_trips = 3, longest_round_trips = 40, slow_start_growth = 1.1;

static const double longest_seconds = 1.5;
static const double shortest_period = 0.001, samples_per_wait = 128;

enum {
    MOST_BLOCKS = 4
};

struct echo {
    struct echo *next;
    struct link_meter *meter;
    struct loop *loop;
    struct conn *conn;
    struct task reader;
};

/* ---- Echoes ---- */

static void answer(struct task *task)
{
    struct echo *echo = CONTAINER_OF(task, struct echo, reader);
    struct conn *conn = echo->conn;
    const void *payload = NULL;
    for (const struct frame *frame; (frame = conn->ops->peek(conn, &payload));) {
        struct frame result = *frame;
        result.type = FRAME_RESULT;
        result.landing = 0;
        if (frame->key && (!echo->meter->round_trip || frame->key < echo->meter->round_trip))
            echo->meter->round_trip = frame->key;
        if (frame->key > echo->meter->longest_round_trip)
            echo->meter->longest_round_trip = frame->key;
        conn->ops->consume(conn);
        conn->ops->send(conn, &result, echo->meter->mesh->zeros);
    }
}

static void drop_echoes(struct link_meter *meter, bool only_broken)
{
    for (struct echo **link = &meter->echoes, *echo; (echo = *link);) {
        struct loop *loop = echo->loop;
        mesh_lock(meter->mesh, loop);
        if (only_broken && !echo->conn->is_broken) {
            link = &echo->next;
        } else {
            *link = echo->next;
            echo->conn->ops->destroy(echo->conn);
            loop_cancel(loop, &echo->reader);
            free(echo);
        }
        mesh_unlock(meter->mesh, loop);
    }
}

static void sweep(struct task *task)
{
    drop_echoes(CONTAINER_OF(task, struct link_meter, sweep), true);
}

/* A flood ends by closing its connection. If anything else has gone wrong, its source says so. */
static void note_end(void *owner, const struct error *error)
{
    (void)error;
    struct link_meter *meter = owner;
    loop_post(meter->mesh->loops[0], &meter->sweep);
}

static void add_echo(const struct route *route, struct conn *conn)
{
    struct link_meter *meter = route->owner;
    struct echo *echo = malloc(sizeof *echo);
    if (!echo) {
        conn->ops->destroy(conn);
        return;
    }
    *echo = (struct echo){meter->echoes, meter, route->params.loop, conn, .reader.run = answer};
    meter->echoes = echo;
    conn->reader = &echo->reader;
    conn_wake_reader(conn, echo->loop);
}

/* Only a fault of this node's own, such as a lack of memory, is news to anybody. */
static void report_failure(const struct route *route, struct error *error)
{
    const struct link_meter *meter = route->owner;
    error_prefix(error, "%s ", route->params.self);
    if (error->link_fault.kind == LINK_FAULT_NONE)
        fault_report(meter->mesh->faults, error);
}

struct route link_meter_route(struct link_meter *meter, uint32_t thread)
{
    struct route route = mesh_gauge_route(meter->mesh, thread, &(struct node){0});
    route.params.faults = (struct fault_sink){note_end, meter};
    route.made = add_echo;
    route.failed = report_failure;
    route.owner = meter;
    return route;
}

/* ---- Timing ---- */

static void fit_add(struct fit *fit, struct sample sample)
{
    if (fit->count++ == 0)
        fit->first = sample;
    double time = sample.time - fit->first.time, bytes = sample.bytes - fit->first.bytes;
    fit->times += time;
    fit->bytes += bytes;
    fit->squares += time * time;
    fit->products += time * bytes;
}

static double fit_slope(const struct fit *fit)
{
    double spread = fit->count * fit->squares - fit->times * fit->times;
    return spread > 0 ? fmax((fit->count * fit->products - fit->times * fit->bytes) / spread, 0)
                      : 0;
}

/* What is sent would tell less, since a socket takes a whole window at once. */
static struct sample take_sample(struct link_meter *meter)
{
    struct timing *timing = &meter->timing;
    uint64_t received = 0;
    for (uint32_t i = 0; i < meter->mesh->loop_count; i++)
        received += meter->mesh->traffic[i].received;
    if (!timing->is_flooded && meter->round_trip > 0) {
        timing->is_flooded = true;
        timing->round_trip = fmin(timing->round_trip, meter->round_trip * 1e-6);
        timing->began = clock_now();
        timing->received = received;
    }
    return (struct sample){clock_now() - timing->began, (double)(received - timing->received)};
}

/* True, with the rate, once that is known. */
static bool note_sample(struct timing *timing, struct sample sample, double round_trip,
                        double *rate)
{
    double warm_up = warm_seconds + fmax(warm_round_trips * round_trip, timing->draining_seconds);
    bool is_warm = sample.time >= warm_up && sample.bytes * timing->sharers >= warm_bytes;
    double block = fmax(block_seconds, block_round_trips * timing->round_trip);
    double longest = fmax(longest_seconds + 2 * warm_up, longest_round_trips * timing->round_trip);
    if (!is_warm && sample.time < longest / 2)
        return false;
    fit_add(&timing->whole, sample);
    fit_add(&timing->block, sample);
    *rate = fit_slope(&timing->whole);
    if (sample.time >= longest)
        return true;
    if (sample.time - timing->block.first.time < block ||
        (sample.bytes - timing->block.first.bytes) * timing->sharers < block_bytes)
        return false;

    double before = timing->last_rate, latest = timing->last_rate = fit_slope(&timing->block);
    if (block > block_seconds && latest > slow_start_growth * before) {
        timing->whole = timing->block;
        timing->block_count = 0;
    }
    timing->block = (struct fit){0};
    if (fabs(latest - before) >= agreement * latest)
        return ++timing->block_count == MOST_BLOCKS;
    *rate = (before + latest) / 2;
    return true;
}

static void tick(struct task *task)
{
    struct link_meter *meter = CONTAINER_OF(task, struct link_meter, timer.expired);
    struct sample sample = take_sample(meter);
    Gs__Reading reading = GS__READING__INIT;
    reading.number = meter->timing.number;
    reading.round_trip = meter->round_trip * 1e-6;
    if (meter->timing.is_flooded &&
        note_sample(&meter->timing, sample, meter->longest_round_trip * 1e-6,
                    &reading.bytes_per_second))
        control_send(meter->control, ENVELOPE(READING, reading, &reading));
    else
        timer_arm(&meter->timer, fmax(shortest_period, sample.time / samples_per_wait));
}

void link_meter_init(struct link_meter *meter, struct mesh *mesh, struct control *control)
{
    *meter = (struct link_meter){mesh, control, .sweep.run = sweep,
                                 .timer = {mesh->loops[0], .expired.run = tick}};
}

void link_meter_start(struct link_meter *meter, uint32_t number, uint32_t sharers,
                      double round_trip)
{
    meter->timing = (struct timing){number, sharers, round_trip, .began = clock_now(),
                                    .draining_seconds = draining_round_trips * round_trip};
    meter->round_trip = meter->longest_round_trip = 0;
    timer_arm(&meter->timer, shortest_period);
}

void link_meter_stop(struct link_meter *meter, uint32_t number)
{
    if (meter->timing.number == number)
        timer_cancel(&meter->timer);
}

void link_meter_clear(struct link_meter *meter)
{
    timer_cancel(&meter->timer);
    drop_echoes(meter, false);
}
