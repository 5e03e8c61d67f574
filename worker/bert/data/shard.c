#include "worker/bert/data/shard.h"

#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>
#include <xxhash.h>

#define FAIL_DAMAGED(error, shard, what)                                                         \
    FAIL((error), STATUS_ARGUMENT, "%s is damaged: %s; copy or prepare it again", (shard)->path, \
         (what))

uint64_t shard_header_checksum(const struct shard_header *header)
{
    return XXH3_64bits(header, offsetof(struct shard_header, checksum));
}

void shard_name(char name[SHARD_NAME_SIZE], size_t index)
{
    snprintf(name, SHARD_NAME_SIZE, "shard-%05zu.bin", index);
}

static enum status map_file(struct shard *shard, int fd, struct error *error)
{
    struct stat facts;
    if (fstat(fd, &facts) != 0)
        return FAIL_ERRNO(error, "cannot read %s", shard->path);
    if ((size_t)facts.st_size < sizeof(struct shard_header))
        return FAIL_DAMAGED(error, shard, "it is shorter than its header");
    void *mapping = mmap(NULL, (size_t)facts.st_size, PROT_READ, MAP_SHARED, fd, 0);
    if (mapping == MAP_FAILED)
        return FAIL_ERRNO(error, "cannot map %s", shard->path);
    shard->header = mapping;
    shard->file_size = (size_t)facts.st_size;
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

static enum status find_tables(struct shard *shard, struct error *error)
{
    const struct shard_header *header = shard->header;
    size_t block_count = divide_up(header->token_count, SHARD_BLOCK_TOKENS);
    size_t token_bytes = block_count * shard_block_bytes(header);
    size_t block_table_bytes = block_count * sizeof(uint64_t);
    size_t document_table_bytes = header->document_count * sizeof(uint32_t);
    if (shard->file_size != sizeof *header + token_bytes + block_table_bytes + document_table_bytes)
        return FAIL_DAMAGED(error, shard, "its length is not the one in its header");

    shard->blocks = (const uint8_t *)(header + 1);
    shard->block_checksums = (const uint64_t *)(shard->blocks + token_bytes);
    shard->document_ends = (const uint32_t *)(shard->block_checksums + block_count);
    if (XXH3_64bits(shard->block_checksums, block_table_bytes) != header->block_table_checksum ||
        XXH3_64bits(shard->document_ends, document_table_bytes) != header->document_table_checksum)
        return FAIL_DAMAGED(error, shard, "its tables fail their checksums");
    if (!documents_cover_tokens(shard))
        return FAIL_DAMAGED(error, shard, "its documents are out of order");
    return STATUS_OK;
}

enum status shard_open(struct shard *shard, const char *path, struct error *error)
{
    *shard = (struct shard){.path = strdup(path)};
    if (!shard->path)
        return FAIL_MEMORY(error, "a shard");
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return FAIL_ERRNO(error, "cannot open %s", path);
    enum status status = map_file(shard, fd, error);
    close(fd);
    TRY(status);
    TRY(check_header(shard, error));
    return find_tables(shard, error);
}

void shard_close(struct shard *shard)
{
    if (shard->header)
        munmap((void *)shard->header, shard->file_size);
    free(shard->path);
}

enum status shard_check(const struct shard *shard, struct span span, struct error *error)
{
    size_t bytes = shard_block_bytes(shard->header);
    size_t last = (span.start + span.length - 1) / SHARD_BLOCK_TOKENS;
    for (size_t block = span.start / SHARD_BLOCK_TOKENS; block <= last; block++) {
        if (XXH3_64bits(shard->blocks + block * bytes, bytes) != shard->block_checksums[block])
            return FAIL_DAMAGED(error, shard, "a block of tokens fails its checksum");
    }
    return STATUS_OK;
}

enum status shard_read(const struct shard *shard, struct span span, uint32_t *tokens,
                       struct error *error)
{
    TRY(shard_check(shard, span, error));
    uint32_t bits = shard->header->token_bits, mask = (UINT32_C(1) << bits) - 1;
    uint64_t bit = (uint64_t)span.start * bits;
    /* The tables follow the last block, so the load never leaves the file. */
    for (uint32_t i = 0; i < span.length; i++, bit += bits) {
        uint32_t window;
        memcpy(&window, shard->blocks + bit / 8, sizeof window);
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
