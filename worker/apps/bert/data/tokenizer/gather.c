/* Added tokens may be listed in four files, and named as special in two. */
#include <fnmatch.h>
#include <string.h>

#include "worker/apps/bert/data/tokenizer/added_json.h"
#include "worker/apps/bert/data/tokenizer/sources.h"

#define DECODER "added_tokens_decoder"
#define EXTRA "extra_special_tokens"
#define ADDITIONAL "additional_special_tokens" /* its name before Transformers 5 */

const char *const special_keys[SPECIAL_COUNT] = {"pad_token", "unk_token", "cls_token", "sep_token",
                                                 "mask_token"};

struct gathering {
    struct vocabulary *vocabulary;
    const struct sources *sources;
    json_t *tokens; /* entries as in tokenizer.json, by their content */
    json_t *named;  /* the same for special tokens, without ids */
};

/* A token is its content, or an object that has flags too. */
static const char *content_of(const json_t *token)
{
    return json_string_value(json_is_object(token) ? json_object_get(token, "content") : token);
}

/* Puts a copy of the token in `tokens`, in place of any with its content. Takes over `changes`. */
static enum status put(json_t *tokens, const json_t *token, json_t *changes, struct error *error)
{
    const char *content = content_of(token);
    json_t *entry =
        json_is_object(token) ? json_deep_copy(token) : json_pack("{ss?}", "content", content);
    bool failed = json_object_update_new(entry, changes) != 0;
    failed |= json_object_set_new(tokens, content, entry) != 0;
    if (!content)
        return FAIL(error, STATUS_ARGUMENT, "a token is neither text nor an object with a content");
    return failed ? FAIL_MEMORY(error, "the added tokens") : STATUS_OK;
}

/* ---- Special tokens ---- */

/* `value` is a token, or a list or an object of them. */
static enum status name_tokens(struct gathering *g, json_t *value, struct error *error)
{
    if (!value || json_is_null(value))
        return STATUS_OK;
    if (json_is_array(value)) {
        for (size_t i = 0; i < json_array_size(value); i++)
            TRY(name_tokens(g, json_array_get(value, i), error));
    } else if (json_is_object(value) && !content_of(value)) {
        const char *key;
        json_t *inner;
        json_object_foreach (value, key, inner)
            TRY(name_tokens(g, inner, error));
    } else {
        TRY(put(g->named, value, json_pack("{sb}", "special", true), error));
    }
    return STATUS_OK;
}

static enum status name_from_key(struct gathering *g, const struct document *document,
                                 const char *key, struct error *error)
{
    if (name_tokens(g, json_object_get(document->root, key), error) != STATUS_OK)
        return document_blame(document, key, error);
    return STATUS_OK;
}

static enum status check_berts_names(const struct document *document, struct error *error)
{
    for (enum special special = 0; special < SPECIAL_COUNT; special++) {
        const json_t *value = document_get(document, special_keys[special]);
        const char *content = content_of(value);
        if (value && (!content || strcmp(content, special_tokens[special]) != 0))
            return document_refuse(document, special_keys[special],
                                   "the special tokens must be [PAD], [UNK], [CLS], [SEP] and "
                                   "[MASK], each in its usual role",
                                   error);
    }
    return STATUS_OK;
}

/* Keys such as mask_token, unless `later` has them too. */
static enum status name_from_roles(struct gathering *g, const struct document *document,
                                   const struct document *later, struct error *error)
{
    TRY(check_berts_names(document, error));
    const char *key;
    json_t *value;
    json_object_foreach (document->root, key, value)
        if (fnmatch("*_token", key, 0) == 0 && !json_is_boolean(value) &&
            !json_object_get(later->root, key))
            TRY(name_from_key(g, document, key, error));
    return STATUS_OK;
}

static const char *extra_key(const struct document *settings)
{
    return document_get(settings, EXTRA) ? EXTRA : ADDITIONAL;
}

static enum status name_specials(struct gathering *g, const struct document *map,
                                 struct error *error)
{
    const struct document *settings = &g->sources->settings;
    TRY(name_from_roles(g, settings, map, error));
    TRY(name_from_roles(g, map, &(struct document){0}, error));
    TRY(name_from_key(g, settings, extra_key(settings), error));
    TRY(name_from_key(g, settings, "model_specific_special_tokens", error));
    return name_from_key(g, map, EXTRA, error);
}

/* Transformers comes to these after it has read added_tokens.json. */
static enum status name_late_specials(struct gathering *g, const struct document *map,
                                      struct error *error)
{
    const struct document *settings = &g->sources->settings;
    if (!json_is_array(document_get(settings, extra_key(settings))) && !document_get(map, EXTRA))
        TRY(name_from_key(g, map, ADDITIONAL, error));
    for (enum special special = 0; special < SPECIAL_COUNT && !g->sources->as_it_is; special++) {
        if (json_object_get(g->named, special_tokens[special]))
            continue;
        json_t *token = json_string(special_tokens[special]);
        enum status status = put(g->named, token, json_pack("{sb}", "special", true), error);
        json_decref(token);
        TRY(status);
    }
    return STATUS_OK;
}

/* One that is listed keeps its flags. Any other must be a piece. */
static enum status take_named(struct gathering *g, struct error *error)
{
    const struct sources *sources = g->sources;
    const char *content;
    json_t *token;
    json_object_foreach (g->named, content, token) {
        json_t *listed = json_object_get(g->tokens, content);
        uint32_t id = vocabulary_find(g->vocabulary, content, strlen(content));
        if (listed && json_object_get(listed, "normalized"))
            TRY(put(g->tokens, listed, json_pack("{sb}", "special", true), error));
        else if (!listed && id != TRIE_NONE)
            TRY(put(g->tokens, token, json_pack("{sI}", "id", (json_int_t)id), error));
        else if (!listed)
            return FAIL(error, STATUS_ARGUMENT, "%s%s%s: the special token '%.80s' has no id",
                        sources->settings.path, sources->special.root ? " or " : "",
                        sources->special.path, content);
    }
    return STATUS_OK;
}

/* ---- Lists with ids ---- */

static enum status take_pipelines(struct gathering *g, struct error *error)
{
    const struct document *pipeline = &g->sources->pipeline;
    const json_t *list = document_get(pipeline, "added_tokens");
    if (list && !json_is_array(list))
        return document_refuse(pipeline, "added_tokens", "must be a list", error);
    for (size_t i = 0; i < json_array_size(list); i++)
        if (put(g->tokens, json_array_get(list, i), json_object(), error) != STATUS_OK)
            return document_blame(pipeline, "added_tokens", error);
    return STATUS_OK;
}

static enum status take_decoders(struct gathering *g, struct error *error)
{
    const struct document *settings = &g->sources->settings;
    json_t *decoder = document_get(settings, DECODER), *token;
    if (!json_is_object(decoder))
        return document_refuse(settings, DECODER, "must be an object", error);
    const char *id;
    json_object_foreach (decoder, id, token) {
        json_t *number = json_loads(id, JSON_DECODE_ANY, NULL);
        if (put(g->tokens, token, json_pack("{so?}", "id", number), error) != STATUS_OK)
            return document_blame(settings, DECODER, error);
    }
    return STATUS_OK;
}

static enum status take_added_file(struct gathering *g, struct error *error)
{
    const char *content;
    json_t *id;
    json_object_foreach (g->sources->added.root, content, id) {
        bool special = json_object_get(g->named, content);
        json_t *entry = json_pack("{ss sO sb sb}", "content", content, "id", id, "special", special,
                                  "normalized", !special);
        if (json_object_set_new(g->tokens, content, entry) != 0)
            return FAIL_MEMORY(error, "the added tokens");
    }
    return STATUS_OK;
}

/* If the settings list the tokens, the two older files are not read. */
static enum status gather(struct gathering *g, struct error *error)
{
    const struct sources *sources = g->sources;
    bool listed = document_get(&sources->settings, DECODER);
    const struct document *map = listed ? &(struct document){0} : &sources->special;
    TRY(name_specials(g, map, error));
    if (!listed)
        TRY(take_added_file(g, error));
    if (!listed || sources->as_it_is)
        TRY(take_pipelines(g, error));
    if (listed)
        TRY(take_decoders(g, error));
    TRY(name_late_specials(g, map, error));
    return take_named(g, error);
}

static enum status blame_lists(const struct sources *sources, struct error *error)
{
    if (document_get(&sources->settings, DECODER))
        return document_blame(&sources->settings, DECODER, error);
    const struct document *added = &sources->added, *pipeline = &sources->pipeline;
    if (added->root && pipeline->root)
        error_prefix(error, "%s or %s: ", added->path, pipeline->path);
    else
        document_blame(added->root      ? added
                       : pipeline->root ? pipeline
                                        : &sources->settings,
                       "added_tokens", error);
    return error->status;
}

static enum status set_gathered(struct gathering *g, struct error *error)
{
    json_t *list = json_array(), *token;
    const char *content;
    int failed = 0;
    json_object_foreach (g->tokens, content, token)
        failed |= json_array_append(list, token);
    enum status status = failed ? FAIL_MEMORY(error, "the added tokens")
                                : added_from_json(g->vocabulary, list, error);
    json_decref(list);
    return status ? blame_lists(g->sources, error) : STATUS_OK;
}

enum status gather_added_tokens(struct vocabulary *vocabulary, const struct sources *sources,
                                struct error *error)
{
    struct gathering g = {vocabulary, sources, json_object(), json_object()};
    enum status status = gather(&g, error);
    if (!status)
        status = set_gathered(&g, error);
    json_decref(g.tokens);
    json_decref(g.named);
    return status;
}
