/* Encrypts and authenticates the records that go one way on one connection, with libgcrypt's
 * AES-128-OCB. A record's nonce is its number, so one that is dropped, repeated or moved fails as
 * an altered one does. One thread at a time may call. */
#pragma once

#include "common/auth/keys.h"
#include "proto/frame.h"

/* Starts zeroed. */
struct cipher {
    struct gcry_cipher_handle *handle;
    struct key key;
    uint64_t count; /* of the records so far */
};

/* No other cipher may ever encrypt with `key`. On failure too, the caller closes it. */
enum status cipher_open(struct cipher *cipher, const struct key *key, struct error *error);
void cipher_close(struct cipher *cipher);

/* Writes the next record: `bytes` of ciphertext, and then their tag. False if the library fails. */
bool cipher_encrypt(struct cipher *cipher, const void *clear, size_t bytes, void *record);

/* Decrypts the next record in place. After false, what lies there must not be used. */
bool cipher_decrypt(struct cipher *cipher, void *text, size_t bytes, const struct tag *tag);
