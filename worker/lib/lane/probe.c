#include "worker/lib/lane/probe.h"

#include <math.h>
#include <stdlib.h>

#include "common/base/clock.h"

#define MOST_BYTES (16 * MIB)

enum {
    PINGS = 4,
    WARM_UP_FRACTION = 8,
    FIRST_CHUNKS_PER_REDUCER = 2, /* with fewer, a round times a chunk's journey, not the links */
};

/* Long enough to outlast TCP's slow start and a switch's burst allowance. */
static const double long_enough = 0.04;

struct probe {
    struct lane *lane;
    struct interrupt interrupt;
    struct segment segment;
    pthread_mutex_t mutex;
    pthread_cond_t returned;
    uint64_t sequence; /* of the next round to return */
    char *buffer;
    uint16_t party; /* who contributes, and receives */
};

static void segment_done(struct segment *segment)
{
    struct probe *probe = segment->owner;
    pthread_mutex_lock(&probe->mutex);
    probe->sequence++;
    pthread_cond_signal(&probe->returned);
    pthread_mutex_unlock(&probe->mutex);
}

static bool has_returned(struct probe *probe)
{
    pthread_mutex_lock(&probe->mutex);
    if (probe->sequence == probe->segment.sequence)
        condition_wait_until(&probe->returned, &probe->mutex, clock_now() + INTERRUPT_PERIOD);
    bool returned = probe->sequence != probe->segment.sequence;
    pthread_mutex_unlock(&probe->mutex);
    return returned;
}

/* Takes the maximum of the buffer's first `bytes` over the party. */
static enum status time_round(struct probe *probe, uint64_t bytes, double *seconds,
                              struct error *error)
{
    probe->segment = (struct segment){
        .description = {.collective = COLLECTIVE_PROBE, .count = bytes, .dtype = DTYPE_U8},
        .sequence = probe->sequence,
        .count = bytes,
        .dtype = DTYPE_U8,
        .reduction = REDUCE_MAX,
        .divisor = 1,
        .source = probe->party,
        .target = probe->party,
        .input = probe->buffer,
        .output = probe->buffer,
        .done = segment_done,
        .owner = probe,
    };
    double start = clock_now();
    lane_append(probe->lane, &probe->segment);
    while (!has_returned(probe))
        TRY(interrupt_check(probe->interrupt, error));
    *seconds = clock_now() - start;
    return STATUS_OK;
}

static enum status measure(struct probe *probe, const struct roster *roster, Gs__Ready *figures,
                           struct error *error)
{
    double seconds = 0;
    figures->round_trip = INFINITY;
    for (int i = 0; i < PINGS; i++) {
        TRY(time_round(probe, 1, &seconds, error));
        figures->round_trip = fmin(figures->round_trip, seconds);
    }

    uint64_t first =
        roster->geometry.chunk_bytes * roster->reducer_count * FIRST_CHUNKS_PER_REDUCER;
    uint64_t bytes = min_u64(first, MOST_BYTES);
    TRY(time_round(probe, bytes, &seconds, error)); /* warms the connections up */

    /* The machines must all stop after the same round, so they agree on it in the first byte. */
    for (; bytes <= MOST_BYTES && !probe->buffer[0]; bytes *= 2) {
        TRY(time_round(probe, bytes, &seconds, error));
        figures->bytes_per_second = fmax(figures->bytes_per_second, (double)bytes / seconds);
        probe->buffer[0] = (char)(seconds > long_enough + 4 * figures->round_trip);
        TRY(time_round(probe, 1, &seconds, error));
    }
    return STATUS_OK;
}

static struct probe probe_on(struct lane *lane, struct interrupt interrupt, void *buffer,
                             uint32_t party)
{
    return (struct probe){
        .lane = lane,
        .interrupt = interrupt,
        .mutex = PTHREAD_MUTEX_INITIALIZER,
        .returned = PTHREAD_COND_INITIALIZER,
        .buffer = buffer,
        .party = (uint16_t)party,
    };
}

enum status probe_echo(struct mesh *mesh, struct lane *lane, struct interrupt interrupt,
                       const struct echo *echo, double *seconds, struct error *error)
{
    struct probe probe = probe_on(lane, interrupt, echo->buffer, echo->machine);
    enum status status = time_round(&probe, echo->bytes / WARM_UP_FRACTION, seconds, error);
    if (status == STATUS_OK)
        status = time_round(&probe, echo->bytes, seconds, error);
    if (status != STATUS_OK)
        mesh_stop(mesh); /* the lane still holds the segment */
    return status;
}

enum status probe_links(struct mesh *mesh, struct lane *lane, struct interrupt interrupt,
                        Gs__Ready *figures, struct error *error)
{
    struct probe probe = probe_on(lane, interrupt, calloc(MOST_BYTES, 1), EVERYONE);
    enum status status = probe.buffer ? measure(&probe, mesh->roster, figures, error)
                                      : FAIL_MEMORY(error, "measuring the links");
    if (status != STATUS_OK)
        mesh_stop(mesh); /* the lane still holds the segment */
    free(probe.buffer);
    return status;
}
