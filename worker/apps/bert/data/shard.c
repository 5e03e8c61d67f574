#include "worker/apps/bert/data/shard.h"

#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>
#include <xxhash.h>

#define FAIL_DAMAGED(error, shard, what)                                                         \
    FAIL((error), STATUS_ARGUMENT, "%s is damaged: %s; copy or prepare it again", (shard)->path, \
         (what))

enum {
    MOST_BLOCK_BYTES = SHARD_BLOCK_TOKENS / 8 * SHARD_MAX_TOKEN_BITS,
    BLOCKS_PER_READ = 8,
};

uint64_t shard_header_checksum(const struct shard_header *header)
{
    return XXH3_64bits(header, offsetof(struct shard_header, checksum));
}

void shard_name(char name[SHARD_NAME_SIZE], size_t index)
{
    snprintf(name, SHARD_NAME_SIZE, "shard-%05zu.bin", index);
}

static enum status read_at(const struct shard *shard, uint64_t offset, void *bytes, size_t size,
                           struct error *error)
{
    for (size_t done = 0; done < size;) {
        ssize_t got = pread(shard->file, (char *)bytes + done, size - done, (off_t)(offset + done));
        if (got < 0)
            return FAIL_ERRNO(error, "cannot read %s", shard->path);
        if (got == 0)
            return FAIL_DAMAGED(error, shard, "it ends early");
        done += (size_t)got;
    }
    return STATUS_OK;
}

static enum status check_header(const struct shard *shard, struct error *error)
{
    const struct shard_header *header = shard->header;
    if (memcmp(header->magic, SHARD_MAGIC, sizeof header->magic) != 0)
        return FAIL_DAMAGED(error, shard, "it does not start as a shard does");
    if (header->version > SHARD_VERSION)
        return FAIL(error, STATUS_UNSUPPORTED,
                    "%s has format version %" PRIu32 ", and this gradsum reads up to %d",
                    shard->path, header->version, SHARD_VERSION);
    if (header->checksum != shard_header_checksum(header))
        return FAIL_DAMAGED(error, shard, "its header fails its checksum");
    if (header->token_bits < 2 || header->token_bits > SHARD_MAX_TOKEN_BITS ||
        header->token_count > UINT32_MAX || header->document_count == 0 ||
        header->document_count > header->token_count)
        return FAIL_DAMAGED(error, shard, "its header holds impossible sizes");
    return STATUS_OK;
}

static bool documents_cover_tokens(const struct shard *shard)
{
    uint32_t end = 0;
    for (size_t i = 0; i < shard->header->document_count; i++) {
        if (shard->document_ends[i] <= end)
            return false;
        end = shard->document_ends[i];
    }
    return end == shard->header->token_count;
}

static enum status read_tables(struct shard *shard, struct error *error)
{
    const struct shard_header *header = shard->header;
    size_t block_count = divide_up(header->token_count, SHARD_BLOCK_TOKENS);
    size_t tables = sizeof *header + block_count * shard_block_bytes(header);
    size_t block_table_bytes = block_count * sizeof(uint64_t);
    size_t document_table_bytes = header->document_count * sizeof(uint32_t);
    if (shard->file_size != tables + block_table_bytes + document_table_bytes)
        return FAIL_DAMAGED(error, shard, "its length is not the one in its header");

    shard->block_checksums = malloc(block_table_bytes);
    shard->document_ends = malloc(document_table_bytes);
    if (!shard->block_checksums || !shard->document_ends)
        return FAIL_MEMORY(error, "a shard's tables");
    TRY(read_at(shard, tables, shard->block_checksums, block_table_bytes, error));
    TRY(read_at(shard, tables + block_table_bytes, shard->document_ends, document_table_bytes,
                error));
    if (XXH3_64bits(shard->block_checksums, block_table_bytes) != header->block_table_checksum ||
        XXH3_64bits(shard->document_ends, document_table_bytes) != header->document_table_checksum)
        return FAIL_DAMAGED(error, shard, "its tables fail their checksums");
    if (!documents_cover_tokens(shard))
        return FAIL_DAMAGED(error, shard, "its documents are out of order");
    return STATUS_OK;
}

enum status shard_open(struct shard *shard, const char *path, struct error *error)
{
    *shard = (struct shard){
        .path = strdup(path),
        .file = -1,
        .header = calloc(1, sizeof *shard->header),
    };
    if (!shard->path || !shard->header)
        return FAIL_MEMORY(error, "a shard");
    struct stat facts;
    shard->file = open(path, O_RDONLY | O_CLOEXEC);
    if (shard->file < 0 || fstat(shard->file, &facts) != 0)
        return FAIL_ERRNO(error, "cannot open %s", path);
    shard->file_size = (size_t)facts.st_size;
    TRY(read_at(shard, 0, shard->header, sizeof *shard->header, error));
    TRY(check_header(shard, error));
    return read_tables(shard, error);
}

void shard_close(struct shard *shard)
{
    if (shard->path && shard->file >= 0)
        close(shard->file);
    free(shard->document_ends);
    free(shard->block_checksums);
    free(shard->header);
    free(shard->path);
}

/* The header's checksum covers the whole shard, so an identical copy passes. */
static bool is_same_shard(const struct shard *shard, int file)
{
    struct shard_header header;
    struct stat facts;
    return fstat(file, &facts) == 0 && (size_t)facts.st_size == shard->file_size &&
           read(file, &header, sizeof header) == sizeof header &&
           memcmp(&header, shard->header, sizeof header) == 0;
}

enum status shard_check_path(const struct shard *shard, struct error *error)
{
    int file = open(shard->path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (file < 0)
        return FAIL_ERRNO(error, "the corpus has changed while in use: cannot open %s",
                          shard->path);
    bool is_same = is_same_shard(shard, file);
    close(file);
    if (is_same)
        return STATUS_OK;
    return FAIL(error, STATUS_MISMATCH,
                "the corpus has changed while in use: %s is no longer the same; put it back",
                shard->path);
}

static enum status read_blocks(const struct shard *shard, size_t first, size_t count,
                               uint8_t *blocks, struct error *error)
{
    size_t bytes = shard_block_bytes(shard->header);
    enum status status =
        read_at(shard, sizeof *shard->header + first * bytes, blocks, count * bytes, error);
    for (size_t i = 0; !status && i < count; i++) {
        if (XXH3_64bits(blocks + i * bytes, bytes) != shard->block_checksums[first + i])
            status = FAIL_DAMAGED(error, shard, "a block of tokens fails its checksum");
    }
    if (status)
        TRY(shard_check_path(shard, error)); /* that would be the better explanation */
    return status;
}

enum status shard_check(const struct shard *shard, struct span span, struct error *error)
{
    uint8_t blocks[BLOCKS_PER_READ * MOST_BLOCK_BYTES];
    size_t end = divide_up((uint64_t)span.start + span.length, SHARD_BLOCK_TOKENS);
    for (size_t first = span.start / SHARD_BLOCK_TOKENS; first < end; first += BLOCKS_PER_READ)
        TRY(read_blocks(shard, first, min_u64(end - first, BLOCKS_PER_READ), blocks, error));
    return STATUS_OK;
}

enum status shard_read(const struct shard *shard, struct span span, uint32_t *tokens,
                       struct error *error)
{
    uint32_t bits = shard->header->token_bits, mask = (UINT32_C(1) << bits) - 1;
    uint8_t block[MOST_BLOCK_BYTES + sizeof(uint32_t)] = {0}; /* the last load goes past its end */
    for (uint32_t i = 0; i < span.length; i++) {
        uint32_t position = span.start + i, bit = position % SHARD_BLOCK_TOKENS * bits, window;
        if (i == 0 || bit == 0)
            TRY(read_blocks(shard, position / SHARD_BLOCK_TOKENS, 1, block, error));
        memcpy(&window, block + bit / 8, sizeof window);
        tokens[i] = window >> bit % 8 & mask;
    }
    return STATUS_OK;
}

struct span shard_document_around(const struct shard *shard, uint32_t position)
{
    uint32_t low = 0, high = (uint32_t)shard->header->document_count - 1;
    while (low < high) {
        uint32_t middle = low + (high - low) / 2;
        if (shard->document_ends[middle] <= position)
            low = middle + 1;
        else
            high = middle;
    }
    return shard_document(shard, low);
}
