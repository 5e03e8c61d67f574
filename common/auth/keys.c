#include "common/auth/keys.h"

#include <sodium.h>

enum purpose {
    PURPOSE_SCHEDULER = 1,
    PURPOSE_NODE,
    PURPOSE_DATA,
};

static struct key derive(const struct key *master, enum purpose purpose)
{
    static const char context[crypto_kdf_CONTEXTBYTES] = "gradsum";
    struct key key;
    crypto_kdf_derive_from_key(key.bytes, KEY_BYTES, purpose, context, master->bytes);
    return key;
}

static struct key_pair derive_pair(const struct key *master, enum purpose purpose)
{
    struct key_pair pair;
    crypto_box_seed_keypair(pair.public.bytes, pair.private.bytes, derive(master, purpose).bytes);
    return pair;
}

enum status keys_derive(const struct secret *secret, struct keys *keys, struct error *error)
{
    if (sodium_init() < 0)
        return FAIL(error, STATUS_SYSTEM, "cannot start libsodium");
    struct key master;
    crypto_generichash(master.bytes, KEY_BYTES, secret->bytes, secret->size, NULL, 0);
    *keys = (struct keys){derive_pair(&master, PURPOSE_SCHEDULER),
                          derive_pair(&master, PURPOSE_NODE), derive(&master, PURPOSE_DATA)};
    return STATUS_OK;
}
