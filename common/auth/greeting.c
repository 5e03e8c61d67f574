#include "common/auth/greeting.h"

#include <errno.h>
#include <sodium.h>
#include <sys/random.h>
#include <sys/socket.h>

/* A new socket always has room for these few bytes. */
static bool say(const struct greeting *greeting, const void *bytes, size_t count)
{
    return send(greeting->fd, bytes, count, MSG_NOSIGNAL) == (ssize_t)count;
}

bool greeting_say_hello(struct greeting *greeting, struct hello hello)
{
    greeting->own = hello;
    return getrandom(greeting->own.nonce, sizeof hello.nonce, 0) == sizeof hello.nonce &&
           say(greeting, &greeting->own, sizeof hello);
}

static struct proof proof_by(const struct hello *prover, const struct hello *other,
                             const struct key *key)
{
    const struct hello both[] = {*prover, *other};
    struct proof proof;
    crypto_generichash(proof.bytes, sizeof proof, (const uint8_t *)both, sizeof both, key->bytes,
                       KEY_BYTES);
    return proof;
}

bool greeting_prove(const struct greeting *greeting, const struct key *key)
{
    struct proof proof = proof_by(&greeting->own, &greeting->heard.hello, key);
    return say(greeting, &proof, sizeof proof);
}

/* Never the same as a proof, which is hashed without a personalisation. */
struct connection_keys greeting_keys(const struct greeting *greeting, const struct key *key)
{
    static const uint8_t purpose[crypto_generichash_blake2b_PERSONALBYTES] = "gradsum records";
    struct hello by_dialler[2];
    struct key keys[2];
    by_dialler[!greeting->dialled] = greeting->own;
    by_dialler[greeting->dialled] = greeting->heard.hello;
    crypto_generichash_blake2b_salt_personal((uint8_t *)keys, sizeof keys,
                                             (const uint8_t *)by_dialler, sizeof by_dialler,
                                             key->bytes, KEY_BYTES, NULL, purpose);
    return (struct connection_keys){keys[!greeting->dialled], keys[greeting->dialled]};
}

/* A stranger that echoes a hello could echo its proof too. */
static enum greeting_news check_proof(const struct greeting *greeting, const struct key *key)
{
    struct proof expected = proof_by(&greeting->heard.hello, &greeting->own, key);
    if (sodium_memcmp(&expected, &greeting->heard.proof, sizeof expected) != 0 ||
        memcmp(&greeting->heard.hello, &greeting->own, sizeof greeting->own) == 0) {
        errno = EKEYREJECTED;
        return GREETING_HAS_FAILED;
    }
    return greeting->dialled || greeting_prove(greeting, key) ? GREETING_IS_DONE
                                                              : GREETING_HAS_FAILED;
}

enum greeting_news greeting_hear(struct greeting *greeting, const struct key *key)
{
    size_t goal = greeting_has_hello(greeting) ? sizeof greeting->heard : sizeof(struct hello);
    while (greeting->heard_bytes < goal) {
        ssize_t got = recv(greeting->fd, (char *)&greeting->heard + greeting->heard_bytes,
                           goal - greeting->heard_bytes, 0);
        if (got == 0)
            errno = ECONNRESET;
        if (got <= 0)
            return errno == EAGAIN ? GREETING_WAITS : GREETING_HAS_FAILED;
        greeting->heard_bytes += (size_t)got;
    }
    return goal == sizeof(struct hello) ? GREETING_HAS_HELLO : check_proof(greeting, key);
}
