/* A node's conversation with the scheduler. It keeps the heartbeat, answers what needs no thought,
 * and turns all else into events for the node's life cycle. Any thread may call. */
#pragma once

#include "common/control/message.h"
#include "common/net/loop.h"
#include "common/node/clock_offset.h"
#include "proto/quotas.h"

struct control;

enum control_event_kind {
    CONTROL_REACHED, /* a scheduler for the first time, from `address` */
    CONTROL_MESSAGE, /* `envelope`, which is the taker's to free */

    CONTROL_MOVED, /* the job's scheduler is at `address` and `port` */

    /* These have a `cause`. */
    CONTROL_IMPATIENT, /* the job has not assembled in time; the words follow this node's label */
    CONTROL_SILENT,    /* for longer than an outage may last, or than a move allows */
    CONTROL_LOST,      /* it has exited, or will not have this node */
    CONTROL_DECLINED,  /* after a move: it answers, but has not taken this node in time */
};

struct control_event {
    enum control_event_kind kind;
    Gs__Envelope *envelope;
    char address[ADDRESS_SIZE];
    int port;
    struct error cause;
    double lease_ends_at; /* as in a Resumption */
};

struct control_params {
    const struct settings *settings; /* borrowed */
    const char *own_label;
    struct loop *loop; /* `task` is posted here whenever there are events */
    struct task *task;
};

/* Sets `*created` before there is any event. On failure too, the caller closes it. */
enum status control_open(const struct control_params *params, struct control **created,
                         struct error *error);

/* A scheduler that was listening a moment ago, and the seconds that it has to answer and to take
 * this node. With no `host` it is the settings', which may yet have to start. */
struct control_target {
    const char *host;
    int port;
    double answer_within, accept_within;
};

/* Gives the present scheduler up, with all that was not yet said or heard. Nothing is sent until
 * the next Join. For the thread that takes the events. */
enum status control_move(struct control *control, const struct control_target *target,
                         struct error *error);

/* Sends what is waiting. After this there is no event, and nothing may be sent. */
void control_stop(struct control *control);
void control_close(struct control *control);

/* False if there is none. */
bool control_take_event(struct control *control, struct control_event *event);

void control_send(struct control *control, const Gs__Envelope *envelope);

/* Whether a scheduler has taken this node, or has turned it away. */
bool control_has_joined(struct control *control);

/* Kept only with BYTEPS_TRACE_ON. */
struct clock_offset control_clock_offset(struct control *control);
