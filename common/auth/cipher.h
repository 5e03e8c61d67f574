/* Encrypts and authenticates the frames that go one way on one connection, with libgcrypt's
 * AES-128-OCB. A header's nonce is its number, so one that is dropped, repeated or moved fails as
 * an altered one does. One thread at a time may call. */
#pragma once

#include "common/auth/keys.h"
#include "proto/frame.h"

/* Starts zeroed. */
struct cipher {
    struct gcry_cipher_handle *for_headers, *for_payloads;
    struct key key;
    uint64_t header_count, payload_count; /* so far */
};

/* No other cipher may ever encrypt with `key`. On failure too, the caller closes it. */
enum status cipher_open(struct cipher *cipher, const struct key *key, struct error *error);
void cipher_close(struct cipher *cipher);

/* The rest are false if the library fails or the text was altered. Their output is then garbage. */

/* Both work in place, on the next header. */
bool cipher_encrypt_header(struct cipher *cipher, struct header_record *record);
bool cipher_decrypt_header(struct cipher *cipher, struct header_record *record);

/* Makes up a new `key`, with which any cipher can decrypt `output`. */
bool cipher_encrypt_payload(struct cipher *cipher, void *output, const void *input, size_t bytes,
                            struct payload_key *key);

/* `output` may be `input`. */
bool cipher_decrypt_payload(struct cipher *cipher, void *output, const void *input, size_t bytes,
                            const struct payload_key *key);
