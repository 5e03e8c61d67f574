#include "worker/lib/lane/probe.h"

#include <math.h>
#include <stdlib.h>

#include "common/base/clock.h"

#define MOST_BYTES (16 * MIB)

enum {
    PINGS = 4,
    FIRST_CHUNKS_PER_REDUCER = 2, /* with fewer, a round times a chunk's journey, not the links */
};

/* Long enough to outlast TCP's slow start and a switch's burst allowance. */
static const double long_enough = 0.04;

struct probe {
    struct member *member;
    struct lane *lane;
    struct segment segment;
    char *buffer;
    uint64_t round_count;
    double round_began;
    uint64_t bytes; /* of the next round that is timed */
    Gs__Ready figures;
};

/* Takes the maximum of the buffer's first `bytes` over all machines. */
static void start_round(struct probe *probe, uint64_t bytes, void (*done)(struct segment *))
{
    probe->segment = probe_segment(probe->buffer, bytes, EVERYONE, probe->round_count++);
    probe->segment.done = done;
    probe->segment.owner = probe;
    probe->round_began = clock_now();
    lane_append(probe->lane, &probe->segment);
}

static void time_or_report(struct segment *segment);

/* The machines must all stop after the same round, so they agree on it in the first byte. */
static void agree(struct segment *segment)
{
    struct probe *probe = segment->owner;
    double seconds = clock_now() - probe->round_began;
    Gs__Ready *figures = &probe->figures;
    figures->bytes_per_second = fmax(figures->bytes_per_second, (double)probe->bytes / seconds);
    probe->buffer[0] = (char)(seconds > long_enough + 4 * figures->round_trip);
    probe->bytes *= 2;
    start_round(probe, 1, time_or_report);
}

static void time_or_report(struct segment *segment)
{
    struct probe *probe = segment->owner;
    if (probe->bytes <= MOST_BYTES && !probe->buffer[0])
        start_round(probe, probe->bytes, agree);
    else
        member_report_ready(probe->member, probe->figures);
}

/* A round that is not timed follows the pings, to warm the connections up. */
static void count_ping(struct segment *segment)
{
    struct probe *probe = segment->owner;
    probe->figures.round_trip = fmin(probe->figures.round_trip, clock_now() - probe->round_began);
    if (probe->round_count < PINGS)
        start_round(probe, 1, count_ping);
    else
        start_round(probe, probe->bytes, time_or_report);
}

struct segment probe_segment(char *buffer, uint64_t bytes, uint16_t party, uint64_t sequence)
{
    return (struct segment){
        .description = {.collective = COLLECTIVE_PROBE, .count = bytes, .dtype = DTYPE_U8},
        .sequence = sequence,
        .count = bytes,
        .dtype = DTYPE_U8,
        .reduction = REDUCE_MAX,
        .divisor = 1,
        .source = party,
        .target = party,
        .input = buffer,
        .output = buffer,
    };
}

enum status probe_start(struct member *member, struct probe **created, struct error *error)
{
    const struct roster *roster = member->roster;
    struct probe *probe = *created = calloc(1, sizeof *probe);
    if (!probe || !(probe->buffer = calloc(MOST_BYTES, 1)))
        return FAIL_MEMORY(error, "measuring the links");
    probe->member = member;
    probe->figures = (Gs__Ready)GS__READY__INIT;
    probe->figures.round_trip = INFINITY;
    probe->bytes =
        min_u64(roster->geometry.chunk_bytes * roster->reducer_count * FIRST_CHUNKS_PER_REDUCER,
                MOST_BYTES);

    struct lane_params params = {roster, roster_vote_lane(roster), member->mesh.loops[0],
                                 .faults = member->mesh.faults};
    TRY(lane_create(&params, &probe->lane, error));
    TRY(lane_connect(probe->lane, roster, member->mesh.lanes[params.id].to_servers, 0, error));
    start_round(probe, 1, count_ping);
    return STATUS_OK;
}

void probe_close(struct probe *probe)
{
    if (!probe)
        return;
    if (probe->member)
        loop_cancel(probe->member->mesh.loops[0], &probe->segment.arrival);
    lane_destroy(probe->lane);
    free(probe->buffer);
    free(probe);
}
