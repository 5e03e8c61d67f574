#include "worker/apps/bert/text/added/matcher.h"

#include <stdlib.h>
#include <string.h>

#include "worker/apps/bert/text/array.h"

/* Walks through a text, which is gaps and tokens in turn. */
struct search {
    const char *start, *end;
    const char *next;  /* where to look for a token */
    const char *taken; /* the end of the last token, with the white space that it took */
    bool finished;

    const char *gap, *gap_end;
    const struct added_token *token; /* after the gap; NULL at the end, or once it is handed out */
    const char *token_start;
};

struct matcher {
    const struct added_tokens *added;
    struct scanner *owner;
    struct search raw, normal;
    struct scanner words; /* of a gap in the normal text */

    char *text; /* the normal form of a gap in the raw text */
    size_t capacity;
    char *stop, under_stop; /* a zero byte in `text` ends the words' line */

    /* A character of the raw text, and the start of its normal form. */
    const char *source, *image;
};

enum status matcher_create(struct matcher **created, struct scanner *owner,
                           const struct added_tokens *added, struct error *error)
{
    struct matcher *matcher = *created = calloc(1, sizeof *matcher);
    if (!matcher)
        return FAIL_MEMORY(error, "the tokenizer");
    matcher->added = added;
    matcher->owner = owner;
    TRY(scanner_init(&matcher->words, NORMALIZER_NONE, error));
    matcher->words.takes_specials = false;
    return STATUS_OK;
}

void matcher_free(struct matcher *matcher)
{
    if (!matcher)
        return;
    scanner_free(&matcher->words);
    free(matcher->text);
    free(matcher);
}

/* ---- Finding tokens ---- */

static struct search search_in(const char *text, size_t length)
{
    return (struct search){.start = text, .end = text + length, .next = text, .taken = text};
}

static const char *previous(const char *at)
{
    while (utf8_continues(*--at))
        ;
    return at;
}

static bool is_word_at(const char *at)
{
    int32_t code;
    utf8_decode(at, &code);
    return character_is_word(code);
}

/* The size of the character if it is white space, or else 0. */
static size_t space_at(struct matcher *matcher, const char *at)
{
    int32_t code;
    struct character scratch;
    size_t size = utf8_decode(at, &code);
    return scanner_normalise(&matcher->words, code, &scratch)->kind == CHARACTER_SPACE ? size : 0;
}

static bool stands_alone(const struct search *search, const char *start, const char *end)
{
    return (start == search->start || !is_word_at(previous(start))) &&
           (end == search->end || !is_word_at(end));
}

/* The leftmost token, and of those the longest. One that must stand alone and does not is passed
 * over whole, even where a shorter one would fit. */
static const struct added_token *find_token(const struct added_tokens *added, bool normalized,
                                            struct search *search)
{
    while (search->next < search->end) {
        const char *start = search->token_start = search->next;
        struct trie_match match = trie_longest(&added->tries[normalized], TRIE_ROOT, start,
                                               (size_t)(search->end - start));
        search->next += max_u64(match.length, 1);
        if (match.string == TRIE_NONE)
            continue;
        const struct added_token *token = &added->tokens[match.string];
        if (!token->single_word || stands_alone(search, start, search->next))
            return token;
    }
    return NULL;
}

static void take_spaces(struct matcher *matcher, struct search *search)
{
    if (search->token->lstrip)
        while (search->gap_end > search->gap && space_at(matcher, previous(search->gap_end)))
            search->gap_end = previous(search->gap_end);
    if (search->token->rstrip && search->taken < search->gap)
        search->taken = search->gap; /* those spaces have been seen */
    if (search->token->rstrip)
        for (size_t size; search->taken < search->end && (size = space_at(matcher, search->taken));)
            search->taken += size;
}

static void advance(struct matcher *matcher, struct search *search)
{
    search->gap = search->taken;
    search->token = find_token(matcher->added, search == &matcher->normal, search);
    search->finished = !search->token;
    search->gap_end = search->token ? search->token_start : search->end;
    if (search->gap_end < search->gap)
        search->gap_end = search->gap;
    search->taken = search->next;
    if (search->token)
        take_spaces(matcher, search);
}

/* ---- The normal text ---- */

/* Moves `*source` past a character, and returns the size of its normal form. */
static size_t normalise_one(struct matcher *matcher, const char **source, char *normal,
                            bool *altered)
{
    *normal = matcher->owner->letters[(uint8_t)(*source)[0]];
    if (*normal) {
        ++*source;
        return 1;
    }
    int32_t code;
    struct character scratch;
    *source += utf8_decode(*source, &code);
    const struct character *character = scanner_normalise(matcher->owner, code, &scratch);
    *altered |= character->altered;
    return added_normalise(normal, code, character);
}

static void normalise_gap(struct matcher *matcher)
{
    size_t length = 0;
    for (const char *at = matcher->raw.gap; at < matcher->raw.gap_end;)
        length += normalise_one(matcher, &at, matcher->text + length, &(bool){false});
    matcher->normal = search_in(matcher->text, length);
    matcher->source = matcher->raw.gap;
    matcher->image = matcher->text;
    matcher->stop = NULL;
}

/* Moves on to the raw character from which a byte of the normal text came. Returns whether one
 * that it passed was altered. */
static bool trace_back(struct matcher *matcher, const char *normal)
{
    bool altered = false;
    for (const char *next = matcher->source; next < matcher->raw.gap_end; matcher->source = next) {
        char unused[sizeof(struct character)];
        bool passed = altered;
        size_t size = normalise_one(matcher, &next, unused, &altered);
        if (matcher->image + size > normal)
            return passed;
        matcher->image += size;
    }
    return altered;
}

/* Sentences are told apart by the raw text. */
static void find_source(struct matcher *matcher, struct word *word, const char *end)
{
    trace_back(matcher, word->source);
    word->source = matcher->source;
    word->altered = trace_back(matcher, end);
}

static void split_next_gap(struct matcher *matcher)
{
    struct search *normal = &matcher->normal;
    if (matcher->stop)
        *matcher->stop = matcher->under_stop;
    advance(matcher, normal);
    matcher->stop = matcher->text + (normal->gap_end - matcher->text);
    matcher->under_stop = *matcher->stop;
    *matcher->stop = '\0';
    matcher->words.next = normal->gap;
    matcher->words.end = normal->gap_end;
}

/* ---- Words ---- */

bool matcher_start(struct matcher *matcher, const struct line *line)
{
    matcher->raw = search_in(line->text, line->length);
    matcher->normal = (struct search){.finished = true};
    matcher->words.next = matcher->words.end = "";
    matcher->owner->traits |= memchr(line->text, '[', line->length) ? TRAIT_BRACKET : 0;
    return ARRAY_RESERVE(matcher->text, matcher->capacity,
                         NORMAL_GROWTH * line->length + sizeof(struct character));
}

static void hand_out_token(struct search *search, struct word *word)
{
    const char *start = search->token_start;
    word->source = start;
    word->special = SPECIAL_ADDED;
    word->id = search->token->id;
    word->spaced = search->gap_end < start || (start > search->start && start[-1] == ' ');
    word->alone = word->altered = false;
    word->length = 0;
    search->token = NULL;
}

bool matcher_next(struct matcher *matcher, struct word *word)
{
    for (;;) {
        if (scanner_next(&matcher->words, word)) {
            find_source(matcher, word, matcher->words.next);
            return true;
        }
        if (matcher->normal.token) {
            hand_out_token(&matcher->normal, word);
            find_source(matcher, word, matcher->normal.next);
            return true;
        }
        if (!matcher->normal.finished) {
            split_next_gap(matcher);
        } else if (matcher->raw.token) {
            hand_out_token(&matcher->raw, word);
            return true;
        } else if (matcher->raw.finished) {
            return false;
        } else {
            advance(matcher, &matcher->raw);
            normalise_gap(matcher);
            split_next_gap(matcher);
        }
    }
}
