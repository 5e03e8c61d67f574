#include "worker/lib/departure.h"

#include <pthread.h>
#include <semaphore.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

struct departure {
    struct departure *older;
    gradsum_context *_Atomic job;
    _Atomic enum departure_way way;
    bool is_elastic;
    pid_t process;
    atomic_bool has_begun, is_aborted, is_reported;
    sem_t left; /* each waiter passes it on to the next */
    char *failure;
};

static struct departure *_Atomic newest;

struct departure *gradsum_departure_create(gradsum_context *job)
{
    struct departure *departure = calloc(1, sizeof *departure);
    if (!departure)
        return NULL;
    departure->job = job;
    departure->is_elastic = gradsum_min_size(job) > 0;
    departure->process = getpid();
    sem_init(&departure->left, 0, 0);
    departure->older = atomic_exchange(&newest, departure);
    return departure;
}

void gradsum_departure_plan(struct departure *departure, gradsum_context *job,
                            enum departure_way way)
{
    departure->job = job;
    departure->way = way;
}

static void *finalize(void *argument)
{
    struct departure *departure = argument;
    gradsum_status status = departure->way == DEPARTURE_LEAVE ? gradsum_leave(departure->job)
                                                              : gradsum_finalize(departure->job);
    if (status != GRADSUM_OK && !departure->is_aborted)
        departure->failure = strdup(gradsum_last_error());
    sem_post(&departure->left);
    return NULL;
}

void gradsum_departure_begin(struct departure *departure, const char *cause)
{
    if (atomic_exchange(&departure->has_begun, true))
        return;
    departure->is_aborted = cause != NULL;
    if (cause && departure->way == DEPARTURE_GIVE_UP)
        gradsum_abort_machine(departure->job, cause);
    else if (cause)
        gradsum_abort(departure->job, cause);
    pthread_t thread;
    if (pthread_create(&thread, NULL, finalize, departure) == 0)
        pthread_detach(thread);
    else
        finalize(departure);
}

bool gradsum_departure_wait(struct departure *departure, double seconds)
{
    const long second = 1000000000;
    struct timespec deadline;
    clock_gettime(CLOCK_REALTIME, &deadline);
    long nanoseconds = deadline.tv_nsec + (long)(seconds * (double)second);
    deadline = (struct timespec){deadline.tv_sec + nanoseconds / second, nanoseconds % second};
    return sem_timedwait(&departure->left, &deadline) == 0 && sem_post(&departure->left) == 0;
}

const char *gradsum_departure_take_failure(struct departure *departure)
{
    return atomic_exchange(&departure->is_reported, true) ? NULL : departure->failure;
}

static bool ends_well(struct departure *departure)
{
    while (!gradsum_departure_wait(departure, 1)) {
    }
    const char *failure = gradsum_departure_take_failure(departure);
    if (failure)
        fprintf(stderr, "gradsum: %s\n", failure);
    return !failure;
}

int gradsum_depart_from_all(int status)
{
    char cause[64];
    snprintf(cause, sizeof cause, "it exited with status %d", status);

    /* All at once, since a peer may be waiting for this rank in any of them. A forked child's own
     * come before those that it has inherited. */
    pid_t self = getpid();
    for (struct departure *each = newest; each && each->process == self; each = each->older) {
        if (status && each->is_elastic && !each->has_begun)
            each->way = DEPARTURE_GIVE_UP;
        gradsum_departure_begin(each, status ? cause : NULL);
    }

    /* A failing process must not wait for its peers: they may be waiting for it in Gloo or NCCL. */
    bool well = true;
    for (struct departure *each = newest; each && each->process == self; each = each->older) {
        if (status == 0 || each->is_aborted)
            well &= ends_well(each);
    }
    return well ? status : 1;
}

static void depart_at_exit(int status, void *unused)
{
    (void)unused;
    int due = gradsum_depart_from_all(status);
    if (due != status) {
        fflush(NULL);
        _exit(due);
    }
}

void gradsum_depart_at_exit(void)
{
    on_exit(depart_at_exit, NULL);
}
