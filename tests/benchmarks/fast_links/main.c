/* fast-links sizes|lane|copying-lane|engine: times one thread's work in a job of 32+32 machines,
 * each with 8 ranks and NICs of 400 Gbit/s. It prints names and numbers, for fast_links.py. */
#include <err.h>
#include <inttypes.h>
#include <stdio.h>
#include <time.h>

#include "common/base/pages.h"
#include "common/sum/sum.h"
#include "scheduler/epoch/geometry.h"
#include "server/engine.h"
#include "tests/benchmarks/fast_links/nic.h"
#include "worker/lib/lane/lane.h"

enum {
    MACHINES = 32,
    RANKS = 8,
    NODES = MACHINES * RANKS + MACHINES,
    CPUS_PER_RANK = 28,
    TURNS = 7,
    RUNS_PER_READING = 64, /* of the thread's clock, which takes a system call */
};

static const struct measurement links = {RANKS * 400e9 / 8, .round_trip = 10e-6};
static const double turn_seconds = 0.1;

static struct {
    struct roster *roster;
    struct loop *loop;
    struct fabric *fabric;
    struct error error;
    uint64_t bytes, chunks; /* that were sent */
} job;

static void fail(void *owner, const struct error *error)
{
    (void)owner;
    errx(1, "%s", error->message);
}

static double thread_seconds(void)
{
    struct timespec time;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
    return (double)time.tv_sec + (double)time.tv_nsec * 1e-9;
}

static void make_roster(void)
{
    Gs__Geometry geometry = GS__GEOMETRY__INIT;
    Gs__Node nodes[NODES], *list[NODES];
    Gs__Roster message = GS__ROSTER__INIT;
    geometry_choose(&(struct layout){RANKS, MACHINES, CPUS_PER_RANK},
                    &(Gs__Geometry)GS__GEOMETRY__INIT, &links, &geometry);
    for (uint32_t i = 0; i < NODES; i++) {
        gs__node__init(list[i] = &nodes[i]);
        nodes[i].id = i;
        nodes[i].rate = (uint64_t)links.bytes_per_second;
        nodes[i].chunk_bytes = (uint32_t)geometry.chunk_bytes;
    }
    message.machine_count = MACHINES;
    message.local_size = RANKS;
    message.nodes = list;
    message.n_nodes = NODES;
    message.geometry = &geometry;
    message.window_bytes = geometry.window_bytes;
    must(roster_read(&message, 0, &job.roster, &job.error), &job.error);
}

static struct conn *connect_to(uint32_t reducer)
{
    return nic_connect((struct conn_params){job.loop,
                                            {.report = fail},
                                            "the benchmark",
                                            "a peer",
                                            .ring_bytes = roster_ring_bytes(job.roster, 0, reducer),
                                            .chunk_bytes = job.roster->geometry.chunk_bytes,
                                            .fabric = job.fabric});
}

static void *mapped(size_t bytes)
{
    void *memory = pages_map(bytes);
    if (!memory)
        errx(1, "out of memory");
    return memory;
}

static void run_loop(void)
{
    loop_step(job.loop);
}

/* The bytes a second of the thread's own time. */
static double time_turn(void (*run)(void))
{
    double start = thread_seconds(), seconds = 0;
    for (job.bytes = job.chunks = 0; (seconds = thread_seconds() - start) < turn_seconds;) {
        for (int i = 0; i < RUNS_PER_READING; i++)
            run();
    }
    if (job.bytes == 0)
        errx(1, "nothing was sent");
    return (double)job.bytes / seconds;
}

/* ---- A worker's lane ---- */

static void answer_as_server(struct frame *frame)
{
    frame->type = FRAME_RESULT;
    job.bytes += frame->bytes;
    job.chunks++;
}

static void send_again(struct segment *segment)
{
    lane_append(segment->lane, segment);
}

/* Results land in a GPU's staging. Those for other memory are copied out of the rings. They come
 * one at a time, as they do when the link is the limit. */
static void time_lane(bool lands)
{
    const struct geometry *geometry = &job.roster->geometry;
    size_t each = geometry->device_partition_bytes / (RANKS * geometry->lanes_per_order);
    size_t count = 2 + 2 * roster_lane_window(job.roster, 0) / each;
    struct fabric *fabric = job.fabric = nic_open(answer_as_server, 1);
    char *input = mapped(count * each), *output = mapped(count * each);
    must(fabric_register(fabric, input, count * each, &job.error), &job.error);
    must((lands ? fabric_expose : fabric_register)(fabric, output, count * each, &job.error),
         &job.error);

    struct conn *conns[2 * MACHINES];
    struct lane *lane = NULL;
    struct window_share share = {0};
    for (uint32_t i = 0; i < job.roster->reducer_count; i++)
        conns[i] = connect_to(i);
    must(lane_create(&(struct lane_params){job.roster, 0, job.loop, {.report = fail}, &share},
                     &lane, &job.error),
         &job.error);
    must(lane_connect(lane, job.roster, conns, 0, &job.error), &job.error);
    struct segment *segments = mapped(count * sizeof *segments);
    for (size_t i = 0; i < count; i++) {
        segments[i] = (struct segment){.description.count = GIB,
                                       .count = each / sizeof(float),
                                       .divisor = 1,
                                       .source = EVERYONE,
                                       .target = EVERYONE,
                                       .input = input + i * each,
                                       .output = output + i * each,
                                       .done = send_again};
        lane_append(lane, &segments[i]);
    }
    for (int turn = 0; turn < TURNS; turn++)
        printf("rate %.0f\n", time_turn(run_loop));
    printf("chunk %" PRIu64 "\n", job.bytes / job.chunks);
}

/* ---- A server's engine ---- */

static void answer_as_member(struct frame *frame)
{
    frame->type = FRAME_CHUNK;
    job.bytes += frame->bytes;
}

/* Its inputs take as much memory as the engine's, and so find as little of it in a cache. */
static void run_kernel(void)
{
    static char *inputs[MACHINES], *output;
    static uint64_t offset;
    uint64_t chunk = job.roster->geometry.chunk_bytes,
             ring = roster_ring_bytes(job.roster, 0, MACHINES);
    const void *copies[MACHINES];
    for (int i = 0; i < MACHINES; i++) {
        inputs[i] = inputs[i] ? inputs[i] : memset(mapped(ring + chunk), 0, ring + chunk);
        copies[i] = inputs[i] + offset;
    }
    output = output ? output : mapped(ring + chunk);
    sum_run(&(struct sum_task){output + offset, copies, MACHINES, .count = chunk / sizeof(float)});
    offset = offset + chunk < ring ? offset + chunk : 0;
    job.bytes += MACHINES * chunk;
}

/* Completions pile up during a sum, so a poll finds many. */
static void time_engine(void)
{
    uint64_t chunk = job.roster->geometry.chunk_bytes,
             ring = roster_ring_bytes(job.roster, 0, MACHINES);
    struct conn *conns[MACHINES];
    struct engine_params params = {job.loop,
                                   conns,
                                   MACHINES,
                                   .ring_bytes = ring,
                                   .chunk_bytes = chunk,
                                   .faults.report = fail,
                                   .fabric = job.fabric = nic_open(answer_as_member, MACHINES)};
    struct frame frame = {FRAME_CHUNK,
                          FRAME_HAS_PAYLOAD,
                          .divisor = 1,
                          .description.count = GIB,
                          .bytes = (uint32_t)chunk,
                          .source = EVERYONE,
                          .target = EVERYONE};
    for (int i = 0; i < MACHINES; i++) {
        conns[i] = connect_to(MACHINES);
        nic_receive(&frame);
    }
    struct engine *engine = NULL;
    must(engine_create(&params, &engine, &job.error), &job.error);
    run_kernel();
    for (int turn = 0; turn < TURNS; turn++) {
        printf("rate %.0f\n", time_turn(run_loop));
        printf("kernel %.0f\n", time_turn(run_kernel));
    }
}

int main(int argc, char **argv)
{
    const char *part = argc == 2 ? argv[1] : "";
    make_roster();
    must(loop_create(&job.loop, &job.error), &job.error);
    const struct geometry *geometry = &job.roster->geometry;
    if (strcmp(part, "sizes") == 0)
        printf("window %" PRIu64 "\nchunk %" PRIu64 "\npartition %" PRIu64 "\nlanes %" PRIu64 "\n",
               geometry->window_bytes / RANKS, geometry->chunk_bytes,
               geometry->device_partition_bytes / RANKS, geometry->lanes_per_order);
    else if (strcmp(part, "lane") == 0 || strcmp(part, "copying-lane") == 0)
        time_lane(part[0] == 'l');
    else if (strcmp(part, "engine") == 0)
        time_engine();
    else
        errx(2, "usage: fast-links sizes|lane|copying-lane|engine");
    return 0;
}
