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
    cpu_set_t cores; /* none, unless it is bound */

    int timer_fd;
    struct watch timer_watch;
    struct timer *timers; /* those that are armed, the soonest first */

    /* The loop's thread holds `turn`. Whoever wants it waits holding `gate`, so that the loop
     * cannot take it back first. */
    pthread_mutex_t turn, gate;
    atomic_bool turn_is_wanted;

    bool asked_to_linger;
    double linger_until; /* 0 when it does not */
    _Atomic double rest_until;

    pthread_mutex_t mutex; /* guards what follows, and each task's `next` and `posted` */
    struct task *first;
    struct task **end;
    bool asleep;
};

static _Thread_local struct loop *current_loop;

static void set_alarm(const struct loop *loop)
{
    if (loop->timers)
        timerfd_settime(loop->timer_fd, TFD_TIMER_ABSTIME,
                        &(struct itimerspec){.it_value = clock_timespec(loop->timers->due)}, NULL);
}

static void expire_timers(struct watch *watch, uint32_t events)
{
    (void)events;
    struct loop *loop = CONTAINER_OF(watch, struct loop, timer_watch);
    for (double now = clock_now(); loop->timers && loop->timers->due <= now;) {
        struct timer *timer = loop->timers;
        loop->timers = timer->next;
        timer->armed = false;
        loop_post(loop, &timer->expired);
    }
    set_alarm(loop);
}

static bool add_watch(const struct loop *loop, int fd, struct watch *watch, uint32_t events)
{
    struct epoll_event event = {.events = events | EPOLLET, .data.ptr = watch};
    return epoll_ctl(loop->epoll_fd, EPOLL_CTL_ADD, fd, &event) == 0;
}

enum status loop_create(struct loop **created, struct error *error)
{
    struct loop *loop = calloc(1, sizeof *loop);
    if (!loop)
        return FAIL_MEMORY(error, "an event loop");
    loop->end = &loop->first;
    loop->timer_watch.ready = expire_timers;
    pthread_mutex_init(&loop->mutex, NULL);
    pthread_mutex_init(&loop->turn, NULL);
    pthread_mutex_init(&loop->gate, NULL);
    loop->epoll_fd = epoll_create1(EPOLL_CLOEXEC);
    loop->wake_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    loop->timer_fd = timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK);

    /* Every write and every expiry is an edge, so the counters never have to be read. */
    if (loop->epoll_fd < 0 || loop->wake_fd < 0 || loop->timer_fd < 0 ||
        !add_watch(loop, loop->wake_fd, NULL, EPOLLIN) ||
        !add_watch(loop, loop->timer_fd, &loop->timer_watch, EPOLLIN)) {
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
    close(loop->timer_fd);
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
    expire_timers(&loop->timer_watch, 0);
    run_watches(loop, false);
    run_tasks(loop);
}

void loop_linger(struct loop *loop)
{
    loop->asked_to_linger = true;
}

bool loop_may_linger(const struct loop *loop)
{
    return clock_now() >= loop->rest_until;
}

/* Yields once, if the loop is lingering. */
static bool linger(struct loop *loop)
{
    if (!loop->asked_to_linger && loop->linger_until == 0)
        return false;
    double now = clock_now();
    if (loop->asked_to_linger && now >= loop->rest_until)
        loop->linger_until = now + LINGER_SECONDS;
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

void loop_lock(struct loop *loop)
{
    pthread_mutex_lock(&loop->gate);
    loop->turn_is_wanted = true;
    eventfd_write(loop->wake_fd, 1);
    pthread_mutex_lock(&loop->turn);
    loop->turn_is_wanted = false;
    pthread_mutex_unlock(&loop->gate);
}

void loop_unlock(struct loop *loop)
{
    pthread_mutex_unlock(&loop->turn);
}

static void take_turn(struct loop *loop)
{
    pthread_mutex_lock(&loop->gate);
    pthread_mutex_lock(&loop->turn);
    pthread_mutex_unlock(&loop->gate);
}

static void move_to_cores(const struct loop *loop)
{
    if (current_loop == loop && CPU_COUNT(&loop->cores) > 0)
        sched_setaffinity(0, sizeof loop->cores, &loop->cores);
}

void loop_bind(struct loop *loop, const cpu_set_t *cores)
{
    loop->cores = *cores;
    move_to_cores(loop);
}

static void *run(void *argument)
{
    struct loop *loop = argument;
    current_loop = loop;
    prctl(PR_SET_TIMERSLACK, TIMER_SLACK_NS);
    take_turn(loop);
    move_to_cores(loop);
    while (!loop->stopping) {
        run_watches(loop, run_tasks(loop) && !linger(loop));
        if (loop->turn_is_wanted) {
            loop_unlock(loop);
            take_turn(loop);
        }
    }
    loop_unlock(loop);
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

enum status loop_watch(struct loop *loop, int fd, struct watch *watch, struct error *error)
{
    if (!add_watch(loop, fd, watch, EPOLLIN | EPOLLOUT | EPOLLRDHUP))
        return FAIL_ERRNO(error, "cannot watch a descriptor");
    return STATUS_OK;
}

void loop_unwatch(struct loop *loop, int fd)
{
    epoll_ctl(loop->epoll_fd, EPOLL_CTL_DEL, fd, NULL);
}

void timer_arm(struct timer *timer, double seconds)
{
    if (timer->armed)
        return;
    struct timer **link = &timer->loop->timers;
    timer->armed = true;
    timer->due = clock_now() + seconds;
    while (*link && (*link)->due <= timer->due)
        link = &(*link)->next;
    timer->next = *link;
    *link = timer;
    if (timer->loop->timers == timer)
        set_alarm(timer->loop);
}

void timer_cancel(struct timer *timer)
{
    if (!timer->loop)
        return;
    loop_cancel(timer->loop, &timer->expired);
    if (!timer->armed)
        return;
    struct timer **link = &timer->loop->timers;
    while (*link != timer)
        link = &(*link)->next;
    *link = timer->next;
    timer->armed = false;
}

double loop_next_due(const struct loop *loop)
{
    return loop->timers ? loop->timers->due : INFINITY;
}
