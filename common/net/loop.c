#include "common/net/loop.h"

#include <math.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/prctl.h>
#include <sys/timerfd.h>
#include <unistd.h>

#include "common/base/clock.h"
#include "common/base/thread.h"
#include "common/net/splicer.h"

enum {
    EVENT_BATCH = 64,
    TASK_BATCH = 64, /* tasks that post each other must not starve the sockets */
    TIMER_SLACK_NS = 2000,
};

static const double linger_seconds = 200e-6;

/* A thread that has yielded to a busy one waits out its time slice, where a sleeper would have been
 * woken at once. The loop rests from lingering for as long as it takes to keep such long waits
 * within a small share of the latest period. */
static const double long_yield = 1e-3, tolerated_share = 0.02, rest_period = 1;

struct loop {
    int epoll_fd;
    int wake_fd;
    pthread_t thread;
    bool joinable;
    atomic_bool stopping;
    struct splicer splicer;

    bool asked_to_linger;
    double linger_until; /* 0 when it does not */
    double rest_until;

    pthread_mutex_t mutex; /* guards what follows, and each task's `next` and `posted` */
    struct task *first;
    struct task **end;
    bool asleep;
};

static _Thread_local struct loop *current_loop;

enum status loop_create(struct loop **created, struct error *error)
{
    struct loop *loop = calloc(1, sizeof *loop);
    if (!loop)
        return FAIL_MEMORY(error, "an event loop");
    loop->end = &loop->first;
    pthread_mutex_init(&loop->mutex, NULL);
    loop->epoll_fd = epoll_create1(EPOLL_CLOEXEC);
    loop->wake_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);

    /* Every write is an edge, so the counter never has to be read. */
    struct epoll_event wake = {.events = EPOLLIN | EPOLLET};
    if (loop->epoll_fd < 0 || loop->wake_fd < 0 ||
        epoll_ctl(loop->epoll_fd, EPOLL_CTL_ADD, loop->wake_fd, &wake) != 0) {
        error_set_errno(error, "cannot make an event loop");
        loop_destroy(loop);
        return STATUS_SYSTEM;
    }
    *created = loop;
    return STATUS_OK;
}

void loop_destroy(struct loop *loop)
{
    if (!loop)
        return;
    close(loop->epoll_fd);
    close(loop->wake_fd);
    splicer_close(&loop->splicer);
    pthread_mutex_destroy(&loop->mutex);
    free(loop);
}

struct splicer *loop_splicer(struct loop *loop)
{
    return &loop->splicer;
}

void loop_post(struct loop *loop, struct task *task)
{
    pthread_mutex_lock(&loop->mutex);
    if (!task->posted) {
        task->posted = true;
        task->next = NULL;
        *loop->end = task;
        loop->end = &task->next;
    }
    bool wake = loop->asleep;
    loop->asleep = false;
    pthread_mutex_unlock(&loop->mutex);
    if (wake)
        eventfd_write(loop->wake_fd, 1);
}

void loop_cancel(struct loop *loop, struct task *task)
{
    pthread_mutex_lock(&loop->mutex);
    if (task->posted) {
        struct task **link = &loop->first;
        while (*link != task)
            link = &(*link)->next;
        if (!(*link = task->next))
            loop->end = link;
        task->posted = false;
    }
    pthread_mutex_unlock(&loop->mutex);
}

/* With no task to take, the loop counts as asleep, so that the next post wakes it. */
static struct task *take_task(struct loop *loop)
{
    pthread_mutex_lock(&loop->mutex);
    struct task *task = loop->first;
    if (task) {
        task->posted = false;
        loop->first = task->next;
        if (!loop->first)
            loop->end = &loop->first;
    }
    loop->asleep = !task;
    pthread_mutex_unlock(&loop->mutex);
    return task;
}

void loop_clear(struct loop *loop)
{
    while (take_task(loop))
        continue;
}

/* True when no task is left. */
static bool run_tasks(struct loop *loop)
{
    for (int i = 0; i < TASK_BATCH && !loop->stopping; i++) {
        struct task *task = take_task(loop);
        if (!task)
            return true;
        task->run(task);
    }
    return false;
}

static void mark_awake(struct loop *loop)
{
    pthread_mutex_lock(&loop->mutex);
    loop->asleep = false;
    pthread_mutex_unlock(&loop->mutex);
}

static void run_watches(struct loop *loop, bool may_sleep)
{
    struct epoll_event events[EVENT_BATCH];
    int count = epoll_wait(loop->epoll_fd, events, EVENT_BATCH, may_sleep ? -1 : 0);
    mark_awake(loop);
    for (int i = 0; i < count && !loop->stopping; i++) {
        struct watch *watch = events[i].data.ptr;
        if (watch)
            watch->ready(watch, events[i].events);
    }
}

void loop_step(struct loop *loop)
{
    run_watches(loop, false);
    run_tasks(loop);
}

void loop_linger(struct loop *loop)
{
    loop->asked_to_linger = true;
}

/* Yields once, if the loop is lingering. */
static bool linger(struct loop *loop)
{
    if (!loop->asked_to_linger && loop->linger_until == 0)
        return false;
    double now = clock_now();
    if (loop->asked_to_linger && now >= loop->rest_until)
        loop->linger_until = now + linger_seconds;
    loop->asked_to_linger = false;
    if (now >= loop->linger_until) {
        loop->linger_until = 0;
        return false;
    }
    mark_awake(loop);
    sched_yield();
    double away = clock_now() - now;
    if (away > long_yield)
        loop->rest_until = fmin(fmax(loop->rest_until, now - rest_period) + away / tolerated_share,
                                now + rest_period);
    return true;
}

static void *run(void *argument)
{
    struct loop *loop = argument;
    current_loop = loop;
    prctl(PR_SET_TIMERSLACK, TIMER_SLACK_NS);
    while (!loop->stopping)
        run_watches(loop, run_tasks(loop) && !linger(loop));
    return NULL;
}

enum status loop_start(struct loop *loop, struct error *error)
{
    if (current_loop == loop || loop->joinable)
        return STATUS_OK;
    loop->stopping = false;
    TRY(thread_start(&loop->thread, "gradsum-data", run, loop, error));
    loop->joinable = true;
    return STATUS_OK;
}

void loop_stop(struct loop *loop)
{
    if (!loop)
        return;
    loop->stopping = true;
    if (current_loop == loop || !loop->joinable)
        return;
    eventfd_write(loop->wake_fd, 1);
    pthread_join(loop->thread, NULL);
    loop->joinable = false;
}

static enum status add_watch(struct loop *loop, int fd, struct watch *watch, uint32_t events,
                             struct error *error)
{
    struct epoll_event event = {.events = events | EPOLLET, .data.ptr = watch};
    if (epoll_ctl(loop->epoll_fd, EPOLL_CTL_ADD, fd, &event) != 0)
        return FAIL_ERRNO(error, "cannot watch a descriptor");
    return STATUS_OK;
}

enum status loop_watch(struct loop *loop, int fd, struct watch *watch, struct error *error)
{
    return add_watch(loop, fd, watch, EPOLLIN | EPOLLOUT | EPOLLRDHUP, error);
}

void loop_unwatch(struct loop *loop, int fd)
{
    epoll_ctl(loop->epoll_fd, EPOLL_CTL_DEL, fd, NULL);
}

static void timer_ready(struct watch *watch, uint32_t events)
{
    (void)events;
    struct timer *timer = CONTAINER_OF(watch, struct timer, watch);
    timer->armed = false;
    timer->expired(timer);
}

enum status timer_open(struct timer *timer, struct loop *loop, void (*expired)(struct timer *),
                       struct error *error)
{
    int fd = timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK);
    if (fd < 0)
        return FAIL_ERRNO(error, "cannot make a timer");
    *timer = (struct timer){.watch.ready = timer_ready, .expired = expired, .fd = fd};
    return add_watch(loop, fd, &timer->watch, EPOLLIN, error);
}

void timer_arm(struct timer *timer, double seconds)
{
    if (timer->armed)
        return;
    timer->armed = true;
    timerfd_settime(timer->fd, 0, &(struct itimerspec){.it_value = clock_timespec(seconds)}, NULL);
}

void timer_close(struct timer *timer)
{
    if (timer->expired)
        close(timer->fd);
    timer->expired = NULL;
}
