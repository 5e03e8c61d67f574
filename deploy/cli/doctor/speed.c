/* How fast this host sums from memory. */
#include <math.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/base/clock.h"
#include "common/base/pages.h"
#include "common/base/resources.h"
#include "common/base/thread.h"
#include "common/sum/sum.h"
#include "deploy/cli/doctor/doctor.h"

enum {
    INPUTS = 4
};

/* Each array's part of one sum, and what the threads go through: more than a CPU's caches hold. */
#define PIECE_BYTES (256 * KIB)
#define BYTES_OF_THREAD (16 * MIB)
#define LEAST_BYTES (160 * MIB)

static const double seconds_of_trial = 0.05;

struct trial {
    pthread_mutex_t lock;
    pthread_cond_t changed;
    int ready;
    double end; /* 0 until all threads are ready */
    size_t array_bytes;
};

struct runner {
    pthread_t thread;
    struct trial *trial;
    char *memory;
    double rate; /* of its inputs */
};

/* The thread touches its memory first, so that the pages are on its own NUMA node. */
static void *sum_until_end(void *argument)
{
    struct runner *runner = argument;
    struct trial *trial = runner->trial;
    size_t stride = trial->array_bytes, done = 0;
    memset(runner->memory, 1, (INPUTS + 1) * stride);
    pthread_mutex_lock(&trial->lock);
    trial->ready++;
    pthread_cond_broadcast(&trial->changed);
    while (trial->end == 0)
        pthread_cond_wait(&trial->changed, &trial->lock);
    pthread_mutex_unlock(&trial->lock);

    do {
        char *piece = runner->memory + done % stride;
        const void *inputs[INPUTS];
        for (size_t i = 0; i < INPUTS; i++)
            inputs[i] = piece + (i + 1) * stride;
        sum_run(&(struct sum_task){piece, inputs, INPUTS, PIECE_BYTES / sizeof(float), DTYPE_F32,
                                   .reduction = REDUCE_SUM});
        done += PIECE_BYTES;
    } while (clock_now() < trial->end);
    runner->rate = (double)(done * INPUTS) / (clock_now() - trial->end + seconds_of_trial);
    return NULL;
}

static enum status start_runner(struct runner *runner, struct trial *trial, struct error *error)
{
    *runner =
        (struct runner){.trial = trial, .memory = pages_map((INPUTS + 1) * trial->array_bytes)};
    if (!runner->memory)
        return FAIL_ERRNO(error, "cannot allocate memory");
    return thread_start(&runner->thread, "gradsum-doctor", sum_until_end, runner, error);
}

/* The rate at which `count` threads together read their inputs. */
static enum status time_sums(int count, double *rate, struct error *error)
{
    uint64_t bytes = min_u64(max_u64(LEAST_BYTES, count * BYTES_OF_THREAD), usable_memory() / 8);
    struct trial trial = {PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER,
                          .array_bytes =
                              round_up(bytes / (uint64_t)count / (INPUTS + 1), PIECE_BYTES)};
    struct runner *runners = calloc((size_t)count, sizeof *runners);
    if (!runners)
        return FAIL_ERRNO(error, "cannot allocate memory");
    enum status status = STATUS_OK;
    int started = 0;
    while (started < count &&
           (status = start_runner(&runners[started], &trial, error)) == STATUS_OK)
        started++;

    pthread_mutex_lock(&trial.lock);
    while (trial.ready < started)
        pthread_cond_wait(&trial.changed, &trial.lock);
    trial.end = clock_now() + seconds_of_trial;
    pthread_cond_broadcast(&trial.changed);
    pthread_mutex_unlock(&trial.lock);

    *rate = 0;
    for (int i = 0; i < started; i++) {
        pthread_join(runners[i].thread, NULL);
        *rate += runners[i].rate;
    }
    for (int i = 0; i < count; i++)
        pages_unmap(runners[i].memory, (INPUTS + 1) * trial.array_bytes);
    free(runners);
    return status;
}

static enum status measure(struct hardware *hardware, struct error *error)
{
    double together = 0;
    int cores = usable_cores();
    TRY(time_sums(1, &hardware->sum_rate, error));
    TRY(time_sums(cores, &together, error));
    double moved = fmax(together, hardware->sum_rate) * (INPUTS + 1) / INPUTS;
    hardware->worker = hardware->server = (struct host_limits){moved, (uint32_t)cores};
    return STATUS_OK;
}

/* A rank is pinned to its part of the cores, which its launcher has all of. */
enum status doctor_measure_host(struct hardware *hardware, struct error *error)
{
    cpu_set_t own, of_launcher;
    bool widens = getenv("LOCAL_RANK") && sched_getaffinity(0, sizeof own, &own) == 0 &&
                  sched_getaffinity(getppid(), sizeof of_launcher, &of_launcher) == 0 &&
                  sched_setaffinity(0, sizeof of_launcher, &of_launcher) == 0;
    enum status status = measure(hardware, error);
    if (widens)
        sched_setaffinity(0, sizeof own, &own);
    return status;
}
