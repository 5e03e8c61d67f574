/* Agreeing on a secret through PyTorch's store. The input is all that the store answers before it
 * hangs up. */
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "common/net/socket.h"
#include "common/node/torch_store.h"
#include "tests/fuzz/rig/fuzz.h"

static int ends[2];

WRAP(int, socket_connect)(const char *address, int port)
{
    (void)address, (void)port;
    return ends[0];
}

bool fuzz(struct input input)
{
    REQUIRE(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends) == 0);
    REQUIRE(write(ends[1], input.bytes, input.size) >= 0 && shutdown(ends[1], SHUT_WR) == 0);
    struct settings settings = {.store_host = "127.0.0.1", .store_port = "1", .join_timeout = 600};
    struct error error;
    bool has_agreed =
        accepted(torch_store_agree_secret(&settings, (struct interrupt){0}, &error), &error);
    close(ends[1]);

    /* The secret is the store's whole value, or there is none. */
    uint64_t size = 0;
    take_into(&input, &size, sizeof size);
    REQUIRE(settings.secret.size == (has_agreed ? size : 0));
    REQUIRE(!has_agreed || (size > 0 && size <= input.size &&
                            memcmp(settings.secret.bytes, input.bytes, size) == 0));
    return has_agreed;
}
