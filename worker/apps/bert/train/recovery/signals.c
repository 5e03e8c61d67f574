#include "worker/apps/bert/train/recovery/signals.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "common/base/clock.h"
#include "common/base/thread.h"
#include "worker/apps/bert/train/recovery/detach.h"

/* Of the 30 s that Kubernetes and Slurm leave after SIGTERM, most must go to the save. */
#define PATIENCE_SECONDS 5.0

/* Open MPI's mpirun returns a second after SIGTERM, and a small save can be whole by then. */
#define DETACHED_PATIENCE_SECONDS 0.25

/* How long a full pipe or a paused terminal is given to take more. */
#define OUTPUT_PATIENCE_MS 500

/* Batch systems can be set to warn of a time limit with the last three. */
static const int stop_signals[] = {SIGTERM, SIGINT, SIGHUP, SIGUSR1, SIGUSR2, SIGXCPU};

static struct {
    atomic_int first;
    _Atomic double interrupt_time; /* of the first SIGINT, or 0 */
    atomic_bool typed;             /* a SIGINT has come from the terminal */
    double echo_seconds, patience_seconds;

    struct job *_Atomic job;
    pthread_mutex_t context_mutex; /* held while the job's context is replaced, or aborted */
    pthread_t thread;
    int wake; /* an eventfd, written at the first signal, and when the job is released */
} watch = {.context_mutex = PTHREAD_MUTEX_INITIALIZER};

/* One Ctrl-C may come again from each launcher that passes it on, but only once from a terminal. */
static bool is_second_interrupt(const siginfo_t *info)
{
    double now = clock_now(), earlier = 0;
    bool typed_again = info->si_code == SI_KERNEL && atomic_exchange(&watch.typed, true);
    bool is_first = atomic_compare_exchange_strong(&watch.interrupt_time, &earlier, now);
    return typed_again || (!is_first && now > earlier + watch.echo_seconds);
}

static void die_of(int number)
{
    signal(number, SIG_DFL);
    raise(number);
}

/* A write that the signal has interrupted starts again, and then finds the new file. */
static void drop_if_blocked(int stream)
{
    if (poll(&(struct pollfd){.fd = stream, .events = POLLOUT}, 1, OUTPUT_PATIENCE_MS) != 0)
        return;
    int nowhere = open("/dev/null", O_WRONLY | O_CLOEXEC);
    dup2(nowhere, stream);
    close(nowhere);
}

static void note_signal(int number, siginfo_t *info, void *context)
{
    (void)context;
    int none = 0, errno_before = errno;
    if (number == SIGINT && is_second_interrupt(info))
        die_of(SIGINT);
    if (atomic_compare_exchange_strong(&watch.first, &none, number))
        eventfd_write(watch.wake, 1);
    drop_if_blocked(STDERR_FILENO);
    drop_if_blocked(STDOUT_FILENO);
    errno = errno_before;
}

static void *end_job_when_late(void *argument)
{
    const struct job *job = argument;
    eventfd_read(watch.wake, &(eventfd_t){0});
    const double deadline = clock_now() + watch.patience_seconds;
    struct pollfd released = {.fd = watch.wake, .events = POLLIN};
    while (watch.job) {
        if (poll(&released, 1, clock_ms_until(deadline)) != 0)
            continue;
        char cause[128];
        snprintf(cause, sizeof cause,
                 "it " TOLD_TO_STOP ", and the step was still unfinished after %g s",
                 stop_signal_name(watch.first), watch.patience_seconds);
        pthread_mutex_lock(&watch.context_mutex);
        (job_is_elastic(job) ? gradsum_abort_machine : gradsum_abort)(job->context, cause);
        pthread_mutex_unlock(&watch.context_mutex);
        break;
    }
    return NULL;
}

enum status signals_watch(struct job *job, struct error *error)
{
    if (watch.patience_seconds > 0)
        return STATUS_OK;
    /* gradsum's launchers pass a signal on through several processes. */
    watch.echo_seconds = getenv("GRADSUM_MACHINE_KEY") ? 1 : 0.1;
    watch.patience_seconds = detach_is_needed() ? DETACHED_PATIENCE_SECONDS : PATIENCE_SECONDS;
    watch.wake = eventfd(0, EFD_CLOEXEC);
    if (watch.wake < 0)
        return FAIL_ERRNO(error, "cannot watch for signals");
    TRY(thread_start(&watch.thread, "bert-signals", end_job_when_late, job, error));
    watch.job = job;

    signal(SIGPIPE, SIG_IGN);
    const struct sigaction noting = {.sa_sigaction = note_signal,
                                     .sa_flags = SA_SIGINFO | SA_RESTART};
    for (size_t i = 0; i < COUNT_OF(stop_signals); i++) {
        struct sigaction before;
        if (sigaction(stop_signals[i], NULL, &before) == 0 && before.sa_handler != SIG_IGN)
            sigaction(stop_signals[i], &noting, NULL);
    }
    return STATUS_OK;
}

enum status signals_regroup(struct job *job, struct error *error)
{
    pthread_mutex_lock(&watch.context_mutex);
    enum status status = job_regroup(job, error);
    pthread_mutex_unlock(&watch.context_mutex);
    return status;
}

void signals_release_job(void)
{
    if (!atomic_exchange(&watch.job, NULL))
        return;
    eventfd_write(watch.wake, 1);
    pthread_join(watch.thread, NULL);
}

int signals_first(void)
{
    return watch.first;
}

int signals_behind(const struct error *error)
{
    for (size_t i = 0; i < COUNT_OF(stop_signals); i++) {
        char words[64];
        snprintf(words, sizeof words, TOLD_TO_STOP, stop_signal_name(stop_signals[i]));
        if (error->status == STATUS_ABORTED && strstr(error->message, words))
            return stop_signals[i];
    }
    return 0;
}

/* After Ctrl-C, a calling script stops only if its command has died of the signal. */
void signals_exit(int number)
{
    fflush(NULL);
    if (number == SIGINT && watch.first == SIGINT)
        die_of(SIGINT);
    exit(128 + number);
}
