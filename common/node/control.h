/* A node's conversation with the scheduler. It keeps the heartbeat, answers what needs no thought,
 * and turns all else into events for the node's life cycle. Any thread may call. */
#pragma once

#include "common/control/message.h"
#include "common/net/loop.h"
#include "common/node/clock_offset.h"
#include "proto/quotas.h"

struct control;

enum control_event_kind {
    CONTROL_REACHED, /* for the first time, from `address` */
    CONTROL_MESSAGE, /* `envelope`, which is the taker's to free */

    /* These have a `cause`. */
    CONTROL_IMPATIENT, /* the job has not assembled in time; the words follow this node's label */
    CONTROL_SILENT,    /* for longer than an outage may last; repeated while that goes on */
    CONTROL_DESERTED,  /* silent for GRADSUM_JOIN_TIMEOUT too */
    CONTROL_LOST,
};

struct control_event {
    enum control_event_kind kind;
    Gs__Envelope *envelope;
    char address[ADDRESS_SIZE];
    struct error cause;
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
