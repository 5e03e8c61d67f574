/* The keys that follow from a job's secret: one for each purpose, the same on every node. */
#pragma once

#include "common/settings/secret.h"

enum {
    KEY_BYTES = 32
};

struct key {
    uint8_t bytes[KEY_BYTES];
};

struct key_pair {
    struct key public, private;
};

struct keys {
    struct key_pair scheduler, node; /* for ZeroMQ's CURVE */
    struct key data;                 /* for a data connection's proofs and keys */
};

/* For one end of one data connection. */
struct connection_keys {
    struct key sending, receiving;
};

/* Without a secret, they are keys that anybody can derive. */
enum status keys_derive(const struct secret *secret, struct keys *keys, struct error *error);
