#include "worker/apps/bert/data/tokenizer/added_json.h"

json_t *added_to_json(const struct added_tokens *added)
{
    json_t *list = json_array();
    for (size_t i = 0; i < added->count; i++) {
        const struct added_token *token = &added->tokens[i];
        json_t *entry =
            json_pack("{si ss sb sb sb sb sb}", "id", (int)token->id, "content", token->content,
                      "single_word", token->single_word, "lstrip", token->lstrip, "rstrip",
                      token->rstrip, "normalized", token->normalized, "special", token->special);
        if (json_array_append_new(list, entry) != 0) {
            json_decref(list);
            return NULL;
        }
    }
    return list;
}

bool id_from_json(const json_t *value, uint32_t *id)
{
    double number = json_number_value(value);
    if (!json_is_number(value) || number < 0 || number >= VOCABULARY_MAX_SIZE)
        return false;
    *id = (uint32_t)number;
    return *id == number;
}

static enum status append_entry(struct added_tokens *added, json_t *entry, struct error *error)
{
    const char *content, *type;
    json_t *number;
    int single_word = false, lstrip = false, rstrip = false, normalized = -1, special = false;
    json_error_t problem;
    if (json_unpack_ex(entry, &problem, JSON_STRICT, "{ss so s?b s?b s?b s?b s?b s?s}", "content",
                       &content, "id", &number, "single_word", &single_word, "lstrip", &lstrip,
                       "rstrip", &rstrip, "normalized", &normalized, "special", &special, "__type",
                       &type) != 0)
        return FAIL(error, STATUS_ARGUMENT, "an added token cannot be read: %s", problem.text);
    struct added_token token = {
        .single_word = single_word,
        .lstrip = lstrip,
        .rstrip = rstrip,
        .normalized = normalized < 0 ? !special : normalized,
        .special = special,
    };
    if (!id_from_json(number, &token.id))
        return FAIL(error, STATUS_ARGUMENT, "the added token '%.80s' has no id", content);
    return added_append(added, content, token, error);
}

enum status added_from_json(struct vocabulary *vocabulary, const json_t *list, struct error *error)
{
    if (!json_is_array(list))
        return FAIL(error, STATUS_ARGUMENT, "the added tokens are not a list");
    struct added_tokens added = {0};
    enum status status = STATUS_OK;
    for (size_t i = 0; !status && i < json_array_size(list); i++)
        status = append_entry(&added, json_array_get(list, i), error);
    if (!status)
        status = vocabulary_set_added(vocabulary, &added, error);
    added_free(&added);
    return status;
}
