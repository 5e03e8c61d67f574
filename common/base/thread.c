#include "common/base/thread.h"

#include <assert.h>
#include <errno.h>
#include <signal.h>

#include "common/base/clock.h"

enum status thread_start(pthread_t *thread, const char *name, void *(*run)(void *), void *argument,
                         struct error *error)
{
    sigset_t all;
    sigset_t before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int failure = pthread_create(thread, NULL, run, argument);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (failure) {
        errno = failure;
        return FAIL_ERRNO(error, "cannot start the thread %s", name);
    }
    pthread_setname_np(*thread, name);
    return STATUS_OK;
}

void condition_init(pthread_cond_t *condition)
{
    pthread_condattr_t attributes;
    pthread_condattr_init(&attributes);
    pthread_condattr_setclock(&attributes, CLOCK_MONOTONIC);
    pthread_cond_init(condition, &attributes);
    pthread_condattr_destroy(&attributes);
}

bool condition_wait_until(pthread_cond_t *condition, pthread_mutex_t *mutex, double deadline)
{
    struct timespec until = clock_timespec(deadline);
    return pthread_cond_timedwait(condition, mutex, &until) != ETIMEDOUT;
}

const char *stop_signal_name(int number)
{
    static const char *const names[NSIG] = {
        [SIGHUP] = "HUP",   [SIGINT] = "INT",   [SIGTERM] = "TERM",
        [SIGUSR1] = "USR1", [SIGUSR2] = "USR2", [SIGXCPU] = "XCPU",
    };
    assert(names[number]);
    return names[number];
}

static sigset_t stop_signals(void)
{
    static const int numbers[] = {SIGINT, SIGTERM, SIGHUP};
    sigset_t signals;
    sigemptyset(&signals);
    for (size_t i = 0; i < COUNT_OF(numbers); i++) {
        /* A held signal is queued even if it is ignored, which would undo nohup. */
        struct sigaction action;
        if (sigaction(numbers[i], NULL, &action) == 0 && action.sa_handler != SIG_IGN)
            sigaddset(&signals, numbers[i]);
    }
    return signals;
}

static enum status check_signals(void *owner, struct error *error)
{
    (void)owner;
    sigset_t signals = stop_signals();
    int number = sigtimedwait(&signals, NULL, &(struct timespec){0});
    if (number < 0)
        return STATUS_OK;
    return FAIL(error, STATUS_ABORTED, TOLD_TO_STOP, stop_signal_name(number));
}

struct interrupt interrupt_on_signals(void)
{
    sigset_t signals = stop_signals();
    pthread_sigmask(SIG_BLOCK, &signals, NULL);
    signal(SIGPIPE, SIG_IGN); /* a hang-up takes stderr away, and the nodes must still be told */
    return (struct interrupt){.check = check_signals};
}
