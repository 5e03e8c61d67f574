/* Linked into `scenario-with-wrong-commands`: local rank 0 spoils the commands that it sends
 * to the other processes, in the way that WRONG_COMMAND names. Each stays well formed. */
#include <stdlib.h>
#include <string.h>

#include "worker/lib/order/local.h"

__typeof__(local_send) __real_local_send, __wrap_local_send;

void __wrap_local_send(struct local *local, const struct local_message *message)
{
    const char *way = getenv("WRONG_COMMAND");
    if (!way || message->type != LOCAL_COMMAND)
        way = "";
    struct local_message sent = *message;
    if (strcmp(way, "count") == 0) {
        sent.description.count++;
    } else if (strcmp(way, "name") == 0) {
        sent.order = ORDER_PRIORITY;
        sent.description.collective = COLLECTIVE_PUSH_PULL;
    } else if (strcmp(way, "early") == 0) {
        sent.phase = PHASE_LEAVE;
    } else if (strcmp(way, "twice") == 0) {
        __real_local_send(local, &sent);
    }
    __real_local_send(local, &sent);
}
