/* A config.json, as the shape of a model that computes what Hugging Face's would. */
#include <inttypes.h>
#include <string.h>
#include <sys/stat.h>

#include "common/base/files.h"
#include "common/base/log.h"
#include "worker/apps/bert/data/document.h"
#include "worker/apps/bert/hub/folder.h"
#include "worker/apps/bert/hub/import.h"

/* Transformers' names for the same function. */
#define TANH_GELUS \
    "\"gelu_new\", \"gelu_pytorch_tanh\", \"gelu_python_tanh\", \"gelu_fast\", \"gelu_accurate\""

static const struct fixed_key fixed_keys[] = {
    {"model_type", "[\"bert\"]", "only \"bert\" can be trained"},
    {"hidden_act", "[\"gelu\", \"gelu_python\", " TANH_GELUS "]",
     "the only activations are the exact \"gelu\" and its tanh form, \"gelu_new\""},
    {"position_embedding_type", "[\"absolute\", null]", "positions can only be \"absolute\""},
    {"is_decoder", "[false, null]", "attention always looks both ways"},
    {"is_encoder_decoder", "[false, null]", "the model is an encoder alone"},
    {"directionality", "[\"bidi\"]", "attention always looks both ways"},
    {"pooler_type", "[\"first_token_transform\"]", "the pooler transforms the first token"},
    {"use_relative_position", "[false, null]", "positions can only be absolute"},
    {"add_cross_attention", "[false, null]", "the model has no cross-attention"},
    {"tie_word_embeddings", "[true]", "the decoder is always tied to the word embeddings"},
    {"pruned_heads", "[{}, null]", "every layer has all its heads"},
};

static const char other_keys[] =
    /* Those that are read. */
    "vocab_size hidden_size num_hidden_layers num_attention_heads intermediate_size "
    "max_position_embeddings type_vocab_size hidden_dropout_prob attention_probs_dropout_prob "
    "layer_norm_eps initializer_range embedding_size tokenizer_class "
    /* Descriptions. */
    "architectures *_version name_or_path model_name language name "
    "*_token_id eos_token_ids "
    /* How Transformers stores and runs the model, and what it returns. */
    "dtype torch_dtype use_bfloat16 torchscript attn_implementation chunk_size_feed_forward "
    "gradient_checkpointing use_cache return_dict output_attentions output_hidden_states "
    "output_past tf_legacy_loss tie_encoder_decoder cross_attention_hidden_size "
    /* Google's files have these, and Google's code does not read them. */
    "pooler_fc_size pooler_num_attention_heads pooler_num_fc_layers pooler_size_per_head "
    /* Other tasks' heads. */
    "classifier_dropout finetuning_task id2label label2id num_labels problem_type "
    "task_specific_params sbert_ce_default_activation_function sentence_transformers "
    /* Generating text: Transformers 4 wrote these for every model. */
    "bad_words_ids begin_suppress_tokens diversity_penalty do_sample early_stopping "
    "encoder_no_repeat_ngram_size exponential_decay_length_penalty length_penalty max_length "
    "min_length no_repeat_ngram_size num_beam_groups num_beams num_return_sequences output_scores "
    "prefix remove_invalid_values repetition_penalty return_dict_in_generate suppress_tokens "
    "temperature top_k top_p typical_p";

/* Transformers saves any attribute that a script has set, and its BERT reads few of them. These
 * it reads, or they tell of weights that were trained by other code. */
static const char suspect_keys[] =
    "auto_map *_config configuration_files transformers_weights *causal* *attention* *attn* "
    "*window* *layer* *norm* ln_* *_ln *_ln_* *position* *relative* *rope* *rotary* *alibi* "
    "*embed* *hidden* *_act *activation* *bias* *expert* *moe* *head* *ffn* *glu*";

/* One of the two targets is set. */
struct field {
    const char *key;
    int *integer;
    double *number;
};

static enum status read_field(const struct document *document, const struct field *field,
                              struct error *error)
{
    const json_t *value = json_object_get(document->root, field->key);
    double number = json_number_value(value);
    if (!json_is_number(value))
        return document_refuse(document, field->key, "must be a number", error);
    if (field->number) {
        *field->number = number;
        return STATUS_OK;
    }
    if (number < 1 || number > INT_MAX || number != (int)number)
        return document_refuse(document, field->key, "must be a whole number from 1 to 2^31 - 1",
                               error);
    *field->integer = (int)number;
    return STATUS_OK;
}

static enum status read_fields(const struct document *document, struct bert_config *config,
                               struct error *error)
{
    const struct field fields[] = {
        {"vocab_size", .integer = &config->vocab_size},
        {"hidden_size", .integer = &config->hidden_size},
        {"num_hidden_layers", .integer = &config->num_hidden_layers},
        {"num_attention_heads", .integer = &config->num_attention_heads},
        {"intermediate_size", .integer = &config->intermediate_size},
        {"max_position_embeddings", .integer = &config->max_position_embeddings},
        {"type_vocab_size", .integer = &config->type_vocab_size},
        {"hidden_dropout_prob", .number = &config->hidden_dropout_prob},
        {"attention_probs_dropout_prob", .number = &config->attention_probs_dropout_prob},
        {"layer_norm_eps", .number = &config->layer_norm_eps},
        {"initializer_range", .number = &config->initializer_range},
    };
    bool any = json_object_get(document->root, "model_type");
    for (size_t i = 0; i < COUNT_OF(fields); i++) {
        if (!json_object_get(document->root, fields[i].key))
            continue;
        TRY(read_field(document, &fields[i], error));
        any = true;
    }
    if (!any)
        return FAIL(error, STATUS_ARGUMENT,
                    "%s has no model_type, hidden_size or the like; is it a model's " CONFIG_FILE
                    "?",
                    document->path);
    return STATUS_OK;
}

/* The model's complaints begin with the name of the field. */
static enum status check_shape(const struct document *document, const struct bert_config *config,
                               struct error *error)
{
    if (bert_config_check(config, error) == STATUS_OK)
        return STATUS_OK;
    char key[64];
    snprintf(key, sizeof key, "%.*s", (int)strcspn(error->message, " "), error->message);
    return document_blame(document, key, error);
}

static enum status check_vocabulary_size(const struct document *document, uint32_t size,
                                         const struct corpus *corpus, struct error *error)
{
    uint32_t needed = corpus->vocabulary.size;
    if (size < needed) {
        error_set(error, STATUS_MISMATCH,
                  "vocab_size is %" PRIu32 ", but %s has a vocabulary of %" PRIu32
                  " tokens; prepare the text with the model's vocabulary, or raise vocab_size",
                  size, corpus->folder, needed);
        return document_blame(document, "vocab_size", error);
    }
    /* Rounding the size up for the GPU's sake is common, and harmless. */
    if (size > round_up(needed, 128))
        log_warning("note: %s has a vocab_size of %" PRIu32 ", of which %s uses only %" PRIu32,
                    document->path, size, corpus->folder, needed);
    return STATUS_OK;
}

static enum status interpret(const struct document *document, const struct corpus *corpus,
                             struct bert_config *config, struct error *error)
{
    *config = bert_config_of_size(BERT_BASE, (int)corpus->vocabulary.size);
    TRY(document_check_fixed(document, fixed_keys, COUNT_OF(fixed_keys), error));
    TRY(read_fields(document, config, error));
    if (document_is_among(document, "hidden_act", "[" TANH_GELUS "]"))
        config->hidden_act = BERT_GELU_TANH;
    /* In a file that someone typed, any unknown key may be a slip. */
    bool is_saved =
        document_get(document, "model_type") &&
        (document_get(document, "transformers_version") || document_get(document, "architectures"));
    TRY(document_check_known(document, fixed_keys, COUNT_OF(fixed_keys), other_keys,
                             is_saved ? suspect_keys : "*", error));
    const json_t *width = document_get(document, "embedding_size");
    if (width && json_number_value(width) != config->hidden_size)
        return document_refuse(document, "embedding_size", "must equal hidden_size", error);
    TRY(check_shape(document, config, error));
    return check_vocabulary_size(document, (uint32_t)config->vocab_size, corpus, error);
}

enum status import_config(const char *path, const struct corpus *corpus, struct bert_config *config,
                          struct error *error)
{
    char inside[PATH_MAX];
    struct stat info;
    if (stat(path, &info) == 0 && S_ISDIR(info.st_mode)) {
        TRY(path_join(inside, path, CONFIG_FILE, error));
        path = inside;
    }
    struct document document;
    enum status status = document_read(&document, path, CONFIG_MAX_BYTES, error);
    if (!status)
        status = interpret(&document, corpus, config, error);
    document_free(&document);
    return status;
}
