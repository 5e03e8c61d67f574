/* Opens one data connection, without ever waiting: the ends swap hellos, and then proofs that they
 * have the job's key. The end that dialled speaks first both times, so a listener shows nothing
 * that depends on the key to a caller that lacks it. */
#pragma once

#include "common/auth/keys.h"
#include "proto/frame.h"

/* Zero it, and set the first two. */
struct greeting {
    int fd;
    bool dialled;
    struct hello own;
    struct {
        struct hello hello;
        struct proof proof;
    } heard;
    size_t heard_bytes;
};

enum greeting_news {
    GREETING_WAITS,
    GREETING_HAS_HELLO, /* check it; then greeting_say_hello(), or greeting_prove() if dialled */
    GREETING_IS_DONE,
    GREETING_HAS_FAILED, /* with errno set: to EKEYREJECTED for a false proof */
};

/* Call when the socket is readable. It takes nothing that follows the greeting. */
enum greeting_news greeting_hear(struct greeting *greeting, const struct key *key);

/* These give false, with errno set, if they fail. The first fills in the nonce. */
bool greeting_say_hello(struct greeting *greeting, struct hello hello);
bool greeting_prove(const struct greeting *greeting, const struct key *key);

/* Once it is done. They follow from both hellos, and so are new for each connection. */
struct connection_keys greeting_keys(const struct greeting *greeting, const struct key *key);

static inline bool greeting_has_hello(const struct greeting *greeting)
{
    return greeting->heard_bytes >= sizeof(struct hello);
}
