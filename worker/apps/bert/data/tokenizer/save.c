/* Saves a tokenizer so that AutoTokenizer gives the same ids. */
#include <string.h>

#include "worker/apps/bert/data/json_file.h"
#include "worker/apps/bert/data/tokenizer/pipeline.h"
#include "worker/apps/bert/data/tokenizer/sources.h"
#include "worker/apps/bert/data/tokenizer/tokenizer.h"

/* Naming a token adds it, so only those that are added already are named. */
static int name_token(json_t *settings, const struct added_token *token)
{
    for (enum special special = 0; special < SPECIAL_COUNT; special++)
        if (strcmp(token->content, special_tokens[special]) == 0)
            return json_object_set_new(settings, special_keys[special],
                                       json_string(token->content));
    json_t *others = json_object_get(settings, "additional_special_tokens");
    return token->special ? json_array_append_new(others, json_string(token->content)) : 0;
}

/* BertTokenizer always cleans the text, and always has its five special tokens. */
static bool suits_berts_class(const struct vocabulary *vocabulary)
{
    size_t count = 0;
    for (size_t i = 0; i < vocabulary->added.count; i++)
        count += added_is_berts(&vocabulary->added.tokens[i]);
    return count == SPECIAL_COUNT && !vocabulary->normalizer.keeps_controls;
}

static json_t *describe_further_settings(const struct vocabulary *vocabulary)
{
    const struct normalizer *normalizer = &vocabulary->normalizer;
    /* clang-format off */
    json_t *settings = json_pack("{ss sb sb s[sss] s[]}",
        "tokenizer_class", suits_berts_class(vocabulary) ? "BertTokenizer" : "PreTrainedTokenizerFast",
        "strip_accents", !normalizer->keeps_accents,
        "tokenize_chinese_chars", !normalizer->joins_chinese,
        "model_input_names", "input_ids", "token_type_ids", "attention_mask",
        "additional_special_tokens");
    /* clang-format on */
    for (size_t i = 0; i < vocabulary->added.count; i++) {
        if (name_token(settings, &vocabulary->added.tokens[i]) != 0) {
            json_decref(settings);
            return NULL;
        }
    }
    return settings;
}

enum status tokenizer_save(const char *folder, const struct vocabulary *vocabulary, int max_length,
                           struct error *error)
{
    bool plain = vocabulary_is_plain(vocabulary);
    if (!plain)
        TRY(file_save_json(folder, PIPELINE_FILE, pipeline_describe(vocabulary), error));
    json_t *settings = json_pack("{ss sb si}", "tokenizer_class", "BertTokenizer", "do_lower_case",
                                 !vocabulary->normalizer.cased, "model_max_length", max_length);
    if (!plain && json_object_update_new(settings, describe_further_settings(vocabulary)) != 0) {
        json_decref(settings);
        return FAIL_MEMORY(error, SETTINGS_FILE);
    }
    return file_save_json(folder, SETTINGS_FILE, settings, error);
}
