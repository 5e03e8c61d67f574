/* What a node knows of its job from the scheduler, and the waits for more. Any thread may call.
 *
 * A node never decides alone why the job has failed. It reports what it saw and waits for the
 * scheduler's verdict, which is the first report to arrive; so all nodes name the same cause. Only
 * when the scheduler is lost, or was never reached, is the verdict the node's own. The answer to a
 * link fault may be a new roster instead. */
#pragma once

#include "common/base/thread.h"
#include "common/control/message.h"
#include "common/control/roster.h"
#include "common/net/conn.h"
#include "common/node/clock_offset.h"
#include "common/settings/settings.h"

struct control;

/* Called on the control thread. Any may be NULL. */
struct control_hooks {
    void (*message)(void *owner,
                    const Gs__Envelope *envelope); /* TensorId, Leaving or Stall query */
    void (*failed)(void *owner, const struct error *verdict);
    void (*report_activity)(void *owner,
                            Gs__Activity *activity); /* `awaits` has AWAITS_SIZE bytes */
    void *owner;
};

struct control_params {
    const struct settings *settings; /* borrowed */
    const char *endpoint;
    const char *scheduler_label;
    const char *own_label; /* until a roster gives one */
    struct control_hooks hooks;
};

enum status control_open(const struct control_params *params, struct control **created,
                         struct error *error);
void control_close(struct control *control);

uint64_t control_token(const struct control *control);

/* Kept only with BYTEPS_TRACE_ON. */
struct clock_offset control_clock_offset(struct control *control);

/* Waits until the scheduler has been reached, and gives the address that reached it. */
enum status control_await_contact(struct control *control, struct interrupt interrupt,
                                  char address[ADDRESS_SIZE], struct error *error);

/* A Join is sent again on each new connection until the scheduler has answered. */
void control_send(struct control *control, const Gs__Envelope *envelope);

/* Waits for a new roster (STATUS_PENDING), the job's good end (STATUS_OK), or an error. */
enum status control_await(struct control *control, struct interrupt interrupt, struct error *error);

/* Says goodbye, and waits until the scheduler lets this node go. */
enum status control_leave(struct control *control, struct error *error);

/* Posts `task` whenever a new roster is waiting, until this is called with a NULL `loop`. */
void control_follow(struct control *control, struct loop *loop, struct task *task);

/* Whether control_await() would return at once. */
bool control_epoch_is_over(struct control *control);

/* Hands the new roster over. Close the previous epoch's connections first: from here on, a broken
 * connection is laid to the new epoch. */
struct roster *control_take_roster(struct control *control);

struct fault_sink control_fault_sink(struct control *control);

/* Ends a wait when the job has failed. */
struct interrupt control_interrupt(struct control *control);

/* Reports this node's own failure, worded to follow its label, and replaces it by the verdict. */
enum status control_fail(struct control *control, struct error *error);
