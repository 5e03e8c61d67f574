/* Runs whole jobs on one thread, each decided by a seed. See README.md. */
#include <inttypes.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "common/base/cli.h"
#include "common/base/descriptors.h"
#include "tests/simulation/program/training.h"
#include "tests/simulation/program/workload.h"
#include "tests/simulation/run.h"

enum {
    TINY_CHUNK = 128, /* the least that holds a block of int8 */
    TINY_PARTITION = 256,
    WALL_SECONDS = 900,
    SEEDS_THAT_COVER_ALL = 500,
};

static const char *const op_names[] = {
    "allreduce", "reduce",     "reduce-scatter",           "broadcast",
    "allgather", "all-to-all", "reduce-scatter+allgather", NULL};
static const enum collective op_kinds[][2] = {
    {COLLECTIVE_ALLREDUCE},
    {COLLECTIVE_REDUCE},
    {COLLECTIVE_REDUCE_SCATTER},
    {COLLECTIVE_BROADCAST},
    {COLLECTIVE_ALLGATHER},
    {COLLECTIVE_ALL_TO_ALL},
    {COLLECTIVE_REDUCE_SCATTER, COLLECTIVE_ALLGATHER},
};

struct run {
    int64_t first_seed, seeds, machines;
    bool verbose, is_elastic;

    uint64_t bytes; /* these are for a timed job */
    int op;
    Gs__Geometry sizes;
    int64_t gigabits, lanes, wake_ns, chunk_ns, sum_rate;

    struct tally *tally; /* shared with the jobs' processes */
};

/* Sizes are far below the settings' limits, so that small tensors fill many windows. */
static struct shape draw_shape(void)
{
    struct shape shape = {.workers = 1 + below(6), .geometry = GS__GEOMETRY__INIT};
    shape.servers = (shape.workers == 1) + below(shape.workers + 2);
    shape.mishaps = one_in(8) ? 0 : any_magnitude(1, 32);
    shape.geometry.window_bytes = one_in(8) ? 0 : any_magnitude(256, 16384);
    shape.geometry.chunk_bytes = any_magnitude(TINY_CHUNK, 1024);
    shape.geometry.partition_bytes = any_magnitude(TINY_PARTITION, 8192);
    shape.geometry.credit = below(8);
    shape.geometry.lanes_per_order = one_in(3) ? 2 + below(2) : 1;
    shape.has_tight_rings = one_in(4);
    return shape;
}

static void run_random_job(const struct run *run, uint32_t unused)
{
    (void)unused;
    struct shape shape = draw_shape();
    if (run->is_elastic) {
        shape.workers = 2 + below(6);
        shape.servers = below(3);
        shape.min_workers = 1 + below(shape.workers) / (1 + below(3));
        shape.has_only_clear_losses = one_in(2);
        training_draw();
    } else {
        workload_draw(shape.workers, any_magnitude(1024, 32768));
    }
    run_job(shape, run->tally, run->verbose);
}

static void run_large_job(const struct run *run, uint32_t partitions)
{
    uint32_t machines = (uint32_t)run->machines;
    struct shape shape = {machines, machines, GS__GEOMETRY__INIT, .is_plain = true, .pace = 4e-6};
    shape.geometry.chunk_bytes = TINY_CHUNK;
    shape.geometry.partition_bytes = TINY_PARTITION;
    shape.geometry.window_bytes = machines * frame_span(TINY_CHUNK);
    workload_of_one_tensor(machines, partitions * TINY_PARTITION);
    run_job(shape, run->tally, run->verbose);
}

static void run_timed_job(const struct run *run, uint32_t unused)
{
    (void)unused;
    uint32_t machines = (uint32_t)run->machines;
    workload_to_time(machines, op_kinds[run->op], run->bytes);
    struct shape shape = {machines,
                          machines,
                          run->sizes,
                          .is_plain = true,
                          .link_rate = (double)run->gigabits * 1e9 / 8,
                          .pace = (double)run->wake_ns * 1e-9,
                          .chunk_seconds = (double)run->chunk_ns * 1e-9,
                          .seconds_per_summed_byte = run->sum_rate ? 1 / (double)run->sum_rate : 0};
    shape.geometry.lanes_per_order = (uint64_t)run->lanes;
    run_job(shape, run->tally, run->verbose);
}

/* In a process of its own, so that a crash or an endless loop is laid to its seed too. */
static bool passes(const struct run *run, int64_t seed,
                   void (*simulate)(const struct run *, uint32_t), uint32_t argument)
{
    fflush(stdout);
    pid_t child = fork();
    if (child == 0) {
        alarm(WALL_SECONDS);
        events_seed((uint64_t)seed);
        simulate(run, argument);
        _exit(0);
    }
    int status = 0;
    if (child < 0 || waitpid(child, &status, 0) < 0)
        fail("cannot run a job: %m");
    if (status != 0)
        fprintf(stderr,
                "seed %" PRId64 " failed%s; repeat it with --first %" PRId64
                " --seeds 1 --verbose\n",
                seed, WIFSIGNALED(status) ? " by a signal" : "", seed);
    return status == 0;
}

struct coverage {
    uint64_t count;
    const char *what;
};

static bool random_jobs_pass(const struct run *run)
{
    const struct tally *tally = run->tally;
    for (int64_t seed = run->first_seed; seed < run->first_seed + run->seeds; seed++) {
        if (!passes(run, seed, run_random_job, 0))
            return false;
    }
    const struct coverage of_plain[] = {
        {tally->results, "results checked"},
        {tally->group_results, "of them in groups"},
        {tally->closed_groups, "ranks saw a group closed"},
        {tally->epochs, "epochs"},
        {tally->healings, "of them for a broken connection"},
        {tally->returned_servers, "for a server that was taken back"},
        {tally->new_shares, "for shares that changed at random"},
        {tally->remeasured, "for a link that was measured again"},
        {tally->paired_chunks, "chunks that a spare server took from a pair of collectives"},
        {tally->settled_chunks, "chunks served from a replay log"},
        {tally->landed_results, "results that landed in a tensor"},
        {tally->resumed_sessions, "new connections to the scheduler"},
        {tally->lost_jobs, "jobs ended by a lost worker"},
        {tally->takeovers, "schedulers replaced"},
        {0},
    };
    const struct coverage of_elastic[] = {
        {tally->steps, "results checked"},
        {tally->regroupings, "times a rank regrouped"},
        {tally->newcomers, "newcomers took the state"},
        {tally->settled_commits, "commits that a loss cut short, but that counted"},
        {tally->takeovers, "schedulers replaced"},
        {tally->quorums_lacked, "jobs in which a side stopped for want of a quorum"},
        {0},
    };
    bool covers_all = true;
    printf("%" PRId64 " jobs:\n", run->seeds);
    for (const struct coverage *each = run->is_elastic ? of_elastic : of_plain; each->what;
         each++) {
        printf("%10" PRIu64 " %s\n", each->count, each->what);
        covers_all &= each->count > 0;
    }
    if (run->seeds >= SEEDS_THAT_COVER_ALL && !covers_all)
        fail("the mishaps no longer reach what they should");
    return true;
}

static bool scheduler_load_is_flat(const struct run *run)
{
    const uint32_t partitions[] = {4, 1024};
    uint64_t messages[COUNT_OF(partitions)];
    for (size_t i = 0; i < COUNT_OF(partitions); i++) {
        *run->tally = (struct tally){0};
        if (!passes(run, run->first_seed, run_large_job, partitions[i]))
            return false;
        messages[i] = run->tally->scheduler_messages;
        printf("%" PRId64 "+%" PRId64 " machines, %u partitions: %" PRIu64
               " messages to and from the scheduler\n",
               run->machines, run->machines, partitions[i], messages[i]);
    }
    return messages[0] > 0 && messages[1] == messages[0];
}

/* With as many servers as workers, an allreduce's bound is the time for one crossing. */
static bool time_collective(const struct run *run)
{
    if (!passes(run, run->first_seed, run_timed_job, 0))
        return false;
    double seconds = run->tally->last_finished - run->tally->last_submitted;
    double crossing = 8e-9 * (double)run->bytes / (double)run->gigabits;
    printf("%" PRId64 "+%" PRId64 " machines on simulated links of %g Gbit/s: %s of %" PRIu64
           " bytes in %.4f s, or %.3f crossings of a link",
           run->machines, run->machines, (double)run->gigabits, op_names[run->op], run->bytes,
           seconds, seconds / crossing);
    if (op_kinds[run->op][0] == COLLECTIVE_ALLREDUCE)
        printf(": %.1f%% of the bound", 100 * crossing / seconds);
    printf("\n");
    return true;
}

int main(int argc, char **argv)
{
    struct run run = {.first_seed = 1,
                      .seeds = 500,
                      .sizes = GS__GEOMETRY__INIT,
                      .gigabits = 25,
                      .wake_ns = 4000};
    const struct cli_option options[] = {
        {"seeds", CLI_INTEGER, &run.seeds, "N", "Random jobs to run (default 500)", .min = 1,
         .max = 1e9},
        {"elastic", CLI_FLAG, &run.is_elastic,
         .help = "Make them elastic, and have workers come and go"},
        {"first", CLI_INTEGER, &run.first_seed, "SEED", "The first one's (default 1)", .max = 1e15},
        {"machines", CLI_INTEGER, &run.machines, "N",
         "Instead, count the scheduler's messages with N workers and N servers", .min = 2,
         .max = MAX_HOSTS / 2.0},
        {"bytes", CLI_SIZE, &run.bytes, "SIZE",
         .help = "With --machines, time a collective of this size instead"},
        {"op", CLI_CHOICE, &run.op, .help = "That collective (default allreduce)",
         .choices = op_names},
        {"gigabits", CLI_INTEGER, &run.gigabits, "N", "With --bytes, each link's rate (default 25)",
         .min = 1, .max = 1e4},
        {"window", CLI_SIZE, &run.sizes.window_bytes, "SIZE",
         .help = "The window, in place of the scheduler's"},
        {"chunk", CLI_SIZE, &run.sizes.chunk_bytes, "SIZE", .help = "The same for the chunks"},
        {"partition", CLI_SIZE, &run.sizes.partition_bytes, "SIZE", .help = "For the partitions"},
        {"lanes", CLI_INTEGER, &run.lanes, "N", "For the lanes", .min = 1, .max = MAX_LANES},
        {"wake-ns", CLI_INTEGER, &run.wake_ns, "N",
         "The least wait for a thread; one in 16 takes up to 128 times that (default 4000)",
         .min = 1, .max = 1e9},
        {"chunk-ns", CLI_INTEGER, &run.chunk_ns, "N",
         "What a result costs a worker's thread (default 0)", .max = 1e9},
        {"sum-rate", CLI_INTEGER, &run.sum_rate, "N",
         "The bytes a second that a server's thread sums (default: no limit)", .min = 1,
         .max = 1e15},
        {"verbose", CLI_FLAG, &run.verbose, .help = "Log the mishaps, and as the scheduler does"},
        {0},
    };
    const struct cli_command command = {
        .name = "simulator",
        .usage = "[OPTION...]",
        .summary = "Drives gradsum's real code through seeded delays, orders, failures and joins.",
        .example = "simulator --seeds 10000",
        .options = options,
    };
    cli_parse(&command, argc, argv);
    struct error error;
    MUST(descriptors_reserve(12 * (size_t)run.machines, &error));
    run.tally =
        mmap(NULL, sizeof *run.tally, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (run.tally == MAP_FAILED)
        fail("out of memory");
    if (!run.machines)
        return !random_jobs_pass(&run);
    return !(run.bytes ? time_collective(&run) : scheduler_load_is_flat(&run));
}
