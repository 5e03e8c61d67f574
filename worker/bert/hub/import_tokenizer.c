/* Whether a model's folder turns text into the ids that a corpus holds. */
#include <inttypes.h>
#include <string.h>
#include <unistd.h>

#include "common/base/files.h"
#include "common/base/log.h"
#include "worker/bert/hub/document.h"
#include "worker/bert/hub/folder.h"
#include "worker/bert/hub/import.h"

/* Transformers 5 saves this in place of the plain vocabulary. */
#define FAST_TOKENIZER_FILE "tokenizer.json"

/* The id of the first token that differs. Both texts are in the clean form. */
static uint32_t first_difference(const struct vocabulary *a, const struct vocabulary *b)
{
    uint32_t id = 0;
    for (size_t i = 0; i < min_u64(a->text_length, b->text_length) && a->text[i] == b->text[i]; i++)
        id += a->text[i] == '\n';
    return id;
}

static enum status compare(const struct vocabulary *theirs, const char *path,
                           const struct corpus *corpus, struct error *error)
{
    const struct vocabulary *ours = &corpus->vocabulary;
    uint32_t id = first_difference(theirs, ours);
    if (id == theirs->size && id == ours->size)
        return STATUS_OK;
    return FAIL(error, STATUS_MISMATCH,
                "%s (%" PRIu32 " tokens) and the vocabulary of %s (%" PRIu32
                " tokens) differ from id %" PRIu32
                " on; prepare the text with --vocab and the model's " CORPUS_VOCABULARY,
                path, theirs->size, corpus->folder, ours->size, id);
}

static enum status check_plain_vocabulary(const char *path, const struct corpus *corpus,
                                          struct error *error)
{
    struct vocabulary theirs;
    enum status status = vocabulary_read(&theirs, path, error);
    if (!status)
        status = compare(&theirs, path, corpus, error);
    vocabulary_free(&theirs);
    return status;
}

static bool has_token(const struct vocabulary *vocabulary, json_int_t id, const char *token)
{
    if (id < 0 || id >= vocabulary->size)
        return false;
    size_t length = vocabulary->starts[id + 1] - vocabulary->starts[id] - 1;
    return length == strlen(token) &&
           memcmp(vocabulary->text + vocabulary->starts[id], token, length) == 0;
}

/* A repeated token is listed once, so the ids may have gaps. */
static enum status compare_ids(json_t *ids, const char *path, const struct corpus *corpus,
                               struct error *error)
{
    const char *token;
    json_t *id;
    uint64_t size = 0;
    json_object_foreach (ids, token, id) {
        if (!has_token(&corpus->vocabulary, json_integer_value(id), token))
            return FAIL(error, STATUS_MISMATCH,
                        "%s gives '%.80s' the id %lld, but %s does not; prepare the text with the "
                        "model's vocabulary",
                        path, token, json_integer_value(id), corpus->folder);
        size = max_u64(size, (uint64_t)json_integer_value(id) + 1);
    }
    if (size != corpus->vocabulary.size)
        return FAIL(error, STATUS_MISMATCH,
                    "%s has %" PRIu64 " WordPiece tokens, but %s has %" PRIu32, path, size,
                    corpus->folder, corpus->vocabulary.size);
    return STATUS_OK;
}

static enum status check_fast_vocabulary(const char *path, const struct corpus *corpus,
                                         struct error *error)
{
    json_error_t problem;
    json_t *root = json_load_file(path, 0, &problem);
    if (!root)
        return FAIL(error, STATUS_ARGUMENT, "%s, line %d: %s", path, problem.line, problem.text);
    json_t *ids = json_object_get(json_object_get(root, "model"), "vocab");
    enum status status = compare_ids(ids, path, corpus, error);
    json_decref(root);
    return status;
}

static enum status check_vocabulary(const char *folder, const struct corpus *corpus,
                                    struct error *error)
{
    char path[PATH_MAX];
    TRY(path_join(path, folder, CORPUS_VOCABULARY, error));
    if (access(path, F_OK) == 0)
        return check_plain_vocabulary(path, corpus, error);
    TRY(path_join(path, folder, FAST_TOKENIZER_FILE, error));
    if (access(path, F_OK) == 0)
        return check_fast_vocabulary(path, corpus, error);
    return FAIL(error, STATUS_ARGUMENT,
                "%s has no " CORPUS_VOCABULARY " or " FAST_TOKENIZER_FILE
                " to compare with the corpus's; add the one that the model was trained with",
                folder);
}

static enum status check_settings(const struct document *settings, const struct corpus *corpus,
                                  struct error *error)
{
    const json_t *lower = json_object_get(settings->root, "do_lower_case");
    if (lower && !json_is_boolean(lower))
        return document_refuse(settings, "do_lower_case", "must be true or false", error);
    bool cased = json_is_false(lower);
    if (cased != corpus->cased) {
        error_set(error, STATUS_MISMATCH,
                  "the model is %s, but %s is not; prepare the text %s --cased",
                  cased ? "cased" : "uncased", corpus->folder, cased ? "with" : "without");
        return document_blame(settings, "do_lower_case", error);
    }
    const json_t *strip = json_object_get(settings->root, "strip_accents");
    if (json_is_boolean(strip) && json_is_true(strip) == cased)
        log_warning("warning: %s %s accents, but %s was prepared the other way", settings->path,
                    cased ? "strips" : "keeps", corpus->folder);
    if (json_is_false(json_object_get(settings->root, "tokenize_chinese_chars")))
        log_warning("warning: %s keeps Chinese characters together, but in %s each is a word",
                    settings->path, corpus->folder);
    return STATUS_OK;
}

enum status import_check_tokenizer(const char *folder, const struct corpus *corpus,
                                   struct error *error)
{
    TRY(check_vocabulary(folder, corpus, error));
    char path[PATH_MAX];
    TRY(path_join(path, folder, TOKENIZER_FILE, error));
    if (access(path, F_OK) != 0) {
        log_warning("note: without %s, the model is taken to be %s, as the corpus is", path,
                    corpus->cased ? "cased" : "uncased");
        return STATUS_OK;
    }
    struct document settings;
    enum status status = document_read(&settings, path, error);
    if (!status)
        status = check_settings(&settings, corpus, error);
    document_free(&settings);
    return status;
}
