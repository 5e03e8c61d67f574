/* Writes a stream of documents as numbered shards in a folder. A writer is for one thread at a
 * time. */
#pragma once

#include "common/base/files.h"
#include "worker/apps/bert/data/shard.h"
#include "worker/apps/bert/text/vocabulary.h"

enum {
    WRITER_SHARD_TOKENS = 1 << 28
};

struct writer {
    const char *folder;
    uint64_t shard_tokens;

    struct shard_header *finished;
    size_t finished_count, finished_capacity;

    struct new_file file;
    struct shard_header header; /* of the open shard */
    uint64_t *block_checksums;
    uint32_t *document_ends;
    size_t checksum_capacity, document_capacity;
    uint32_t block[SHARD_BLOCK_TOKENS];
};

/* A shard ends with the document that takes it past `shard_tokens`. A document that would take it
 * past twice as many is cut in two. */
void writer_init(struct writer *writer, const char *folder, const struct vocabulary *vocabulary,
                 uint64_t shard_tokens);

/* Removes an unfinished shard. */
void writer_free(struct writer *writer);

/* Adds to the open document. The tokens are from token_make(). */
enum status writer_add(struct writer *writer, const uint32_t *tokens, size_t count,
                       struct error *error);

/* Does nothing if the document is empty. */
enum status writer_end_document(struct writer *writer, struct error *error);

/* Ends the open document and shard, if there are any. */
enum status writer_finish(struct writer *writer, struct error *error);
