#include "worker/apps/bert/text/added/tokens.h"

#include <stdlib.h>
#include <string.h>

#include "worker/apps/bert/text/array.h"

enum status added_append(struct added_tokens *added, const char *content, struct added_token token,
                         struct error *error)
{
    if (!*content || strlen(content) > ADDED_MAX_BYTES || added->count == ADDED_MAX_COUNT)
        return FAIL(error, STATUS_ARGUMENT,
                    "an added token has from 1 to %d bytes, and there are at most %d of them",
                    ADDED_MAX_BYTES, ADDED_MAX_COUNT);
    if (!ARRAY_RESERVE(added->tokens, added->capacity, added->count + 1))
        return FAIL_MEMORY(error, "the added tokens");
    token.content = strdup(content);
    if (!token.content)
        return FAIL_MEMORY(error, "the added tokens");
    added->tokens[added->count++] = token;
    return STATUS_OK;
}

void added_free(struct added_tokens *added)
{
    for (size_t i = 0; i < added->count; i++)
        free(added->tokens[i].content);
    free(added->tokens);
    trie_free(&added->tries[false]);
    trie_free(&added->tries[true]);
}

bool added_is_berts(const struct added_token *token)
{
    for (enum special special = 0; special < SPECIAL_COUNT; special++)
        if (strcmp(token->content, special_tokens[special]) == 0)
            return true;
    return false;
}

unsigned added_flags(const struct added_token *token)
{
    return token->single_word | token->lstrip << 1 | token->rstrip << 2 | token->normalized << 3;
}

/* Hugging Face makes words of Chinese characters by putting spaces around them, in tokens too. */
size_t added_normalise(char *normal, int32_t code, const struct character *character)
{
    size_t padded = character->kind == CHARACTER_ALONE && code >= 0x80 &&
                    character_traits(code) == TRAIT_CHINESE;
    normal[0] = ' ';
    memcpy(normal + padded, character->text, sizeof character->text);
    normal[padded + character->length] = ' ';
    return character->length + 2 * padded;
}

static size_t write_pattern(char *pattern, const struct added_token *token,
                            struct normalizer normalizer)
{
    if (!token->normalized)
        return (size_t)(stpcpy(pattern, token->content) - pattern);
    size_t length = 0;
    for (const char *at = token->content; *at;) {
        int32_t code;
        at += utf8_decode(at, &code);
        struct character character = character_normalise(code, normalizer);
        length += added_normalise(pattern + length, code, &character);
    }
    return length;
}

/* Of two tokens with one pattern, Hugging Face takes either, anew at each loading. */
static enum status check_distinct(const struct added_tokens *added, const struct trie *trie,
                                  const struct trie_strings *patterns, struct error *error)
{
    for (uint32_t i = 0; i < patterns->count; i++) {
        size_t length = patterns->starts[i + 1] - patterns->starts[i] - 1;
        uint32_t found =
            trie_longest(trie, TRIE_ROOT, patterns->text + patterns->starts[i], length).string;
        if (length > 0 && found != i)
            return FAIL(error, STATUS_ARGUMENT,
                        "the added tokens '%s' and '%s' match the same text, and Transformers "
                        "chooses between them by chance; make one of them not \"normalized\"",
                        added->tokens[i].content, added->tokens[found].content);
    }
    return STATUS_OK;
}

/* A string's number is its token's, so those of the other trie are empty. */
static enum status build_trie(struct added_tokens *added, bool normalized,
                              struct normalizer normalizer, char *text, uint32_t *starts,
                              struct error *error)
{
    for (size_t i = 0; i < added->count; i++) {
        starts[i + 1] = starts[i] + 1;
        if (added->tokens[i].normalized == normalized)
            starts[i + 1] += write_pattern(text + starts[i], &added->tokens[i], normalizer);
    }
    const struct trie_strings patterns = {text, starts, (uint32_t)added->count, SIZE_MAX};
    TRY(trie_build(&added->tries[normalized], &patterns, error));
    return check_distinct(added, &added->tries[normalized], &patterns, error);
}

static int compare_ids(const void *a, const void *b)
{
    const struct added_token *first = a, *second = b;
    return (first->id > second->id) - (first->id < second->id);
}

/* White space beside these five parts words anyway, so stripping it changes nothing. */
static bool are_usual(const struct added_tokens *added)
{
    bool usual = added->count == SPECIAL_COUNT;
    for (size_t i = 0; usual && i < added->count; i++) {
        const struct added_token *token = &added->tokens[i];
        usual = added_is_berts(token) && !token->single_word && !token->normalized;
    }
    return usual;
}

enum status added_finish(struct added_tokens *added, struct normalizer normalizer,
                         struct error *error)
{
    if (added->count > 0)
        qsort(added->tokens, added->count, sizeof *added->tokens, compare_ids);
    added->usual = are_usual(added);
    size_t room = sizeof(struct character);
    for (size_t i = 0; i < added->count; i++)
        room += NORMAL_GROWTH * strlen(added->tokens[i].content) + 1;
    char *text = malloc(room);
    uint32_t *starts = calloc(added->count + 1, sizeof *starts);
    enum status status = text && starts ? STATUS_OK : FAIL_MEMORY(error, "the added tokens");
    for (int normalized = false; !status && normalized <= true; normalized++)
        status = build_trie(added, normalized, normalizer, text, starts, error);
    free(text);
    free(starts);
    return status;
}
