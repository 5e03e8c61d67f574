#include "common/auth/cipher.h"

#include <gcrypt.h>
#include <pthread.h>
#include <sodium.h>

enum {
    AES_KEY_BYTES = 16,
    NONCE_BYTES = 12,
};

static void start_library(void)
{
    gcry_check_version(NULL);
}

/* Of Debian 12's AEADs, only this one uses VAES without AVX-512, which doubles its speed. */
enum status cipher_open(struct cipher *cipher, const struct key *key, struct error *error)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, start_library);
    *cipher = (struct cipher){.key = *key};
    gcry_error_t cause =
        gcry_cipher_open(&cipher->handle, GCRY_CIPHER_AES128, GCRY_CIPHER_MODE_OCB, 0);
    if (cause)
        return FAIL(error, STATUS_SYSTEM, "cannot encrypt, as libgcrypt refuses AES-OCB: %s",
                    gcry_strerror(cause));
    return STATUS_OK;
}

void cipher_close(struct cipher *cipher)
{
    gcry_cipher_close(cipher->handle);
    sodium_memzero(cipher, sizeof *cipher);
}

static bool change_key(const struct cipher *cipher, uint64_t index)
{
    static const char context[crypto_kdf_CONTEXTBYTES] = "records";
    uint8_t key[AES_KEY_BYTES];
    crypto_kdf_derive_from_key(key, sizeof key, index, context, cipher->key.bytes);
    return gcry_cipher_setkey(cipher->handle, key, sizeof key) == 0;
}

static bool begin_record(struct cipher *cipher)
{
    uint64_t number = cipher->count++;
    uint8_t nonce[NONCE_BYTES] = {0};
    memcpy(nonce, &number, sizeof number);
    return (number % RECORDS_PER_KEY != 0 || change_key(cipher, number / RECORDS_PER_KEY)) &&
           gcry_cipher_setiv(cipher->handle, nonce, sizeof nonce) == 0 &&
           gcry_cipher_final(cipher->handle) == 0;
}

bool cipher_encrypt(struct cipher *cipher, const void *clear, size_t bytes, void *record)
{
    return begin_record(cipher) &&
           gcry_cipher_encrypt(cipher->handle, record, bytes, clear, bytes) == 0 &&
           gcry_cipher_gettag(cipher->handle, (char *)record + bytes, sizeof(struct tag)) == 0;
}

bool cipher_decrypt(struct cipher *cipher, void *text, size_t bytes, const struct tag *tag)
{
    return begin_record(cipher) && gcry_cipher_decrypt(cipher->handle, text, bytes, NULL, 0) == 0 &&
           gcry_cipher_checktag(cipher->handle, tag, sizeof *tag) == 0;
}
