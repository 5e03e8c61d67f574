#include "scheduler/epoch/geometry.h"

#include <inttypes.h>
#include <math.h>

#include "common/base/log.h"
#include "common/control/roster.h"
#include "common/control/timing.h"
#include "common/settings/settings.h"
#include "proto/frame.h"

#define ROOMY_WINDOW (768 * KIB)
#define MAX_WINDOW_PER_RANK (64 * MIB)
#define MAX_DELAY_BYTES (8 * MIB)
#define ROOMY_WINDOW_PER_REDUCER (128 * KIB)
#define MIN_CHUNK (8 * KIB)
#define FAST_CHUNK (64 * KIB)
#define MAX_CHUNK (256 * KIB)
#define MAX_PARTITION (4 * MIB)
#define SOCKET_BYTES (2560 * KIB) /* that Linux's default buffers have room for */

enum {
    CHUNKS_PER_REDUCER = 4,
    MAX_CHOSEN_LANES_PER_ORDER = 4,

    /* One window on the wire, and enough behind it to last while two votes go round. */
    WINDOWS_PER_CREDIT = 4,
};

/* The window covers a few round trips, and the time for which a busy host leaves a thread waiting.
 * More than that only lengthens the switch's queues, until they overflow. On fast links the
 * second part is capped, since the servers' memory follows the window. */
static const double round_trips_per_window = 4;
static const double scheduling_delay = 0.01;

/* No switch could queue three more round trips of a long path. */
static const double long_round_trips_per_window = 1.25;

/* An operation's first window travels with nothing to overlap it, so slow links get a small one.
 * So do hundreds of servers, whose window would otherwise be a good part of a whole model. */
static const double longest_window_seconds = 0.1, longest_large_window_seconds = 0.006;

/* Where that takes no longer than this, each lane has room for chunks of FAST_CHUNK. Smaller ones
 * would cost a fast link's threads more than their bytes do. */
static const double longest_fast_window_seconds = 0.002;

/* From here on, one thread is more likely to have been the limit than the link. */
static const double fast_bytes_per_second = 6e8;

/* A server has a thread for each lane, and one core sums about twice this from memory. */
static const double most_bytes_per_second_of_lane = 12.5e9;

static uint64_t wished_or(uint64_t wished, uint64_t chosen)
{
    return wished ? wished : chosen;
}

static uint64_t lanes_for_threads(const struct layout *layout,
                                  const struct measurement *measurement)
{
    if (measurement->bytes_per_second < fast_bytes_per_second * layout->local_size)
        return 1;
    double needed = ceil(measurement->bytes_per_second / most_bytes_per_second_of_lane);
    uint64_t of_machine = max_u64(MAX_CHOSEN_LANES_PER_ORDER, (uint64_t)needed);
    uint64_t wanted =
        min_u64(divide_up(of_machine, layout->local_size), MAX_CHOSEN_LANES_PER_ORDER);
    return clamp_u64(layout->cpus_per_worker / 2, 1, wanted);
}

/* A socket's buffers bound what one connection has on its way, and only root can raise their limit.
 */
static uint64_t choose_lanes_per_order(const struct layout *layout,
                                       const struct measurement *measurement)
{
    double in_flight = fmin(measurement->bytes_per_second * measurement->round_trip,
                            (double)(MAX_WINDOW_PER_RANK * layout->local_size));
    uint64_t for_sockets =
        divide_up((uint64_t)in_flight, SOCKET_BYTES * layout->reducer_count * layout->local_size);
    bool is_long = measurement->round_trip >= LONG_ROUND_TRIP;
    return clamp_u64(is_long ? for_sockets : 1, lanes_for_threads(layout, measurement), MAX_LANES);
}

static uint64_t choose_window(const struct layout *layout, const struct measurement *measurement,
                              uint64_t lanes_per_order)
{
    double rate = measurement->bytes_per_second;
    double in_flight =
        rate * fmin(round_trips_per_window * measurement->round_trip,
                    long_round_trips_per_window * measurement->round_trip + LONG_ROUND_TRIP / 2);
    double wanted = fmax(in_flight, fmin(in_flight + rate * scheduling_delay, MAX_DELAY_BYTES));
    double roomy = (double)max_u64(ROOMY_WINDOW, layout->reducer_count * ROOMY_WINDOW_PER_REDUCER);
    roomy = fmin(roomy, fmax(MAX_DELAY_BYTES, rate * longest_large_window_seconds));
    wanted = fmax(wanted, fmin(roomy, rate * longest_window_seconds));
    uint64_t fast = FAST_CHUNK * CHUNKS_PER_REDUCER * layout->reducer_count * layout->local_size *
                    lanes_per_order;
    wanted = fmax(wanted, fmin((double)fast, rate * longest_fast_window_seconds));
    uint64_t most = min_u64(MAX_WINDOW_PER_RANK * layout->local_size, GIB);
    uint64_t least = frame_span(MIN_CHUNK) * CHUNKS_PER_REDUCER *
                     max_u64(layout->reducer_count, layout->local_size);
    return max_u64((uint64_t)fmin(wanted, (double)most), least);
}

/* A long path's window is large for its distance, and not its rate. A large chunk would add its own
 * time on each link to the round trip. */
static uint64_t choose_chunk(const struct layout *layout, const struct measurement *measurement,
                             uint64_t window, uint64_t lanes_per_order)
{
    if (measurement->round_trip >= LONG_ROUND_TRIP) {
        const struct measurement near = {.bytes_per_second = measurement->bytes_per_second};
        window = min_u64(window, choose_window(layout, &near, lanes_per_order));
    }
    uint64_t lane_window = window / (layout->local_size * lanes_per_order);
    uint64_t wanted = lane_window / (max_u64(layout->reducer_count, 1) * CHUNKS_PER_REDUCER);
    uint64_t chunk = MIN_CHUNK;
    while (2 * chunk <= min_u64(wanted, MAX_CHUNK))
        chunk *= 2;
    return chunk;
}

static void size_from_window(const struct layout *layout, const Gs__Geometry *wishes,
                             const struct measurement *measurement, uint64_t window,
                             uint64_t lanes_per_order, Gs__Geometry *geometry)
{
    uint64_t chunk =
        wished_or(wishes->chunk_bytes, choose_chunk(layout, measurement, window, lanes_per_order));
    geometry->lanes_per_order = lanes_per_order;
    geometry->window_bytes = round_down(window, FRAME_ALIGNMENT);
    geometry->chunk_bytes = round_down(chunk, FRAME_ALIGNMENT);

    uint64_t whole_chunks =
        round_up(min_u64(window, MAX_PARTITION), geometry->chunk_bytes * layout->local_size);
    uint64_t partition = wished_or(wishes->partition_bytes, whole_chunks);
    geometry->partition_bytes = round_down(partition, FRAME_ALIGNMENT);
    geometry->credit = wished_or(wishes->credit, clamp_u64(WINDOWS_PER_CREDIT * window / partition,
                                                           WINDOWS_PER_CREDIT, MAX_CREDIT));

    geometry->worker_share = wishes->worker_share;
    geometry->min_machines = wishes->min_machines;
    geometry->max_staleness = wishes->max_staleness;
    uint64_t on_gpus = geometry_device_partition(layout->local_size, layout->reducer_count > 0,
                                                 geometry_asks_for_nccl(wishes));
    geometry->device_partition_bytes =
        round_down(wished_or(wishes->partition_bytes, on_gpus), FRAME_ALIGNMENT);
}

void geometry_choose(const struct layout *layout, const Gs__Geometry *wishes,
                     const struct measurement *measurement, Gs__Geometry *geometry)
{
    const struct measurement unknown = {0};
    measurement = measurement ? measurement : &unknown;
    if (layout->reducer_count == 0) {
        size_from_window(layout, wishes, measurement, MIB, 1, geometry);
        return;
    }

    uint64_t lanes_per_order =
        wished_or(wishes->lanes_per_order, choose_lanes_per_order(layout, measurement));
    uint64_t window =
        wished_or(wishes->window_bytes, choose_window(layout, measurement, lanes_per_order));
    size_from_window(layout, wishes, measurement, window, lanes_per_order, geometry);
}

void geometry_narrow(const struct layout *layout, const Gs__Geometry *wishes,
                     const struct measurement *measurement, Gs__Geometry *geometry)
{
    Gs__Geometry suited = *geometry;
    uint64_t window = wished_or(wishes->window_bytes,
                                choose_window(layout, measurement, geometry->lanes_per_order));
    size_from_window(layout, wishes, measurement, min_u64(window, geometry->window_bytes),
                     geometry->lanes_per_order, &suited);
    geometry->window_bytes = suited.window_bytes;
    geometry->chunk_bytes = min_u64(suited.chunk_bytes, geometry->chunk_bytes);
}

void geometry_log(const Gs__Geometry *geometry, double bytes_per_second, double round_trip)
{
    if (bytes_per_second > 0)
        log_info("the links sum %.1f MB/s with a round trip of %.0f us", bytes_per_second / 1e6,
                 round_trip * 1e6);
    log_info("window %" PRIu64 " bytes, chunks of %" PRIu64 ", partitions of %" PRIu64
             ", credit %" PRIu64 ", lanes %" PRIu64,
             geometry->window_bytes, geometry->chunk_bytes, geometry->partition_bytes,
             geometry->credit, geometry->lanes_per_order);
}
