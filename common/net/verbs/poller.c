#include "common/net/verbs/poller.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>

#include "common/base/clock.h"
#include "common/base/fifo.h"

enum {
    QUEUE_ENTRIES = 8191, /* drivers add one, and round up to a power of two */
    BATCH = 32,
};

/* A few times what sleeping and waking cost. */
static const double polling_seconds = 50e-6;

struct poller {
    struct poller *next;
    struct nic *nic;
    struct loop *loop;
    struct ibv_comp_channel *events;
    struct ibv_cq *queue;
    struct fifo backlog; /* completions that have left the queue, and are yet to be handled */
    int taken_entries;
    struct watch watch;
    struct task task;
    bool armed;        /* the next completion will interrupt */
    double idle_since; /* 0 while it is busy, when it has no time to read the clock */
};

static struct completer *completer_of(const struct ibv_wc *completion)
{
    /* NOLINTNEXTLINE(performance-no-int-to-ptr): verbs carry pointers as numbers */
    return (struct completer *)(uintptr_t)completion->wr_id;
}

static int take_completions(struct poller *poller)
{
    struct ibv_wc completions[BATCH];
    int count = 0;
    for (; poller->backlog.count > 0 && count < BATCH; fifo_pop(&poller->backlog))
        completions[count++] = *(struct ibv_wc *)fifo_front(&poller->backlog);
    if (count == 0)
        count = ibv_poll_cq(poller->queue, BATCH, completions);
    for (int i = 0; i < count; i++) {
        struct completer *completer = completer_of(&completions[i]);
        completer->completed(completer, &completions[i]);
    }
    return count;
}

/* Arming says nothing of what has completed already, so one more round follows it. */
static void poll_queue(struct task *task)
{
    struct poller *poller = CONTAINER_OF(task, struct poller, task);
    int count = take_completions(poller);
    if (count < 0) {
        nic_report_failure(poller->nic, "its completions cannot be read");
        return;
    }
    if (count > 0) {
        poller->idle_since = 0;
    } else if (poller->idle_since == 0) {
        poller->idle_since = clock_now();
    } else if (clock_now() > poller->idle_since + polling_seconds) {
        if (poller->armed)
            return;
        poller->armed = ibv_req_notify_cq(poller->queue, 0) == 0;
    }
    loop_post(poller->loop, task);
}

void poller_expect(struct poller *poller)
{
    poller->idle_since = 0;
    loop_post(poller->loop, &poller->task);
}

static void interrupted(struct watch *watch, uint32_t events)
{
    (void)events;
    struct poller *poller = CONTAINER_OF(watch, struct poller, watch);
    struct ibv_cq *queue = NULL;
    void *context = NULL;
    while (poller->nic->ibv->ibv_get_cq_event(poller->events, &queue, &context) == 0)
        poller->nic->ibv->ibv_ack_cq_events(queue, 1);
    poller->armed = false;
    poller_expect(poller);
}

static enum status equip(struct poller *poller, struct error *error)
{
    const struct nic *nic = poller->nic;
    int entries = (int)min_u64(QUEUE_ENTRIES, (uint64_t)nic->limits.max_cqe);
    int interrupt = 0;
    for (const struct poller *other = poller->next; other; other = other->next)
        interrupt = (interrupt + 1) % (int)max_u64(nic->context->num_comp_vectors, 1);

    poller->events = nic->ibv->ibv_create_comp_channel(nic->context);
    if (poller->events && fcntl(poller->events->fd, F_SETFL, O_NONBLOCK) == 0)
        poller->queue =
            nic->ibv->ibv_create_cq(nic->context, entries, NULL, poller->events, interrupt);
    if (!poller->queue || (errno = ibv_req_notify_cq(poller->queue, 0)) != 0)
        return nic_fail(nic, "make a completion queue", error);
    poller->armed = true;
    return loop_watch(poller->loop, poller->events->fd, &poller->watch, error);
}

enum status poller_join(struct nic *nic, struct loop *loop, int entries, struct poller **joined,
                        struct error *error)
{
    for (struct poller *poller = nic->pollers; poller; poller = poller->next) {
        if (poller->loop == loop && poller->taken_entries + entries <= poller->queue->cqe) {
            poller->taken_entries += entries;
            *joined = poller;
            return STATUS_OK;
        }
    }
    struct poller *poller = malloc(sizeof *poller);
    if (!poller)
        return FAIL_MEMORY(error, "a completion queue");
    *poller = (struct poller){
        .next = nic->pollers,
        .nic = nic,
        .loop = loop,
        .backlog = FIFO_OF(struct ibv_wc),
        .taken_entries = entries,
        .watch.ready = interrupted,
        .task.run = poll_queue,
    };
    nic->pollers = poller;
    enum status status = equip(poller, error);
    if (status == STATUS_OK)
        *joined = poller;
    else
        poller_leave(poller, NULL, entries);
    return status;
}

static void keep_unless_of(struct poller *poller, const struct completer *leaver,
                           struct ibv_wc completion)
{
    if (completer_of(&completion) == leaver)
        return;
    struct ibv_wc *kept = fifo_push(&poller->backlog);
    if (kept)
        *kept = completion;
    else
        nic_report_failure(poller->nic, "no memory is left for its completions");
}

/* Some drivers leave a destroyed queue pair's completions in the queue. */
static void forget(struct poller *poller, const struct completer *leaver)
{
    struct ibv_wc completion;
    for (size_t left = poller->backlog.count; left > 0; left--) {
        completion = *(struct ibv_wc *)fifo_front(&poller->backlog);
        fifo_pop(&poller->backlog);
        keep_unless_of(poller, leaver, completion);
    }
    while (ibv_poll_cq(poller->queue, 1, &completion) > 0)
        keep_unless_of(poller, leaver, completion);
    poller_expect(poller);
}

void poller_leave(struct poller *poller, const struct completer *leaver, int entries)
{
    if (!poller)
        return;
    if ((poller->taken_entries -= entries) > 0) {
        forget(poller, leaver);
        return;
    }
    struct poller **link = &poller->nic->pollers;
    while (*link != poller)
        link = &(*link)->next;
    *link = poller->next;
    loop_cancel(poller->loop, &poller->task);
    if (poller->queue)
        poller->nic->ibv->ibv_destroy_cq(poller->queue);
    if (poller->events) {
        loop_unwatch(poller->loop, poller->events->fd);
        poller->nic->ibv->ibv_destroy_comp_channel(poller->events);
    }
    fifo_free(&poller->backlog);
    free(poller);
}

struct ibv_cq *poller_queue(const struct poller *poller)
{
    return poller->queue;
}
