/* One submitted operation, which is also the caller's handle. It is freed when the caller has
 * released it and it has finished, so it may outlive its context. Any thread may call. */
#pragma once

#include <pthread.h>
#include <stdatomic.h>
#include <sys/types.h>

#include "common/control/roster.h"
#include "proto/frame.h"
#include "worker/lib/intake/claims.h"
#include "worker/lib/message/message.h"
#include "worker/lib/observe/record.h"
#include "worker/lib/stage/stage.h"

struct name;

/* How callers tell a group's progress thread that a stream is to wait for its collectives. */
struct stream_waits {
    struct loop *loop;
    struct task *task;
    _Atomic uint64_t count; /* of the collectives, from the first */
    _Atomic(void *) stream;
};
struct pipeline;

struct request {
    /* Fixed once it is submitted, but for a named tensor's id. */
    struct description description;
    pid_t process;
    const char *input;
    char *output;
    struct stage *stage;
    bool is_polled; /* so brief that its waiter lingers, as the loop does, before it sleeps */
    struct ticket *ticket;
    void *stream;               /* that produces the input */
    struct stream_waits *waits; /* NULL but for a collective in GPU memory */
    bool is_awaited_on_host;    /* as a failure must not stop the GPU */
    struct name *name;          /* NULL for a collective */
    uint64_t sequence;          /* among this rank's operations of its order */
    uint32_t use_count;         /* as the caller gave it */
    uint32_t key;               /* as in a frame */
    int *source; /* for a receive, where the caller wants the sender's rank; or NULL */

    /* One for a send or a receive, and for an all-to-all one of each with every rank. */
    struct message *messages;
    uint32_t message_count;

    /* The intake's. */
    struct request *older;
    struct request *newer;
    struct claim claim; /* taken only by a collective */

    /* The intake's until the input is ready, then the pipeline's. */
    struct request *next;
    uint64_t next_partition;
    uint32_t open_messages;
    struct pipeline *pipeline;
    struct operation_times times;
    uint64_t traced_step; /* 0 unless it is being traced */

    pthread_mutex_t mutex; /* guards the ticket's life, and what follows */
    pthread_cond_t changed;
    bool sealed;
    _Atomic enum status status;
    char *cause;
    atomic_int holders;
};

/* A first-in, first-out list through `next`. */
struct request_list {
    struct request *first;
    struct request *last;
};

void request_list_add(struct request_list *list, struct request *request);

/* Removes the request after `before`, or the first one if that is NULL. */
struct request *request_list_take(struct request_list *list, struct request *before);

/* Held once, by the caller. */
struct request *request_create(void);
void request_hold(struct request *request);
void request_release(struct request *request);

/* A send or a receive, which is in no order and has no steps. */
static inline bool request_is_message(const struct request *request)
{
    return request->description.collective >= COLLECTIVE_SEND;
}

static inline enum order request_order(const struct request *request)
{
    return request->description.collective == COLLECTIVE_PUSH_PULL ? ORDER_PRIORITY : ORDER_CALL;
}

/* Polled once its last step has been given to the stage. After that, streams may wait for it. */
enum status request_seal(struct request *request, struct error *error);

/* `failure` is NULL for success. */
void request_finish(struct request *request, const struct error *failure);

/* STATUS_PENDING if `seconds` pass first. */
enum status request_wait(struct request *request, double seconds, struct error *error);
enum status request_stream_wait(struct request *request, void *stream, struct error *error);
