/* A prepared corpus, from opening it to its samples: a byte of flags, then corpus.json, the
 * vocabulary and a shard. The shard is its header, its documents' ends and then its tokens, which
 * are put in the stored order and given their checksums. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

#include "tests/fuzz/rig/fuzz.h"
#include "worker/apps/bert/data/sampler.h"

enum {
    LEAVES_SHARD_ALONE = 1,
    WHOLE_WORDS = 2,
    SINGLE_SEGMENT = 4,

    MOST_BLOCKS = 2,
    MOST_DOCUMENTS = 256,
    SAMPLES = 4,
};

static uint64_t digest_vocabulary(const char *path)
{
    struct vocabulary vocabulary;
    struct error error;
    bool is_read = accepted(vocabulary_read(&vocabulary, path, &error), &error);
    if (is_read)
        accepted(corpus_read_settings(scratch_folder(), &vocabulary, &error), &error);
    uint64_t digest = is_read ? vocabulary_digest(&vocabulary) : 0;
    vocabulary_free(&vocabulary);
    return digest;
}

/* Returns the checksum of its header. */
static uint64_t write_shard(const char *name, struct input input, uint64_t vocabulary_digest)
{
    struct shard_header header;
    take_into(&input, &header, sizeof header);
    size_t blocks = min_u64(divide_up(header.token_count, SHARD_BLOCK_TOKENS), MOST_BLOCKS);
    size_t block_bytes = min_u64(shard_block_bytes(&header), 8 * KIB);
    size_t table_bytes = blocks * sizeof(uint64_t);
    size_t end_bytes = min_u64(header.document_count, MOST_DOCUMENTS) * sizeof(uint32_t);
    size_t size = sizeof header + blocks * block_bytes + table_bytes + end_bytes;
    uint8_t *file = calloc(size, 1);
    REQUIRE(file);

    uint8_t *tokens = file + sizeof header, *table = tokens + blocks * block_bytes;
    take_into(&input, table + table_bytes, end_bytes);
    take_into(&input, tokens, blocks * block_bytes);
    for (size_t i = 0; i < blocks; i++)
        ((uint64_t *)table)[i] = XXH3_64bits(tokens + i * block_bytes, block_bytes);
    header.vocabulary_digest ^= vocabulary_digest;
    header.block_table_checksum ^= XXH3_64bits(table, table_bytes);
    header.document_table_checksum ^= XXH3_64bits(table + table_bytes, end_bytes);
    header.checksum ^= shard_header_checksum(&header);
    memcpy(file, &header, sizeof header);
    scratch_write(name, (struct input){file, size});
    free(file);
    return header.checksum;
}

/* A blank is as long as the digits. */
static void fill_blanks(char *text, const char *blank, uint64_t value)
{
    char digits[17];
    snprintf(digits, sizeof digits, "%016" PRIx64, value);
    while ((text = strstr(text, blank)))
        memcpy(text, digits, sizeof digits - 1);
}

static void write_corpus(struct input input, uint8_t flags)
{
    struct input manifest = take_part(&input);
    scratch_write(CORPUS_MANIFEST, manifest);
    uint64_t digest = digest_vocabulary(scratch_write(CORPUS_VOCABULARY, take_part(&input)));
    char *text = copy_of(manifest);
    fill_blanks(text, "<--vocabulary-->", digest);
    for (size_t i = 0; i < 2 && input.size > 0; i++) {
        char name[SHARD_NAME_SIZE];
        shard_name(name, i);
        if (flags & LEAVES_SHARD_ALONE)
            scratch_write(name, take_part(&input));
        else
            fill_blanks(text, i ? "<-second shard->" : "<--first shard->",
                        write_shard(name, take_part(&input), digest));
    }
    scratch_write(CORPUS_MANIFEST, (struct input){(const uint8_t *)text, manifest.size});
    free(text);
}

static enum status draw(const struct sampler *sampler, struct error *error)
{
    const struct corpus *corpus = sampler->passages.corpus;
    const struct sample_range range = {sampler->settings.seed, SAMPLES};
    const struct bert_limits limits = sampler_limits(sampler, SAMPLES);
    const struct bert_config config = bert_config_of_size(BERT_TINY, (int)corpus->vocabulary.size);
    struct bert_batch batch;
    REQUIRE(bert_batch_init(&batch, &limits, error) == STATUS_OK);
    enum status status = sampler_fill(sampler, range, &batch, error);
    if (status == STATUS_OK) {
        REQUIRE((uint64_t)batch.masked_count <= sampler_count_masks(sampler, range));
        REQUIRE(bert_batch_check(&batch, &config, &limits, error) == STATUS_OK);
    }
    bert_batch_free(&batch);
    return status;
}

static enum status sample(struct corpus *corpus, struct sampler *sampler, uint8_t flags,
                          struct error *error)
{
    const struct sampler_settings settings = {SAMPLE_MIN_LENGTH + flags / 8, flags,
                                              flags & WHOLE_WORDS, flags & SINGLE_SEGMENT};
    TRY(corpus_open(corpus, scratch_folder(), error));
    TRY(sampler_init(sampler, corpus, settings, error));
    return draw(sampler, error);
}

bool fuzz(struct input input)
{
    uint8_t flags = take_byte(&input);
    write_corpus(input, flags);
    struct corpus corpus;
    struct sampler sampler = {0};
    struct error error;
    enum status status = sample(&corpus, &sampler, flags, &error);
    sampler_free(&sampler);
    corpus_close(&corpus);
    return accepted(status, &error);
}
