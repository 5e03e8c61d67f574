#include "common/auth/cipher.h"

#include <gcrypt.h>
#include <pthread.h>
#include <sodium.h>

enum {
    NONCE_BYTES = 12,
    HEADER_TEXT_BYTES = offsetof(struct header_record, tag),
};

static void start_library(void)
{
    gcry_check_version(NULL);
}

/* Number 0 is for the headers. One such key tells nothing of the others. */
static struct payload_key derive_key(const struct cipher *cipher, uint64_t number)
{
    static const char context[crypto_kdf_CONTEXTBYTES] = "records";
    struct payload_key key = {0};
    crypto_kdf_derive_from_key(key.bytes, sizeof key.bytes, number, context, cipher->key.bytes);
    return key;
}

static gcry_error_t set_key(gcry_cipher_hd_t handle, const struct payload_key *key)
{
    return gcry_cipher_setkey(handle, key->bytes, sizeof key->bytes);
}

/* Of Debian 12's AEADs, only this one uses VAES without AVX-512, which doubles its speed. */
static gcry_error_t open_handle(gcry_cipher_hd_t *handle)
{
    return gcry_cipher_open(handle, GCRY_CIPHER_AES128, GCRY_CIPHER_MODE_OCB, 0);
}

enum status cipher_open(struct cipher *cipher, const struct key *key, struct error *error)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, start_library);
    *cipher = (struct cipher){.key = *key};
    const struct payload_key for_headers = derive_key(cipher, 0);
    gcry_error_t cause = open_handle(&cipher->for_headers);
    cause = cause ? cause : open_handle(&cipher->for_payloads);
    cause = cause ? cause : set_key(cipher->for_headers, &for_headers);
    if (cause)
        return FAIL(error, STATUS_SYSTEM, "cannot encrypt, as libgcrypt refuses AES-OCB: %s",
                    gcry_strerror(cause));
    return STATUS_OK;
}

void cipher_close(struct cipher *cipher)
{
    gcry_cipher_close(cipher->for_headers);
    gcry_cipher_close(cipher->for_payloads);
    sodium_memzero(cipher, sizeof *cipher);
}

static bool begin(gcry_cipher_hd_t handle, uint64_t number)
{
    uint8_t nonce[NONCE_BYTES] = {0};
    memcpy(nonce, &number, sizeof number);
    return gcry_cipher_setiv(handle, nonce, sizeof nonce) == 0 && gcry_cipher_final(handle) == 0;
}

bool cipher_encrypt_header(struct cipher *cipher, struct header_record *record)
{
    gcry_cipher_hd_t handle = cipher->for_headers;
    return begin(handle, cipher->header_count++) &&
           gcry_cipher_encrypt(handle, record, HEADER_TEXT_BYTES, NULL, 0) == 0 &&
           gcry_cipher_gettag(handle, &record->tag, sizeof record->tag) == 0;
}

bool cipher_decrypt_header(struct cipher *cipher, struct header_record *record)
{
    gcry_cipher_hd_t handle = cipher->for_headers;
    return begin(handle, cipher->header_count++) &&
           gcry_cipher_decrypt(handle, record, HEADER_TEXT_BYTES, NULL, 0) == 0 &&
           gcry_cipher_checktag(handle, &record->tag, sizeof record->tag) == 0;
}

bool cipher_encrypt_payload(struct cipher *cipher, void *output, const void *input, size_t bytes,
                            struct payload_key *key)
{
    gcry_cipher_hd_t handle = cipher->for_payloads;
    *key = derive_key(cipher, ++cipher->payload_count);
    return set_key(handle, key) == 0 && begin(handle, 0) &&
           gcry_cipher_encrypt(handle, output, bytes, input, bytes) == 0 &&
           gcry_cipher_gettag(handle, &key->tag, sizeof key->tag) == 0;
}

bool cipher_decrypt_payload(struct cipher *cipher, void *output, const void *input, size_t bytes,
                            const struct payload_key *key)
{
    gcry_cipher_hd_t handle = cipher->for_payloads;
    return set_key(handle, key) == 0 && begin(handle, 0) &&
           gcry_cipher_decrypt(handle, output, bytes, input, bytes) == 0 &&
           gcry_cipher_checktag(handle, &key->tag, sizeof key->tag) == 0;
}
