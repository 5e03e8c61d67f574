#include "worker/apps/bert/data/prepare/output/writer.h"

#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

#include "worker/apps/bert/text/array.h"

/* This bounds the table of documents, which stays in memory until its shard ends. */
enum {
    SHARD_DOCUMENTS = 1 << 22
};

void writer_init(struct writer *writer, const char *folder, const struct vocabulary *vocabulary,
                 uint64_t shard_tokens)
{
    *writer = (struct writer){
        .folder = folder,
        .shard_tokens = shard_tokens,
        .header = {.magic = SHARD_MAGIC,
                   .version = SHARD_VERSION,
                   .vocabulary_digest = vocabulary_digest(vocabulary)},
    };
    while (token_make(vocabulary->size - 1, true) >> writer->header.token_bits)
        writer->header.token_bits++;
}

void writer_free(struct writer *writer)
{
    struct error ignored;
    new_file_close(&writer->file, STATUS_ABORTED, &ignored);
    free(writer->finished);
    free(writer->block_checksums);
    free(writer->document_ends);
}

/* The header holds its place until the shard ends. */
static enum status start_file(struct writer *writer, struct error *error)
{
    char name[SHARD_NAME_SIZE];
    shard_name(name, writer->finished_count);
    TRY(new_file_open(&writer->file, writer->folder, name, error));
    return new_file_write(&writer->file, &writer->header, sizeof writer->header, error);
}

static void pack(const uint32_t *tokens, uint32_t bits, uint32_t *packed)
{
    uint64_t pending = 0;
    uint32_t pending_bits = 0;
    for (size_t i = 0; i < SHARD_BLOCK_TOKENS; i++) {
        pending |= (uint64_t)tokens[i] << pending_bits;
        pending_bits += bits;
        if (pending_bits >= 32) {
            *packed++ = (uint32_t)pending;
            pending >>= 32;
            pending_bits -= 32;
        }
    }
}

static size_t block_count(const struct writer *writer)
{
    return divide_up(writer->header.token_count, SHARD_BLOCK_TOKENS);
}

static enum status write_block(struct writer *writer, struct error *error)
{
    if (!writer->file.stream)
        TRY(start_file(writer, error));
    if (!ARRAY_RESERVE(writer->block_checksums, writer->checksum_capacity, block_count(writer)))
        return FAIL_MEMORY(error, "a shard's checksums");

    uint32_t packed[SHARD_BLOCK_TOKENS];
    size_t bytes = shard_block_bytes(&writer->header);
    pack(writer->block, writer->header.token_bits, packed);
    memset(writer->block, 0, sizeof writer->block);
    writer->block_checksums[block_count(writer) - 1] = XXH3_64bits(packed, bytes);
    return new_file_write(&writer->file, packed, bytes, error);
}

static enum status write_table(struct writer *writer, const void *table, size_t bytes,
                               uint64_t *checksum, struct error *error)
{
    *checksum = XXH3_64bits(table, bytes);
    return new_file_write(&writer->file, table, bytes, error);
}

static enum status end_shard(struct writer *writer, struct error *error)
{
    struct shard_header *header = &writer->header;
    if (header->token_count % SHARD_BLOCK_TOKENS != 0)
        TRY(write_block(writer, error));
    TRY(write_table(writer, writer->block_checksums, block_count(writer) * sizeof(uint64_t),
                    &header->block_table_checksum, error));
    TRY(write_table(writer, writer->document_ends, header->document_count * sizeof(uint32_t),
                    &header->document_table_checksum, error));
    header->checksum = shard_header_checksum(header);
    if (fseek(writer->file.stream, 0, SEEK_SET) != 0)
        return FAIL_ERRNO(error, "cannot write %s", writer->file.path);
    TRY(new_file_write(&writer->file, header, sizeof *header, error));
    TRY(new_file_close(&writer->file, STATUS_OK, error));

    if (!ARRAY_RESERVE(writer->finished, writer->finished_capacity, writer->finished_count + 1))
        return FAIL_MEMORY(error, "the list of shards");
    writer->finished[writer->finished_count++] = *header;
    header->token_count = header->document_count = 0;
    return STATUS_OK;
}

enum status writer_add(struct writer *writer, const uint32_t *tokens, size_t count,
                       struct error *error)
{
    struct shard_header *header = &writer->header;
    for (size_t taken; count > 0; tokens += taken, count -= taken) {
        if (header->token_count == 2 * writer->shard_tokens)
            TRY(writer_finish(writer, error));
        size_t filled = header->token_count % SHARD_BLOCK_TOKENS;
        taken = min_u64(min_u64(count, SHARD_BLOCK_TOKENS - filled),
                        2 * writer->shard_tokens - header->token_count);
        memcpy(writer->block + filled, tokens, taken * sizeof *tokens);
        /* The rest of a document that was cut starts a sentence too. */
        if (header->token_count == 0)
            writer->block[0] = token_make(token_id(tokens[0]), true);
        header->token_count += taken;
        if (filled + taken == SHARD_BLOCK_TOKENS)
            TRY(write_block(writer, error));
    }
    return STATUS_OK;
}

enum status writer_end_document(struct writer *writer, struct error *error)
{
    struct shard_header *header = &writer->header;
    size_t count = header->document_count;
    if (header->token_count == (count > 0 ? writer->document_ends[count - 1] : 0))
        return STATUS_OK;
    if (!ARRAY_RESERVE(writer->document_ends, writer->document_capacity, count + 1))
        return FAIL_MEMORY(error, "a shard's documents");
    writer->document_ends[header->document_count++] = (uint32_t)header->token_count;
    bool full =
        header->token_count >= writer->shard_tokens || header->document_count == SHARD_DOCUMENTS;
    return full ? end_shard(writer, error) : STATUS_OK;
}

enum status writer_finish(struct writer *writer, struct error *error)
{
    TRY(writer_end_document(writer, error));
    return writer->header.token_count > 0 ? end_shard(writer, error) : STATUS_OK;
}
