/* A shard: a file of whole documents as packed token ids. docs/reference/formats.md gives the
 * format. Its header and tables are kept in memory, and every read of tokens is checked against
 * them, so whatever happens to the file, an open shard gives the same tokens or an error. Any
 * thread may read it. */
#pragma once

#include <stdbool.h>

#include "common/base/status.h"

#define SHARD_MAGIC "GSUMTOKS"

enum {
    SHARD_VERSION = 1,
    SHARD_BLOCK_TOKENS = 2048,
    SHARD_MAX_TOKEN_BITS = 25,
    SHARD_NAME_SIZE = 32,
};

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "shards are little-endian");

struct shard_header {
    char magic[8];
    uint32_t version;
    uint32_t token_bits;
    uint64_t token_count;
    uint64_t document_count;
    uint64_t vocabulary_digest;
    uint64_t block_table_checksum;
    uint64_t document_table_checksum;
    uint64_t checksum; /* of the fields above, and so of the whole shard */
};

_Static_assert(sizeof(struct shard_header) == 64, "the header has no padding");

/* A stored token is its id, and below that a bit that is set if it starts a sentence. */
static inline uint32_t token_make(uint32_t id, bool starts_sentence)
{
    return id << 1 | starts_sentence;
}

static inline uint32_t token_id(uint32_t token)
{
    return token >> 1;
}

static inline bool token_starts_sentence(uint32_t token)
{
    return token & 1;
}

static inline size_t shard_block_bytes(const struct shard_header *header)
{
    return (size_t)SHARD_BLOCK_TOKENS / 8 * header->token_bits;
}

uint64_t shard_header_checksum(const struct shard_header *header);

void shard_name(char name[SHARD_NAME_SIZE], size_t index);

/* Tokens of one shard. */
struct span {
    uint32_t start, length;
};

struct shard {
    char *path;
    int file; /* -1 if it could not be opened */
    size_t file_size;
    struct shard_header *header;
    uint64_t *block_checksums;
    uint32_t *document_ends;
};

/* Checks all but the tokens. Whatever the result, the shard must be closed. */
enum status shard_open(struct shard *shard, const char *path, struct error *error);

/* Also takes a zeroed shard. */
void shard_close(struct shard *shard);

/* Fails if the path no longer leads to this shard. The open file outlives its name. */
enum status shard_check_path(const struct shard *shard, struct error *error);

/* Checks the blocks that hold `span`, which is not empty. */
enum status shard_check(const struct shard *shard, struct span span, struct error *error);

/* Checks and unpacks. */
enum status shard_read(const struct shard *shard, struct span span, uint32_t *tokens,
                       struct error *error);

static inline struct span shard_document(const struct shard *shard, uint32_t document)
{
    uint32_t start = document > 0 ? shard->document_ends[document - 1] : 0;
    return (struct span){start, shard->document_ends[document] - start};
}

/* The document that holds the token at `position`. */
struct span shard_document_around(const struct shard *shard, uint32_t position);
