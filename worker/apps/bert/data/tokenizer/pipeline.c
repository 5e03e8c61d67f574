#include "worker/apps/bert/data/tokenizer/pipeline.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "worker/apps/bert/data/tokenizer/added_json.h"

static const struct fixed_key fixed_keys[] = {
    {"model.type", "[\"WordPiece\"]", "only WordPiece is implemented"},
    {"model.unk_token", "[\"[UNK]\"]", "the unknown token must be [UNK]"},
    {"model.continuing_subword_prefix", "[\"##\"]", "pieces must continue words with ##"},
    {"model.max_input_chars_per_word", "[100]", "the limit is always 100"},
    {"model.merges", "[]", "only WordPiece is implemented"},
    {"normalizer.type", "[\"BertNormalizer\"]", "only BertNormalizer is implemented"},
    {"normalizer.clean_text", "[true, false]", "must be true or false"},
    {"pre_tokenizer", "[{\"type\": \"BertPreTokenizer\"}]", "only BertPreTokenizer is implemented"},
};

/* Transformers sets truncation and padding anew for each call. */
static const char other_keys[] =
    "version truncation padding added_tokens normalizer post_processor decoder model";

enum status normalizer_read(struct normalizer *normalizer, const struct document *document,
                            const char *lowercase, const char *strip_accents, const char *chinese,
                            struct error *error)
{
    const struct fixed_key keys[] = {
        {lowercase, "[true, false]", "must be true or false"},
        {strip_accents, "[true, false, null]", "must be true, false or null"},
        {chinese, "[true, false]", "must be true or false"},
    };
    TRY(document_check_fixed(document, keys, COUNT_OF(keys), error));
    const json_t *strip = document_get(document, strip_accents);
    *normalizer = normalizer_usual(json_is_false(document_get(document, lowercase)));
    if (json_is_boolean(strip))
        normalizer->keeps_accents = json_is_false(strip);
    normalizer->joins_chinese = json_is_false(document_get(document, chinese));
    return STATUS_OK;
}

static enum status read_normalizer(struct normalizer *normalizer, const struct document *pipeline,
                                   struct error *error)
{
    const json_t *value = document_get(pipeline, "normalizer");
    *normalizer = NORMALIZER_NONE;
    if (!value || json_is_null(value))
        return STATUS_OK;
    if (!document_get(pipeline, "normalizer.type"))
        return document_refuse(pipeline, "normalizer", "has no type", error);
    TRY(normalizer_read(normalizer, pipeline, "normalizer.lowercase", "normalizer.strip_accents",
                        "normalizer.handle_chinese_chars", error));
    normalizer->keeps_controls = json_is_false(document_get(pipeline, "normalizer.clean_text"));
    return STATUS_OK;
}

/* Corpora and saved models keep the pieces in a vocab.txt. */
static bool fits_a_line(const char *piece)
{
    size_t length = strlen(piece);
    return length == 0 || (!strpbrk(piece, "\r\n") && !strchr(" \t", piece[0]) &&
                           !strchr(" \t", piece[length - 1]));
}

/* A piece that vocab.txt repeated is listed once, so the ids may have gaps. */
static enum status list_pieces(json_t *ids, const char **pieces, size_t room, struct error *error)
{
    const char *piece;
    json_t *value;
    json_object_foreach (ids, piece, value) {
        uint32_t id;
        if (!id_from_json(value, &id) || id >= room || pieces[id])
            return FAIL(error, STATUS_ARGUMENT, "the id of '%.80s' is out of range, or another's",
                        piece);
        if (!fits_a_line(piece))
            return FAIL(error, STATUS_UNSUPPORTED,
                        "token %" PRIu32 " has a line break, or white space at an end", id);
        pieces[id] = piece;
    }
    return STATUS_OK;
}

static enum status add_pieces(struct vocabulary *vocabulary, const char **pieces, size_t count,
                              struct error *error)
{
    while (count > 0 && (!pieces[count - 1] || !*pieces[count - 1]))
        count--;
    for (size_t id = 0; id < count; id++) {
        const char *piece = pieces[id] ? pieces[id] : "";
        TRY(vocabulary_add(vocabulary, piece, strlen(piece), error));
    }
    return vocabulary_finish(vocabulary, "model.vocab", error);
}

static enum status read_pieces(struct vocabulary *vocabulary, json_t *ids, struct error *error)
{
    for (enum special special = 0; special < SPECIAL_COUNT; special++)
        if (!json_object_get(ids, special_tokens[special]))
            return FAIL(error, STATUS_UNSUPPORTED, "model.vocab lacks %s, which BERT needs",
                        special_tokens[special]);
    size_t room = 2 * json_object_size(ids);
    const char **pieces = calloc(room + 1, sizeof *pieces);
    if (!pieces)
        return FAIL_MEMORY(error, "the vocabulary");
    enum status status = list_pieces(ids, pieces, room, error);
    if (!status)
        status = add_pieces(vocabulary, pieces, room, error);
    free(pieces);
    return status;
}

enum status pipeline_read(struct vocabulary *vocabulary, const struct document *pipeline,
                          struct error *error)
{
    TRY(document_check_fixed(pipeline, fixed_keys, COUNT_OF(fixed_keys), error));
    json_t *ids = document_get(pipeline, "model.vocab");
    if (!json_is_object(ids))
        return document_refuse(pipeline, "model.vocab",
                               "in a tokenizer.json it gives each token's id", error);
    if (!document_get(pipeline, "pre_tokenizer"))
        return document_refuse(pipeline, "pre_tokenizer", "must be a BertPreTokenizer", error);
    TRY(document_check_known(pipeline, fixed_keys, COUNT_OF(fixed_keys), other_keys, "*", error));
    if (read_pieces(vocabulary, ids, error) != STATUS_OK)
        return document_blame(pipeline, "model", error);
    return read_normalizer(&vocabulary->normalizer, pipeline, error);
}

/* ---- The tokens around a pair of texts ---- */

#define PART(kind, id, type) "{\"" kind "\": {\"id\": \"" id "\", \"type_id\": " #type "}}"
#define TOKEN(id, type) PART("SpecialToken", id, type)
#define SINGLE TOKEN("[CLS]", 0) "," PART("Sequence", "A", 0) "," TOKEN("[SEP]", 0)
#define PAIR SINGLE "," PART("Sequence", "B", 1) "," TOKEN("[SEP]", 1)
#define ID_OF(token) \
    "\"" token "\": {\"id\": \"" token "\", \"ids\": [%u], \"tokens\": [\"" token "\"]}"

/* Both take the ids of [CLS] and [SEP]. */
#define TEMPLATE_PROCESSING                                                              \
    "{\"type\": \"TemplateProcessing\", \"single\": [" SINGLE "], \"pair\": [" PAIR "]," \
    "\"special_tokens\": {" ID_OF("[CLS]") "," ID_OF("[SEP]") "}}"
#define BERT_PROCESSING \
    "{\"type\": \"BertProcessing\", \"cls\": [\"[CLS]\", %u], \"sep\": [\"[SEP]\", %u]}"

/* Transformers saves the template that adds nothing for a tokenizer that had none. */
#define NO_PROCESSING                                                          \
    "{\"type\": \"TemplateProcessing\", \"single\": [" PART(                   \
        "Sequence", "A", 0) "], \"pair\": [" PART("Sequence", "A",             \
                                                  0) "," PART("Sequence", "B", \
                                                              1) "], \"special_tokens\": {}}"

enum {
    TEMPLATE_SIZE = 2048
};

enum status pipeline_check_template(const struct vocabulary *vocabulary,
                                    const struct document *pipeline, struct error *error)
{
    unsigned first = vocabulary->special[SPECIAL_CLS], last = vocabulary->special[SPECIAL_SEP];
    char allowed[TEMPLATE_SIZE];
    snprintf(allowed, sizeof allowed,
             "[null," NO_PROCESSING "," TEMPLATE_PROCESSING "," BERT_PROCESSING "]", first, last,
             first, last);
    const struct fixed_key key = {"post_processor", allowed,
                                  "samples are always [CLS] A [SEP] B [SEP]"};
    return document_check_fixed(pipeline, &key, 1, error);
}

/* ---- Saving ---- */

/* Of repeated pieces the last counts, here too. */
static json_t *describe_pieces(const struct vocabulary *vocabulary)
{
    json_t *ids = json_object();
    for (uint32_t id = 0; id < vocabulary->piece_count; id++) {
        struct piece piece = vocabulary_piece(vocabulary, id);
        if (json_object_setn_new(ids, piece.text, piece.length, json_integer(id)) != 0) {
            json_decref(ids);
            return NULL;
        }
    }
    return ids;
}

json_t *pipeline_describe(const struct vocabulary *vocabulary)
{
    const struct normalizer *normalizer = &vocabulary->normalizer;
    char template[TEMPLATE_SIZE];
    snprintf(template, sizeof template, TEMPLATE_PROCESSING, vocabulary->special[SPECIAL_CLS],
             vocabulary->special[SPECIAL_SEP]);
    /* clang-format off */
    return json_pack("{ss sn sn so s{ss sb sb sb sb} s{ss} so s{ss ss sb} s{ss ss ss si so}}",
        "version", "1.0",
        "truncation",
        "padding",
        "added_tokens", added_to_json(&vocabulary->added),
        "normalizer",
            "type", "BertNormalizer",
            "clean_text", !normalizer->keeps_controls,
            "handle_chinese_chars", !normalizer->joins_chinese,
            "strip_accents", !normalizer->keeps_accents,
            "lowercase", !normalizer->cased,
        "pre_tokenizer", "type", "BertPreTokenizer",
        "post_processor", json_loads(template, 0, NULL),
        "decoder", "type", "WordPiece", "prefix", "##", "cleanup", true,
        "model",
            "type", "WordPiece",
            "unk_token", special_tokens[SPECIAL_UNK],
            "continuing_subword_prefix", "##",
            "max_input_chars_per_word", WORD_MAX_CHARACTERS,
            "vocab", describe_pieces(vocabulary));
    /* clang-format on */
}
