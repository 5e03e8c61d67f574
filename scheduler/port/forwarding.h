/* How newcomers and observers find a job whose scheduler has moved, when all they know is its first
 * address. The deputy in charge keeps a *beacon* aimed there. A scheduler that is started there
 * again hears it, and *forwards* whoever comes until the job is over. Both need the job to have a
 * secret. */
#pragma once

#include "common/control/session.h"

/* Zero it. */
struct beacon {
    struct channel channel;
    double next_at;
};

/* Sends `moved` if that is due, or if it has an end. Without a scheduler there, it goes nowhere. */
void beacon_send(struct beacon *beacon, const struct settings *settings, Gs__Moved *moved,
                 double now);

/* Zero it. */
struct forwarder {
    Gs__Envelope *move; /* the latest; NULL unless it is forwarding */
    double heard_at;
};

/* Takes over the envelope, a Moved. */
void forwarder_follow(struct forwarder *forwarder, Gs__Envelope *move, double now);

/* False if the message is for a scheduler of another job, and the forwarder has stopped. */
bool forwarder_answer(struct forwarder *forwarder, struct outbox outbox, uint64_t token,
                      const Gs__Envelope *envelope);

/* True, with the verdict, once the job has ended or its deputies have long been silent. */
bool forwarder_is_finished(const struct forwarder *forwarder, const struct settings *settings,
                           double now, struct error *verdict);

void forwarder_stop(struct forwarder *forwarder);
