/* Whether two tokenizers give a text the same ids. */
#include <inttypes.h>
#include <string.h>

#include "worker/apps/bert/data/tokenizer/tokenizer.h"

/* Hugging Face's files drop or trim the pieces that no word can have. */
static bool is_reachable(const struct vocabulary *vocabulary, uint32_t id)
{
    struct piece piece = vocabulary_piece(vocabulary, id);
    for (size_t at = 0; at < piece.length;) {
        int32_t code;
        at += utf8_decode(piece.text + at, &code);
        if (character_normalise(code, NORMALIZER_NONE).kind == CHARACTER_SPACE)
            return false;
    }
    return vocabulary_find(vocabulary, piece.text, piece.length) == id &&
           !starts_with(piece.text, "##\n");
}

uint32_t tokenizer_first_difference(const struct vocabulary *a, const struct vocabulary *b)
{
    uint32_t count = (uint32_t)min_u64(a->piece_count, b->piece_count);
    for (uint32_t id = 0; id < count; id++) {
        struct piece first = vocabulary_piece(a, id), second = vocabulary_piece(b, id);
        bool same =
            first.length == second.length && memcmp(first.text, second.text, first.length) == 0;
        if (!same && (is_reachable(a, id) || is_reachable(b, id)))
            return id;
    }
    return a->piece_count == b->piece_count ? TRIE_NONE : count;
}

/* The next added token from `*at` on, passing over BERT's own five if they do not count. */
static const struct added_token *next_token(const struct added_tokens *added, size_t *at,
                                            bool with_berts)
{
    while (*at < added->count && !with_berts && added_is_berts(&added->tokens[*at]))
        ++*at;
    return *at < added->count ? &added->tokens[(*at)++] : NULL;
}

static bool has_own_tokens(const struct vocabulary *vocabulary)
{
    return next_token(&vocabulary->added, &(size_t){0}, false);
}

static enum status compare_added(const struct added_tokens *model,
                                 const struct added_tokens *corpus, bool with_berts,
                                 struct error *error)
{
    for (size_t i = 0, j = 0; !(model->usual && corpus->usual);) {
        const struct added_token *a = next_token(model, &i, with_berts);
        const struct added_token *b = next_token(corpus, &j, with_berts);
        if (!a && !b)
            break;
        if (a && b && strcmp(a->content, b->content) == 0 && added_flags(a) == added_flags(b))
            continue;
        bool models = !b || (a && a->id <= b->id);
        return FAIL(error, STATUS_MISMATCH,
                    "the %s's tokenizer has the added token '%s', which the %s's lacks or matches "
                    "otherwise",
                    models ? "model" : "corpus", (models ? a : b)->content,
                    models ? "corpus" : "model");
    }
    return STATUS_OK;
}

static enum status compare_normalizers(struct normalizer model, struct normalizer corpus,
                                       unsigned traits, struct error *error)
{
    const struct {
        bool model, corpus, matters;
        const char *key, *verb;
    } settings[] = {
        {model.cased, corpus.cased, true, "do_lower_case", "is cased"},
        {model.keeps_accents, corpus.keeps_accents, true, "strip_accents", "keeps accents"},
        {model.joins_chinese, corpus.joins_chinese, traits & TRAIT_CHINESE,
         "tokenize_chinese_chars", "keeps Chinese characters together"},
        {model.keeps_controls, corpus.keeps_controls, traits & TRAIT_CONTROL, "clean_text",
         "keeps control characters"},
    };
    for (size_t i = 0; i < COUNT_OF(settings); i++)
        if (settings[i].matters && settings[i].model != settings[i].corpus)
            return FAIL(error, STATUS_MISMATCH, "the %s %s, unlike the %s (%s)",
                        settings[i].model ? "model" : "corpus", settings[i].verb,
                        settings[i].model ? "corpus" : "model", settings[i].key);
    return STATUS_OK;
}

enum status tokenizer_compare(const struct vocabulary *model, const struct vocabulary *corpus,
                              unsigned traits, struct error *error)
{
    uint32_t id = tokenizer_first_difference(model, corpus);
    if (id != TRIE_NONE && id >= model->piece_count && id < model->size)
        return FAIL(error, STATUS_MISMATCH,
                    "from id %" PRIu32 " on the model has added tokens, which match otherwise "
                    "than lines of " VOCABULARY_FILE,
                    id);
    if (id != TRIE_NONE)
        return FAIL(error, STATUS_MISMATCH,
                    "the vocabularies of the model (%" PRIu32 " tokens) and the corpus (%" PRIu32
                    " tokens) differ from id %" PRIu32 " on",
                    model->size, corpus->size, id);
    /* What added tokens match depends on every setting. */
    if (has_own_tokens(model) || has_own_tokens(corpus))
        traits = TRAIT_ALL;
    TRY(compare_added(&model->added, &corpus->added, traits & TRAIT_BRACKET, error));
    return compare_normalizers(model->normalizer, corpus->normalizer, traits, error);
}
