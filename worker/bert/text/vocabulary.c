#include "worker/bert/text/vocabulary.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/log.h"
#include "worker/bert/text/array.h"
#include "worker/bert/text/hash.h"

#define NO_ID UINT32_MAX

/* A slot alone decides nearly every look-up, so a look-up is one cache miss. */
struct vocabulary_slot {
    uint32_t id;
    uint32_t tag; /* 0 when free */
};

/* A token as words are matched against it: without the "##" of one that continues a word. */
struct piece {
    const char *text;
    size_t length;
    bool continues;
};

static inline struct piece piece_of(const struct vocabulary *vocabulary, uint32_t id)
{
    const char *text = vocabulary->text + vocabulary->starts[id];
    size_t length = vocabulary->starts[id + 1] - vocabulary->starts[id] - 1;
    if (length > 2 && text[0] == '#' && text[1] == '#')
        return (struct piece){text + 2, length - 2, true};
    return (struct piece){text, length, false};
}

bool vocabulary_continues_word(const struct vocabulary *vocabulary, uint32_t id)
{
    return piece_of(vocabulary, id).continues;
}

static inline bool same_piece(struct piece a, struct piece b)
{
    return a.length == b.length && a.continues == b.continues &&
           memcmp(a.text, b.text, a.length) == 0;
}

/* The piece's slot, or the free one where it belongs. */
static inline struct vocabulary_slot *find_slot(const struct vocabulary *vocabulary,
                                                struct piece piece, uint32_t *tag)
{
    uint64_t hash = XXH3_64bits_withSeed(piece.text, piece.length, piece.continues);
    *tag = (uint32_t)(hash >> 32) | 1;
    for (;; hash++) {
        struct vocabulary_slot *slot = &vocabulary->slots[hash & vocabulary->slot_mask];
        if (!slot->tag || (slot->tag == *tag && same_piece(piece_of(vocabulary, slot->id), piece)))
            return slot;
    }
}

static inline uint32_t find_id(const struct vocabulary *vocabulary, struct piece piece)
{
    uint32_t tag;
    const struct vocabulary_slot *slot = find_slot(vocabulary, piece, &tag);
    return slot->tag ? slot->id : NO_ID;
}

/* Shortens the piece, a character at a time, until the vocabulary has it. */
static inline uint32_t find_longest(const struct vocabulary *vocabulary, struct piece *piece)
{
    for (;;) {
        uint32_t id = piece->length <= vocabulary->longest ? find_id(vocabulary, *piece) : NO_ID;
        if (id != NO_ID)
            return id;
        do
            piece->length--;
        while (piece->length > 0 && utf8_continues(piece->text[piece->length]));
        if (piece->length == 0)
            return NO_ID;
    }
}

size_t vocabulary_encode(const struct vocabulary *vocabulary, const struct word *word,
                         uint32_t ids[WORD_MAX_CHARACTERS])
{
    if (word->special != SPECIAL_NONE) {
        ids[0] = vocabulary->special[word->special];
        return 1;
    }
    size_t count = 0;
    for (size_t at = 0; at < word->length; count++) {
        struct piece piece = {word->text + at, word->length - at, at > 0};
        ids[count] = find_longest(vocabulary, &piece);
        if (ids[count] == NO_ID) {
            ids[0] = vocabulary->special[SPECIAL_UNK];
            return 1;
        }
        at += piece.length;
    }
    return count;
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
        vocabulary->special[special] =
            find_id(vocabulary, (struct piece){token, strlen(token), false});
        if (vocabulary->special[special] == NO_ID)
            return FAIL(error, STATUS_ARGUMENT,
                        "%s: none of its %" PRIu32 " lines is %s; a vocabulary has one token a "
                        "line, among them [PAD], [UNK], [CLS], [SEP] and [MASK]",
                        name, vocabulary->size, token);
    }
    return STATUS_OK;
}

enum status vocabulary_finish(struct vocabulary *vocabulary, const char *name, struct error *error)
{
    size_t slot_count = 16;
    while (slot_count < 3 * (size_t)vocabulary->size)
        slot_count *= 2;
    vocabulary->slot_mask = slot_count - 1;
    vocabulary->slots = calloc(slot_count, sizeof *vocabulary->slots);
    if (!vocabulary->slots)
        return FAIL_MEMORY(error, "the vocabulary");

    /* Of repeated tokens the last wins, as in Hugging Face. */
    for (uint32_t id = 0; id < vocabulary->size; id++) {
        struct piece piece = piece_of(vocabulary, id);
        uint32_t tag;
        struct vocabulary_slot *slot = find_slot(vocabulary, piece, &tag);
        *slot = (struct vocabulary_slot){id, tag};
        vocabulary->longest = max_u64(vocabulary->longest, piece.length);
    }
    return find_specials(vocabulary, name, error);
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
    free(vocabulary->slots);
}

static void warn_of_unreachable_ids(const struct vocabulary *vocabulary, const char *name)
{
    uint32_t count = 0, first = 0;
    for (uint32_t id = vocabulary->size; id-- > 0;) {
        struct piece piece = piece_of(vocabulary, id);
        if (piece.length == 0 || find_id(vocabulary, piece) != id) {
            count++;
            first = id;
        }
    }
    if (count > 0)
        log_warning("warning: %s, line %" PRIu32 ": empty, or repeated further down (%" PRIu32
                    " such lines); each takes an id that no text gets",
                    name, first + 1, count);
}

static void warn_of_wrong_case(const struct vocabulary *vocabulary, const char *name, bool cased)
{
    uint32_t lower = 0, upper = 0;
    for (uint32_t id = 0; id < vocabulary->size; id++) {
        char initial = vocabulary->text[vocabulary->starts[id]];
        lower += initial >= 'a' && initial <= 'z';
        upper += initial >= 'A' && initial <= 'Z';
    }
    if (!cased && upper > lower / 20)
        log_warning("warning: %" PRIu32 " tokens of %s start with a capital; without --cased no "
                    "text gets them",
                    upper, name);
}

void vocabulary_warn(const struct vocabulary *vocabulary, const char *name, bool cased)
{
    warn_of_unreachable_ids(vocabulary, name);
    warn_of_wrong_case(vocabulary, name, cased);
}

uint64_t vocabulary_digest(const struct vocabulary *vocabulary, bool cased)
{
    return XXH3_64bits_withSeed(vocabulary->text, vocabulary->text_length, cased);
}
