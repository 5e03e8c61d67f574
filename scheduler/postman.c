#include "scheduler/postman.h"

#include <stdlib.h>

#include "scheduler/membership.h"

void postman_send(struct postman postman, uint64_t token, const Gs__Envelope *envelope)
{
    struct packed packed = message_pack(envelope);
    if (packed.bytes)
        postman.send(postman.owner, token, packed);
    free(packed.bytes);
}

void postman_send_to_all(struct postman postman, const struct membership *membership,
                         struct packed packed)
{
    for (const struct peer *peer = membership->newest; packed.bytes && peer; peer = peer->older)
        postman.send(postman.owner, peer->token, packed);
    free(packed.bytes);
}
