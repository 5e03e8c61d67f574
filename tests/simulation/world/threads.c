/* Stands in for the loops' threads and for the clock. Each post wakes a loop, after a delay. */
#include <search.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/timerfd.h>

#include "common/base/clock.h"
#include "tests/simulation/world/job.h"

struct runner {
    struct loop *loop; /* first, so that a loop's address can stand for its runner in a search */
    struct host *host;
    bool is_started, is_woken;
    struct task marker; /* behind the tasks that it was woken for */
    bool reached_marker;
};

static void *runners;
static struct runner *running;

static int compare_loops(const void *one, const void *other)
{
    return memcmp(one, other, sizeof(struct loop *));
}

static struct runner *runner_of(struct loop *loop)
{
    return *(struct runner **)tfind(&loop, &runners, compare_loops);
}

static void reach_marker(struct task *marker)
{
    CONTAINER_OF(marker, struct runner, marker)->reached_marker = true;
}

static void run_loop(void *subject);

static void wake(struct runner *runner)
{
    if (!runner->is_woken)
        soon(&runner->host->actor, run_loop, runner);
    runner->is_woken = true;
}

WRAP(void, loop_post)(struct loop *loop, struct task *task)
{
    __real_loop_post(loop, task);
    wake(runner_of(loop));
}

/* Timers that expire post their tasks behind the marker. */
static void run_loop(void *subject)
{
    struct runner *runner = running = subject;
    job.running = runner->host;
    runner->is_woken = runner->reached_marker = false;
    if (runner->is_started) {
        if (loop_next_due(runner->loop) <= now())
            wake(runner);
        __real_loop_post(runner->loop, &runner->marker);
    }
    while (runner->is_started && !runner->reached_marker)
        loop_step(runner->loop);
    running = NULL;
    job.has_run(runner->host);
}

WRAP(void, timer_arm)(struct timer *timer, double seconds)
{
    struct runner *runner = runner_of(timer->loop);
    if (!timer->armed)
        after(seconds, &runner->host->actor, run_loop, runner);
    __real_timer_arm(timer, seconds);
}

WRAP(enum status, loop_create)(struct loop **created, struct error *error)
{
    TRY(__real_loop_create(created, error));
    struct runner *runner = allocate(sizeof *runner);
    *runner = (struct runner){*created, job.running, .marker.run = reach_marker};
    if (!tsearch(runner, &runners, compare_loops))
        fail("out of memory");
    return STATUS_OK;
}

WRAP(enum status, loop_start)(struct loop *loop, struct error *error)
{
    (void)error;
    runner_of(loop)->is_started = true;
    wake(runner_of(loop));
    return STATUS_OK;
}

WRAP(void, loop_stop)(struct loop *loop)
{
    runner_of(loop)->is_started = false;
    if (running && running->loop == loop)
        __real_loop_stop(loop);
}

WRAP(double, clock_now)(void)
{
    return now();
}

/* No loop ever sleeps in the kernel, so these would only take time. */

WRAP(int, epoll_wait)(int fd, struct epoll_event *events, int count, int timeout)
{
    (void)fd, (void)events, (void)count, (void)timeout;
    return 0;
}

WRAP(int, eventfd_write)(int fd, eventfd_t value)
{
    (void)fd, (void)value;
    return 0;
}

WRAP(int, timerfd_settime)
(int fd, int flags, const struct itimerspec *value, struct itimerspec *old)
{
    (void)fd, (void)flags, (void)value, (void)old;
    return 0;
}
