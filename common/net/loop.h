/* An event loop on a thread of its own. Tasks, watches and timers are embedded in their owners, and
 * their callbacks run on the loop's thread. Any thread may call loop_post(); the other calls are
 * for the loop's thread, or for one that has locked it, or for any one while it is not running. */
#pragma once

#include <sched.h>
#include <stdbool.h>

#include "common/base/status.h"

struct loop;

struct task {
    void (*run)(struct task *task);
    struct task *next;
    bool posted;
};

struct watch {
    void (*ready)(struct watch *watch, uint32_t epoll_events);
};

/* Set the first two, and zero the rest. It holds no descriptor. */
struct timer {
    struct loop *loop;
    struct task expired;
    double due;
    struct timer *next;
    bool armed;
};

enum status loop_create(struct loop **created, struct error *error);

/* The loop must be stopped. Tasks that are still posted never run. */
void loop_destroy(struct loop *loop);

/* Starts a new or stopped loop, and leaves a running one alone. */
enum status loop_start(struct loop *loop, struct error *error);

/* From now on its thread runs on those cores, which are copied. */
void loop_bind(struct loop *loop, const cpu_set_t *cores);

/* More news is due at any moment. For a short while the loop polls instead of sleeping, since to
 * wake a CPU takes longer than a small sum does. It gives way to any thread that wants the CPU. */
void loop_linger(struct loop *loop);

#define LINGER_SECONDS 200e-6

/* From any thread. False while other threads keep the CPUs so busy that polling does harm. */
bool loop_may_linger(const struct loop *loop);

/* One for all the sockets that the loop sends to. */
struct splicer *loop_splicer(struct loop *loop);

/* Runs what is ready on the calling thread, without waiting: a simulation's way to run a loop. */
void loop_step(struct loop *loop);

/* Runs no callback after the present one. From another thread, it also waits for that one. */
void loop_stop(struct loop *loop);

/* Waits until the loop is between two callbacks, and keeps it there. Not on its own thread. */
void loop_lock(struct loop *loop);
void loop_unlock(struct loop *loop);

/* Runs the task soon, and once, however often it is posted before then. */
void loop_post(struct loop *loop, struct task *task);

/* For an owner that ends before the loop. */
void loop_cancel(struct loop *loop, struct task *task);

/* Cancels every task. */
void loop_clear(struct loop *loop);

/* Reports when `fd` becomes readable or writable: on the edge, so drain it each time. */
enum status loop_watch(struct loop *loop, int fd, struct watch *watch, struct error *error);

/* Closing is not enough while another process, such as a forked child, shares the descriptor. Not
 * from a watch's callback. Harmless on a descriptor that is not watched. */
void loop_unwatch(struct loop *loop, int fd);

/* Expires once, after `seconds`. A timer that is already armed keeps its time. */
void timer_arm(struct timer *timer, double seconds);

/* Harmless on a zeroed timer. */
void timer_cancel(struct timer *timer);

/* When its next timer is due, or INFINITY. */
double loop_next_due(const struct loop *loop);
