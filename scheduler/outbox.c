#include "scheduler/outbox.h"

#include <stdlib.h>

#include "scheduler/membership.h"

void outbox_send(struct outbox outbox, uint64_t token, const Gs__Envelope *envelope)
{
    struct packed packed = message_pack(envelope);
    if (packed.bytes)
        outbox.send(outbox.owner, token, packed);
    free(packed.bytes);
}

void outbox_send_to_all(struct outbox outbox, const struct membership *membership,
                        struct packed packed)
{
    for (const struct peer *peer = membership->newest; packed.bytes && peer; peer = peer->older)
        outbox.send(outbox.owner, peer->token, packed);
    free(packed.bytes);
}
