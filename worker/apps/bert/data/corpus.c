#include "worker/apps/bert/data/corpus.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include <xxhash.h>

#include "worker/apps/bert/data/json_file.h"
#include "worker/apps/bert/data/tokenizer/added_json.h"

#define FORMAT "gradsum-bert corpus"

enum {
    MANIFEST_VERSION = 2,

    /* So many tokens are checked at once. Checking a huge corpus would hold up every rank for
     * minutes, and each read checks its own blocks in any case. */
    TOKENS_CHECKED_AT_OPEN = 1 << 27,
};

/* JSON's numbers do not hold 64 bits. */
struct hex {
    char text[17];
};

static struct hex hex_of(uint64_t value)
{
    struct hex hex;
    snprintf(hex.text, sizeof hex.text, "%016" PRIx64, value);
    return hex;
}

static json_t *describe_vocabulary(const struct vocabulary *vocabulary)
{
    const struct normalizer *normalizer = &vocabulary->normalizer;
    struct hex digest = hex_of(vocabulary_digest(vocabulary));
    /* clang-format off */
    return json_pack("{si sb sb sb sb so ss}",
        "size", (int)vocabulary->size,
        "cased", normalizer->cased,
        "keeps_accents", normalizer->keeps_accents,
        "joins_chinese", normalizer->joins_chinese,
        "keeps_controls", normalizer->keeps_controls,
        "added_tokens", vocabulary->added.usual ? json_null() : added_to_json(&vocabulary->added),
        "digest", digest.text);
    /* clang-format on */
}

enum status corpus_save(const char *folder, const struct vocabulary *vocabulary, unsigned traits,
                        const struct shard_header *shards, size_t shard_count, struct error *error)
{
    TRY(file_save(folder, CORPUS_VOCABULARY, vocabulary->text, vocabulary->text_length, error));
    json_t *list = json_array();
    for (size_t i = 0; i < shard_count; i++) {
        struct hex checksum = hex_of(shards[i].checksum);
        json_t *entry =
            json_pack("{sI sI ss}", "tokens", (json_int_t)shards[i].token_count, "documents",
                      (json_int_t)shards[i].document_count, "checksum", checksum.text);
        if (json_array_append_new(list, entry) != 0) {
            json_decref(list);
            return FAIL_MEMORY(error, CORPUS_MANIFEST);
        }
    }
    json_t *manifest =
        json_pack("{ss si so si so}", "format", FORMAT, "version", MANIFEST_VERSION, "vocabulary",
                  describe_vocabulary(vocabulary), "traits", (int)traits, "shards", list);
    return file_save_json(folder, CORPUS_MANIFEST, manifest, error);
}

static enum status load_manifest(const char *folder, json_t **manifest, struct error *error)
{
    char path[PATH_MAX];
    TRY(path_join(path, folder, CORPUS_MANIFEST, error));
    if (access(path, R_OK) != 0)
        return FAIL_ERRNO(error,
                          "%s is not a corpus from 'gradsum-bert prepare': cannot open its %s",
                          folder, CORPUS_MANIFEST);
    json_error_t problem;
    *manifest = json_load_file(path, 0, &problem);
    if (!*manifest)
        return FAIL(error, STATUS_ARGUMENT, "%s, line %d: %s", path, problem.line, problem.text);
    const char *format = json_string_value(json_object_get(*manifest, "format"));
    if (!format || strcmp(format, FORMAT) != 0)
        return FAIL(error, STATUS_ARGUMENT, "%s is not from 'gradsum-bert prepare'", path);
    return STATUS_OK;
}

bool corpus_exists(const char *folder)
{
    struct error ignored;
    json_t *manifest = NULL;
    bool exists = load_manifest(folder, &manifest, &ignored) == STATUS_OK;
    json_decref(manifest);
    return exists;
}

static enum status check_version(const char *folder, const json_t *manifest, struct error *error)
{
    json_int_t version = json_integer_value(json_object_get(manifest, "version"));
    if (version < 1 || version > MANIFEST_VERSION)
        return FAIL(error, STATUS_UNSUPPORTED,
                    "%s/%s has format version %lld, and this gradsum reads up to %d", folder,
                    CORPUS_MANIFEST, (long long)version, MANIFEST_VERSION);
    return STATUS_OK;
}

/* Version 1 has only `cased`. */
static enum status unpack_settings(json_t *manifest, struct vocabulary *vocabulary,
                                   struct error *error)
{
    int cased, accents = -1, chinese = false, controls = false;
    json_t *list = json_null();
    json_error_t problem;
    if (json_unpack_ex(manifest, &problem, 0, "{s{sb s?b s?b s?b s?o}}", "vocabulary", "cased",
                       &cased, "keeps_accents", &accents, "joins_chinese", &chinese,
                       "keeps_controls", &controls, "added_tokens", &list) != 0)
        return FAIL(error, STATUS_ARGUMENT, "%s", problem.text);
    vocabulary->normalizer =
        (struct normalizer){cased, accents < 0 ? cased : accents, chinese, controls};
    return json_is_null(list) ? STATUS_OK : added_from_json(vocabulary, list, error);
}

static enum status take_settings(const char *folder, json_t *manifest,
                                 struct vocabulary *vocabulary, struct error *error)
{
    if (unpack_settings(manifest, vocabulary, error) == STATUS_OK)
        return STATUS_OK;
    error_prefix(error, "%s/%s is damaged, or does not go with " CORPUS_VOCABULARY ": ", folder,
                 CORPUS_MANIFEST);
    return error->status;
}

enum status corpus_read_settings(const char *folder, struct vocabulary *vocabulary,
                                 struct error *error)
{
    json_t *manifest = NULL;
    enum status status = load_manifest(folder, &manifest, error);
    if (!status)
        status = check_version(folder, manifest, error);
    if (!status)
        status = take_settings(folder, manifest, vocabulary, error);
    json_decref(manifest);
    return status;
}

static enum status open_vocabulary(struct corpus *corpus, json_t *manifest, const char *digest,
                                   struct error *error)
{
    char path[PATH_MAX];
    TRY(path_join(path, corpus->folder, CORPUS_VOCABULARY, error));
    TRY(vocabulary_read(&corpus->vocabulary, path, error));
    TRY(take_settings(corpus->folder, manifest, &corpus->vocabulary, error));
    corpus->cased = corpus->vocabulary.normalizer.cased;
    corpus->digest = corpus->vocabulary_digest = vocabulary_digest(&corpus->vocabulary);
    struct hex found = hex_of(corpus->vocabulary_digest);
    if (strcmp(found.text, digest) != 0)
        return FAIL(error, STATUS_MISMATCH,
                    "%s is not the vocabulary that this corpus was prepared with; put that one "
                    "back, or prepare the text again with --vocab",
                    path);
    return STATUS_OK;
}

static enum status open_shard(struct corpus *corpus, size_t index, const json_t *entry,
                              struct error *error)
{
    char name[SHARD_NAME_SIZE], path[PATH_MAX];
    shard_name(name, index);
    TRY(path_join(path, corpus->folder, name, error));
    struct shard *shard = &corpus->shards[index];
    TRY(shard_open(shard, path, error));

    const struct shard_header *header = shard->header;
    const char *listed = json_string_value(json_object_get(entry, "checksum"));
    struct hex found = hex_of(header->checksum);
    if (header->vocabulary_digest != corpus->vocabulary_digest)
        return FAIL(error, STATUS_MISMATCH, "%s was prepared with another vocabulary", path);
    if (!listed || strcmp(listed, found.text) != 0)
        return FAIL(error, STATUS_MISMATCH, "%s is not the shard that %s lists", path,
                    CORPUS_MANIFEST);

    if (corpus->token_count < TOKENS_CHECKED_AT_OPEN) {
        uint64_t count = min_u64(header->token_count, TOKENS_CHECKED_AT_OPEN - corpus->token_count);
        TRY(shard_check(shard, (struct span){0, (uint32_t)count}, error));
    }
    corpus->shard_starts[index] = corpus->token_count;
    corpus->token_count += header->token_count;
    corpus->document_count += header->document_count;
    corpus->digest = XXH3_64bits_withSeed(header, sizeof *header, corpus->digest);
    return STATUS_OK;
}

static enum status open_shards(struct corpus *corpus, const json_t *list, struct error *error)
{
    size_t count = json_array_size(list);
    if (count == 0)
        return FAIL(error, STATUS_ARGUMENT, "%s/%s lists no shard", corpus->folder,
                    CORPUS_MANIFEST);
    corpus->shards = calloc(count, sizeof *corpus->shards);
    corpus->shard_starts = calloc(count, sizeof *corpus->shard_starts);
    if (!corpus->shards || !corpus->shard_starts)
        return FAIL_MEMORY(error, "the corpus");
    corpus->shard_count = count;
    for (size_t i = 0; i < count; i++)
        TRY(open_shard(corpus, i, json_array_get(list, i), error));
    return STATUS_OK;
}

static enum status open_listed(struct corpus *corpus, json_t *manifest, struct error *error)
{
    TRY(check_version(corpus->folder, manifest, error));
    int traits = TRAIT_ALL;
    const char *digest;
    json_t *list;
    json_error_t problem;
    if (json_unpack_ex(manifest, &problem, 0, "{s{ss} s?i so}", "vocabulary", "digest", &digest,
                       "traits", &traits, "shards", &list) != 0)
        return FAIL(error, STATUS_ARGUMENT, "%s/%s is damaged: %s", corpus->folder, CORPUS_MANIFEST,
                    problem.text);
    corpus->traits = (unsigned)traits;
    TRY(open_vocabulary(corpus, manifest, digest, error));
    return open_shards(corpus, list, error);
}

enum status corpus_open(struct corpus *corpus, const char *folder, struct error *error)
{
    *corpus = (struct corpus){.folder = folder};
    json_t *manifest = NULL;
    enum status status = load_manifest(folder, &manifest, error);
    if (!status)
        status = open_listed(corpus, manifest, error);
    json_decref(manifest);
    return status;
}

void corpus_close(struct corpus *corpus)
{
    for (size_t i = 0; i < corpus->shard_count; i++)
        shard_close(&corpus->shards[i]);
    free(corpus->shards);
    free(corpus->shard_starts);
    vocabulary_free(&corpus->vocabulary);
    vocabulary_free(&corpus->inherited);
}

size_t corpus_shard_around(const struct corpus *corpus, uint64_t position)
{
    size_t shard = 0;
    while (shard + 1 < corpus->shard_count && corpus->shard_starts[shard + 1] <= position)
        shard++;
    return shard;
}
