#include "worker/lib/lane/probe.h"

#include <math.h>
#include <semaphore.h>
#include <stdlib.h>

#include "common/base/clock.h"

#define MOST_BYTES (16 * MIB)

enum {
    PINGS = 4,
    FIRST_CHUNKS_PER_SUMMER = 2, /* with fewer, a round times a chunk's journey, not the links */
};

/* Long enough to outlast TCP's slow start and a switch's burst allowance. */
static const double long_enough = 0.04;

struct probe {
    struct lane *lane;
    struct interrupt interrupt;
    struct segment segment;
    sem_t done;
    uint64_t sequence;
    char *buffer;
};

static void segment_done(struct segment *segment)
{
    sem_post(&((struct probe *)segment->owner)->done);
}

/* Takes the maximum of the buffer's first `bytes` over all machines. */
static enum status time_round(struct probe *probe, uint64_t bytes, double *seconds,
                              struct error *error)
{
    probe->segment = (struct segment){
        .description = {.collective = COLLECTIVE_PROBE, .count = bytes, .dtype = DTYPE_U8},
        .sequence = probe->sequence++,
        .count = bytes,
        .dtype = DTYPE_U8,
        .reduction = REDUCE_MAX,
        .divisor = 1,
        .source = EVERYONE,
        .target = EVERYONE,
        .input = probe->buffer,
        .output = probe->buffer,
        .done = segment_done,
        .owner = probe,
    };
    double start = clock_now();
    lane_append(probe->lane, &probe->segment);
    for (;;) {
        struct timespec until = clock_timespec(clock_now() + INTERRUPT_PERIOD);
        if (sem_clockwait(&probe->done, CLOCK_MONOTONIC, &until) == 0)
            break;
        TRY(interrupt_check(probe->interrupt, error));
    }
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

    uint64_t first = roster->geometry.chunk_bytes * roster->summer_count * FIRST_CHUNKS_PER_SUMMER;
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

enum status probe_links(struct mesh *mesh, struct lane *lane, struct interrupt interrupt,
                        Gs__Ready *figures, struct error *error)
{
    struct probe probe = {.lane = lane, .interrupt = interrupt, .buffer = calloc(MOST_BYTES, 1)};
    sem_init(&probe.done, 0, 0);
    enum status status = probe.buffer ? measure(&probe, mesh->roster, figures, error)
                                      : FAIL_MEMORY(error, "measuring the links");
    if (status != STATUS_OK)
        mesh_stop(mesh); /* the lane still holds the segment */
    sem_destroy(&probe.done);
    free(probe.buffer);
    return status;
}
