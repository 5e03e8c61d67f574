#include "worker/apps/bert/text/learn/learn.h"

#include <stdlib.h>
#include <string.h>

#include "worker/apps/bert/text/learn/pairs.h"

enum {
    MAX_WORDS = 1 << 20,
    MAX_WORD_TEXT = 12 << 20,
    MAX_SPELLED_TEXT = 5 << 20, /* joining takes up to 40 bytes of memory for each of these */
    PIECE_MAX_BYTES = WORD_MAX_BYTES + 2,
};

enum status learn_count_words(struct tally *words, struct splitter *splitter,
                              const struct line *line, bool *altered, struct error *error)
{
    struct word word;
    if (!splitter_start(splitter, line))
        return FAIL_MEMORY(error, "a line");
    while (splitter_next(splitter, &word)) {
        uint32_t number;
        *altered |= word.altered;
        if (word.special == SPECIAL_NONE)
            TRY(tally_add(words, word.text, word.length, 1, &number, error));
        if (words->size < MAX_WORDS && words->text_length < MAX_WORD_TEXT)
            continue;
        for (uint64_t rare = 1;
             words->size > MAX_WORDS / 2 || words->text_length > MAX_WORD_TEXT / 2; rare *= 2)
            tally_forget(words, rare);
    }
    return STATUS_OK;
}

bool learn_has_room(const struct tally *words, const struct tally *more)
{
    return words->size + more->size < MAX_WORDS &&
           words->text_length + more->text_length < MAX_WORD_TEXT;
}

/* A word as it is cut so far. */
struct spelling {
    uint32_t start, length; /* in the learner's `spelled` */
};

struct learner {
    const struct tally *words;
    uint32_t size;              /* the most pieces wanted */
    struct tally pieces;        /* spelled as tokens; a piece's number is its id */
    struct spelling *spellings; /* for each word */
    uint32_t *spelled;          /* ids */
    struct pairs pairs;
};

/* Spells the character at `at` as a token, and moves past it. Returns the token's length. */
static size_t next_character(const struct tally *words, size_t word, size_t *at, char token[8])
{
    const char *text = tally_text(words, word);
    size_t length = *at > 0 ? 2 : 0;
    token[0] = token[1] = '#';
    do
        token[length++] = text[(*at)++];
    while (*at < words->entries[word].length && utf8_continues(text[*at]));
    return length;
}

static enum status count_characters(const struct tally *words, struct tally *alphabet,
                                    struct error *error)
{
    for (size_t word = 0; word < words->size; word++) {
        for (size_t at = 0; at < words->entries[word].length;) {
            char token[8];
            uint32_t number;
            size_t length = next_character(words, word, &at, token);
            TRY(tally_add(alphabet, token, length, words->entries[word].count, &number, error));
        }
    }
    return STATUS_OK;
}

static int commoner_first(const void *left, const void *right)
{
    const struct tally_entry *a = left, *b = right;
    if (a->count != b->count)
        return a->count > b->count ? -1 : 1;
    return a->start < b->start ? -1 : a->start > b->start;
}

/* The special tokens, then the characters: all of them, or the commonest if they do not fit. */
static enum status add_first_pieces(struct learner *learner, struct error *error)
{
    uint32_t id;
    for (enum special special = 0; special < SPECIAL_COUNT; special++)
        TRY(tally_add(&learner->pieces, special_tokens[special], strlen(special_tokens[special]), 0,
                      &id, error));

    struct tally alphabet = {0};
    enum status status = count_characters(learner->words, &alphabet, error);
    if (alphabet.size > 0)
        qsort(alphabet.entries, alphabet.size, sizeof *alphabet.entries, commoner_first);
    for (size_t i = 0; !status && i < alphabet.size && learner->pieces.size < learner->size; i++)
        status = tally_add(&learner->pieces, tally_text(&alphabet, i), alphabet.entries[i].length,
                           0, &id, error);
    tally_free(&alphabet);
    return status;
}

static enum status spell_word(struct learner *learner, uint32_t word, uint32_t start,
                              struct error *error)
{
    const struct tally_entry *entry = &learner->words->entries[word];
    uint32_t *ids = learner->spelled + start, count = 0;
    for (size_t at = 0; at < entry->length; count++) {
        char token[8];
        size_t length = next_character(learner->words, word, &at, token);
        TRY(tally_add(&learner->pieces, token, length, 0, &ids[count], error));
        if (count > 0)
            TRY(pairs_add(&learner->pairs, (struct pair){ids[count - 1], ids[count]}, word,
                          entry->count, error));
    }
    learner->spellings[word] = (struct spelling){start, count};
    return STATUS_OK;
}

static size_t bytes_commoner_than(const struct tally *words, uint64_t count)
{
    size_t bytes = 0;
    for (size_t word = 0; word < words->size; word++)
        bytes += words->entries[word].count > count ? words->entries[word].length : 0;
    return bytes;
}

/* Spells the commonest words, and as many of the next commonest as there is room for. */
static enum status spell_words(struct learner *learner, struct error *error)
{
    const struct tally *words = learner->words;
    learner->spellings = calloc(words->size + 1, sizeof *learner->spellings);
    learner->spelled = calloc(MAX_SPELLED_TEXT, sizeof *learner->spelled);
    if (!learner->spellings || !learner->spelled)
        return FAIL_MEMORY(error, "learning the vocabulary");
    uint64_t rare = 0;
    while (bytes_commoner_than(words, rare) > MAX_SPELLED_TEXT)
        rare = max_u64(1, 2 * rare);
    size_t spare = MAX_SPELLED_TEXT - bytes_commoner_than(words, rare);
    for (uint32_t word = 0, start = 0; word < words->size; word++) {
        const struct tally_entry *entry = &words->entries[word];
        if (entry->count <= rare) {
            if (entry->count <= rare / 2 || entry->length > spare)
                continue;
            spare -= entry->length;
        }
        TRY(spell_word(learner, word, start, error));
        start += learner->spellings[word].length;
    }
    return STATUS_OK;
}

/* A neighbour of the pieces that were joined now stands beside the new piece instead. */
static enum status move_count(struct learner *learner, uint32_t word, struct pair from,
                              struct pair to, struct error *error)
{
    uint64_t count = learner->words->entries[word].count;
    TRY(pairs_subtract(&learner->pairs, from, count, error));
    return pairs_add(&learner->pairs, to, word, count, error);
}

static enum status join_in_word(struct learner *learner, uint32_t word, struct pair pair,
                                uint32_t joined, struct error *error)
{
    struct spelling *spelling = &learner->spellings[word];
    uint32_t *ids = learner->spelled + spelling->start, kept = 0;
    for (uint32_t i = 0; i < spelling->length; i++) {
        if (i + 1 == spelling->length || ids[i] != pair.left || ids[i + 1] != pair.right) {
            ids[kept++] = ids[i];
            continue;
        }
        TRY(pairs_subtract(&learner->pairs, pair, learner->words->entries[word].count, error));
        if (kept > 0)
            TRY(move_count(learner, word, (struct pair){ids[kept - 1], pair.left},
                           (struct pair){ids[kept - 1], joined}, error));
        if (i + 2 < spelling->length)
            TRY(move_count(learner, word, (struct pair){pair.right, ids[i + 2]},
                           (struct pair){joined, ids[i + 2]}, error));
        ids[kept++] = joined;
        i++;
    }
    spelling->length = kept;
    return STATUS_OK;
}

static enum status add_joined_piece(struct tally *pieces, struct pair pair, uint32_t *joined,
                                    struct error *error)
{
    char token[PIECE_MAX_BYTES];
    size_t left = pieces->entries[pair.left].length, right = pieces->entries[pair.right].length - 2;
    memcpy(token, tally_text(pieces, pair.left), left);
    memcpy(token + left, tally_text(pieces, pair.right) + 2, right);
    return tally_add(pieces, token, left + right, 0, joined, error);
}

static enum status join_pairs(struct learner *learner, struct error *error)
{
    while (learner->pieces.size < learner->size) {
        struct commonest commonest;
        TRY(pairs_take_commonest(&learner->pairs, &commonest, error));
        if (!commonest.found)
            break;
        uint32_t joined;
        TRY(add_joined_piece(&learner->pieces, commonest.pair, &joined, error));
        for (uint32_t word; pairs_next_word(&learner->pairs, &commonest, &word);)
            TRY(join_in_word(learner, word, commonest.pair, joined, error));
    }
    return STATUS_OK;
}

static enum status learn(struct learner *learner, struct vocabulary *vocabulary,
                         struct error *error)
{
    const struct tally *pieces = &learner->pieces;
    TRY(add_first_pieces(learner, error));
    if (pieces->size < learner->size) {
        TRY(spell_words(learner, error));
        TRY(join_pairs(learner, error));
    }
    for (size_t id = 0; id < pieces->size; id++)
        TRY(vocabulary_add(vocabulary, tally_text(pieces, id), pieces->entries[id].length, error));
    return vocabulary_finish(vocabulary, "the learnt vocabulary", error);
}

enum status learn_vocabulary(struct vocabulary *vocabulary, const struct tally *words,
                             uint32_t size, struct error *error)
{
    *vocabulary = (struct vocabulary){0};
    struct learner learner = {.words = words, .size = size};
    enum status status = learn(&learner, vocabulary, error);
    tally_free(&learner.pieces);
    free(learner.spellings);
    free(learner.spelled);
    pairs_free(&learner.pairs);
    return status;
}
