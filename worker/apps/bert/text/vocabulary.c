#include "worker/apps/bert/text/vocabulary.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

#include "common/base/log.h"
#include "worker/apps/bert/text/array.h"

/* No word could use a longer token. */
enum {
    TOKEN_MAX_BYTES = WORD_MAX_BYTES + 2
};

struct piece vocabulary_piece(const struct vocabulary *vocabulary, uint32_t id)
{
    const uint32_t *starts = vocabulary->starts;
    return (struct piece){vocabulary->text + starts[id], starts[id + 1] - starts[id] - 1};
}

uint32_t vocabulary_find(const struct vocabulary *vocabulary, const char *text, size_t length)
{
    uint32_t node = trie_find(&vocabulary->trie, text, length);
    return node == TRIE_NONE ? TRIE_NONE : vocabulary->trie.cells[node].string;
}

bool vocabulary_continues_word(const struct vocabulary *vocabulary, uint32_t id)
{
    if (id >= vocabulary->piece_count)
        return false;
    struct piece piece = vocabulary_piece(vocabulary, id);
    return piece.length > 2 && memcmp(piece.text, "##", 2) == 0;
}

size_t vocabulary_encode(const struct vocabulary *vocabulary, const struct word *word,
                         uint32_t ids[WORD_MAX_CHARACTERS])
{
    if (word->special != SPECIAL_NONE) {
        ids[0] = word->special == SPECIAL_ADDED ? word->id : vocabulary->special[word->special];
        return 1;
    }
    size_t count = 0, at = 0;
    for (uint32_t node = TRIE_ROOT; node != TRIE_NONE; node = vocabulary->continuing) {
        struct trie_match piece =
            trie_longest(&vocabulary->trie, node, word->text + at, word->length - at);
        if (piece.string == TRIE_NONE)
            break;
        ids[count++] = piece.string;
        at += piece.length;
        if (at == word->length)
            return count;
    }
    ids[0] = vocabulary->special[SPECIAL_UNK];
    return 1;
}

enum status vocabulary_add(struct vocabulary *vocabulary, const char *token, size_t length,
                           struct error *error)
{
    size_t end = vocabulary->text_length + length + 1;
    if (vocabulary->size == VOCABULARY_MAX_SIZE || end > UINT32_MAX)
        return FAIL(error, STATUS_ARGUMENT, "a vocabulary holds at most %d tokens, in 4 GiB",
                    VOCABULARY_MAX_SIZE);
    if (!ARRAY_RESERVE(vocabulary->text, vocabulary->text_capacity, end) ||
        !ARRAY_RESERVE(vocabulary->starts, vocabulary->starts_capacity, vocabulary->size + 2))
        return FAIL_MEMORY(error, "the vocabulary");

    memcpy(vocabulary->text + vocabulary->text_length, token, length);
    vocabulary->text[end - 1] = '\n';
    vocabulary->starts[vocabulary->size++] = (uint32_t)vocabulary->text_length;
    vocabulary->starts[vocabulary->size] = (uint32_t)end;
    vocabulary->text_length = end;
    return STATUS_OK;
}

static enum status find_specials(struct vocabulary *vocabulary, const char *name,
                                 struct error *error)
{
    for (enum special special = 0; special < SPECIAL_COUNT; special++) {
        const char *token = special_tokens[special];
        vocabulary->special[special] = vocabulary_find(vocabulary, token, strlen(token));
        if (vocabulary->special[special] == TRIE_NONE)
            return FAIL(error, STATUS_ARGUMENT,
                        "%s: none of its %" PRIu32 " lines is %s; a vocabulary has one token a "
                        "line, among them [PAD], [UNK], [CLS], [SEP] and [MASK]",
                        name, vocabulary->size, token);
        const struct added_token added = {.id = vocabulary->special[special], .special = true};
        TRY(added_append(&vocabulary->added, token, added, error));
    }
    return added_finish(&vocabulary->added, vocabulary->normalizer, error);
}

enum status vocabulary_finish(struct vocabulary *vocabulary, const char *name, struct error *error)
{
    /* Of repeated tokens the last wins, as in Hugging Face. */
    const struct trie_strings tokens = {vocabulary->text, vocabulary->starts, vocabulary->size,
                                        TOKEN_MAX_BYTES};
    TRY(trie_build(&vocabulary->trie, &tokens, error));
    vocabulary->piece_count = vocabulary->size;
    vocabulary->continuing = trie_find(&vocabulary->trie, "##", 2);
    return find_specials(vocabulary, name, error);
}

enum status vocabulary_set_added(struct vocabulary *vocabulary, struct added_tokens *added,
                                 struct error *error)
{
    added_free(&vocabulary->added);
    vocabulary->added = *added;
    *added = (struct added_tokens){0};
    TRY(added_finish(&vocabulary->added, vocabulary->normalizer, error));
    vocabulary->size = vocabulary->piece_count;
    for (size_t i = 0; i < vocabulary->added.count; i++) {
        const struct added_token *token = &vocabulary->added.tokens[i];
        uint32_t id = vocabulary_find(vocabulary, token->content, strlen(token->content));
        if (id == TRIE_NONE)
            id = vocabulary->size++;
        if (token->id != id)
            return FAIL(error, STATUS_ARGUMENT,
                        "the added token '%s' has the id %" PRIu32
                        ", but the vocabulary makes it %" PRIu32,
                        token->content, token->id, id);
    }
    return STATUS_OK;
}

static bool is_padding(char byte)
{
    return byte == ' ' || byte == '\t';
}

/* An id is a line's position, so empty lines count, but only those that a token follows. */
static enum status add_line(void *user, const struct line *line, struct error *error)
{
    struct vocabulary *vocabulary = user;
    const char *first = line->text, *end = line->text + line->length;
    while (first < end && is_padding(*first))
        first++;
    while (first < end && is_padding(end[-1]))
        end--;
    if (first == end)
        return STATUS_OK;
    while (vocabulary->size + 1 < line->number)
        TRY(vocabulary_add(vocabulary, "", 0, error));
    return vocabulary_add(vocabulary, first, (size_t)(end - first), error);
}

enum status vocabulary_read(struct vocabulary *vocabulary, const char *path, struct error *error)
{
    *vocabulary = (struct vocabulary){0};
    TRY(lines_read(path, add_line, vocabulary, error));
    return vocabulary_finish(vocabulary, path, error);
}

void vocabulary_free(struct vocabulary *vocabulary)
{
    free(vocabulary->text);
    free(vocabulary->starts);
    trie_free(&vocabulary->trie);
    added_free(&vocabulary->added);
}

static void warn_of_unreachable_ids(const struct vocabulary *vocabulary, const char *name)
{
    const struct trie *trie = &vocabulary->trie;
    if (trie->hidden_count > 0)
        log_warning("warning: %s, line %" PRIu32 ": empty, or repeated further down (%" PRIu32
                    " such lines); each takes an id that no text gets",
                    name, trie->first_hidden + 1, trie->hidden_count);
}

static void warn_of_wrong_case(const struct vocabulary *vocabulary, const char *name, bool cased)
{
    uint32_t lower = 0, upper = 0;
    for (uint32_t id = 0; id < vocabulary->piece_count; id++) {
        char initial = *vocabulary_piece(vocabulary, id).text;
        lower += initial >= 'a' && initial <= 'z';
        upper += initial >= 'A' && initial <= 'Z';
    }
    if (!cased && upper > lower / 20)
        log_warning("warning: %" PRIu32
                    " tokens of %s start with a capital, and no text gets them, "
                    "since it is lower-cased",
                    upper, name);
}

void vocabulary_warn(const struct vocabulary *vocabulary, const char *name, bool cased)
{
    warn_of_unreachable_ids(vocabulary, name);
    warn_of_wrong_case(vocabulary, name, cased);
}

bool vocabulary_is_plain(const struct vocabulary *vocabulary)
{
    struct normalizer usual = normalizer_usual(vocabulary->normalizer.cased);
    return vocabulary->added.usual && memcmp(&vocabulary->normalizer, &usual, sizeof usual) == 0;
}

uint64_t vocabulary_digest(const struct vocabulary *vocabulary)
{
    const struct normalizer *normalizer = &vocabulary->normalizer;
    uint64_t seed = normalizer->cased | (normalizer->keeps_accents != normalizer->cased) << 1 |
                    normalizer->joins_chinese << 2 | normalizer->keeps_controls << 3 |
                    !vocabulary->added.usual << 4;
    uint64_t digest = XXH3_64bits_withSeed(vocabulary->text, vocabulary->text_length, seed);
    for (size_t i = 0; !vocabulary->added.usual && i < vocabulary->added.count; i++) {
        const struct added_token *token = &vocabulary->added.tokens[i];
        digest = XXH3_64bits_withSeed(token->content, strlen(token->content),
                                      digest + added_flags(token));
    }
    return digest;
}
