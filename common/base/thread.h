/* Threads and waits as a library must use them: no signals, and no wall clock. */
#pragma once

#include <pthread.h>
#include <stdbool.h>

#include "common/base/status.h"

/* Asked several times a second during a long wait; anything but STATUS_OK ends the wait. */
struct interrupt {
    enum status (*check)(void *owner, struct error *error);
    void *owner;
};

#define INTERRUPT_PERIOD 0.25

static inline enum status interrupt_check(struct interrupt interrupt, struct error *error)
{
    return interrupt.check ? interrupt.check(interrupt.owner, error) : STATUS_OK;
}

/* Starts a thread that leaves every signal to the program's own threads. */
enum status thread_start(pthread_t *thread, const char *name, void *(*run)(void *), void *argument,
                         struct error *error);

void condition_init(pthread_cond_t *condition);

/* False once clock_now() has passed `deadline`. The condition must come from condition_init(),
 * since others go by the wall clock. */
bool condition_wait_until(pthread_cond_t *condition, pthread_mutex_t *mutex, double deadline);

/* The words for a signal, by which the trainer knows it in a job's verdict. */
#define TOLD_TO_STOP "was told to stop by SIG%s"
const char *stop_signal_name(int number);

/* For daemons: holds SIGINT, SIGTERM and SIGHUP back, and returns an interrupt that reports them.
 */
struct interrupt interrupt_on_signals(void);
