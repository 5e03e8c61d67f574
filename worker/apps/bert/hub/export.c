#include "worker/apps/bert/hub/export.h"

#include <stdlib.h>
#include <string.h>

#include "worker/apps/bert/data/json_file.h"
#include "worker/apps/bert/data/tokenizer/tokenizer.h"
#include "worker/apps/bert/hub/folder.h"

/* What Transformers may take for part of a model. Each export writes the first few. */
static const char *const model_files[] = {
    CONFIG_FILE,
    WEIGHTS_FILE,
    SETTINGS_FILE,
    VOCABULARY_FILE,
    PIPELINE_FILE,
    ADDED_TOKENS_FILE,
    SPECIAL_TOKENS_FILE,
    ADAPTER_FILE,
    "adapter_model.safetensors",
    "model.safetensors.index.json",
    "model-*-of-*.safetensors",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "pytorch_model-*-of-*.bin",
    "tf_model.h5",
    "flax_model.msgpack",
};

enum {
    ALWAYS_WRITTEN = 4
};

/* A corpus keeps its vocabulary, so only a model with the same one can share its folder. */
static enum status check_corpus_safe(const char *folder, const struct corpus *corpus,
                                     struct error *error)
{
    if (!corpus_exists(folder) || path_same(folder, corpus->folder))
        return STATUS_OK;
    char path[PATH_MAX];
    TRY(path_join(path, folder, VOCABULARY_FILE, error));
    struct vocabulary theirs;
    const struct vocabulary *ours = &corpus->vocabulary;
    bool same = vocabulary_read(&theirs, path, error) == STATUS_OK &&
                theirs.text_length == ours->text_length &&
                memcmp(theirs.text, ours->text, ours->text_length) == 0;
    vocabulary_free(&theirs);
    return same ? STATUS_OK
                : FAIL(error, STATUS_ARGUMENT,
                       "%s exists, and is another corpus's; choose another --output", path);
}

static enum status visit_model_files(const char *folder, size_t first, path_visitor visit,
                                     struct error *error)
{
    for (size_t i = first; i < COUNT_OF(model_files); i++)
        if (strcmp(model_files[i], VOCABULARY_FILE) != 0 || !corpus_exists(folder))
            TRY(folder_visit(folder, model_files[i], visit, error));
    return STATUS_OK;
}

static enum status refuse_file(const char *path, struct error *error)
{
    return FAIL(error, STATUS_ARGUMENT,
                "%s exists; choose another --output, or give --overwrite to replace it", path);
}

enum status export_check_free(const char *folder, const struct corpus *corpus, struct error *error)
{
    TRY(check_corpus_safe(folder, corpus, error));
    return visit_model_files(folder, 0, refuse_file, error);
}

enum status export_clear(const char *folder, const struct corpus *corpus, struct error *error)
{
    TRY(check_corpus_safe(folder, corpus, error));
    return visit_model_files(folder, 0, path_remove, error);
}

/* A safetensors file's header. */
struct header {
    json_t *entries; /* NULL once memory has run out */
    json_int_t data_bytes;
};

static struct header header_start(void)
{
    return (struct header){json_pack("{s{ss}}", "__metadata__", "format", "pt"), 0};
}

/* Takes `shape`. */
static void header_add(struct header *header, const char *name, json_t *shape, uint64_t count)
{
    json_int_t start = header->data_bytes;
    header->data_bytes += (json_int_t)(count * sizeof(float));
    json_t *entry = json_pack("{ss so s[II]}", "dtype", "F32", "shape", shape, "data_offsets",
                              start, header->data_bytes);
    if (json_object_set_new(header->entries, name, entry) != 0) {
        json_decref(header->entries);
        header->entries = NULL;
    }
}

/* Spaces after the JSON align the tensors for readers that map the file. */
static enum status write_padded(struct new_file *file, const char *text, struct error *error)
{
    uint64_t length = strlen(text), padded = round_up(length, 8);
    TRY(new_file_write(file, &padded, sizeof padded, error));
    TRY(new_file_write(file, text, length, error));
    return new_file_write(file, "        ", padded - length, error);
}

/* Frees the header. */
static enum status header_write(struct header *header, struct new_file *file, struct error *error)
{
    char *text = json_dumps(header->entries, JSON_COMPACT);
    json_decref(header->entries);
    enum status status = text ? write_padded(file, text, error) : FAIL_MEMORY(error, file->path);
    free(text);
    return status;
}

static json_t *describe_shape(const struct bert_parameter *parameter)
{
    return json_pack(parameter->dimensions == 1 ? "[I]" : "[II]", (json_int_t)parameter->shape[0],
                     (json_int_t)parameter->shape[1]);
}

static enum status write_tensor(struct new_file *file, struct bert_model *model,
                                const struct bert_parameter *parameter, enum bert_plane plane,
                                struct error *error)
{
    float *values = calloc(parameter->count, sizeof *values);
    if (!values)
        return FAIL_MEMORY(error, parameter->name);
    enum status status =
        bert_model_read(model, parameter->name, plane, values, parameter->count, error);
    if (!status)
        status = new_file_write(file, values, parameter->count * sizeof *values, error);
    free(values);
    return status;
}

enum status export_plane(const char *folder, const char *name, struct bert_model *model,
                         enum bert_plane plane, struct error *error)
{
    struct new_file file;
    TRY(new_file_open(&file, folder, name, error));
    struct header header = header_start();
    for (int i = 0; i < bert_model_parameter_count(model); i++) {
        const struct bert_parameter *parameter = bert_model_parameter(model, i);
        header_add(&header, parameter->name, describe_shape(parameter), parameter->count);
    }
    enum status status = header_write(&header, &file, error);
    for (int i = 0; !status && i < bert_model_parameter_count(model); i++)
        status = write_tensor(&file, model, bert_model_parameter(model, i), plane, error);
    return new_file_close(&file, status, error);
}

enum status export_vectors(const char *folder, const char *name, const struct named_vector *vectors,
                           int count, struct error *error)
{
    struct new_file file;
    TRY(new_file_open(&file, folder, name, error));
    struct header header = header_start();
    for (int i = 0; i < count; i++)
        header_add(&header, vectors[i].name, json_pack("[I]", (json_int_t)vectors[i].count),
                   vectors[i].count);
    enum status status = header_write(&header, &file, error);
    for (int i = 0; !status && i < count; i++)
        status = new_file_write(&file, vectors[i].values, vectors[i].count * sizeof(float), error);
    return new_file_close(&file, status, error);
}

/* transformers_version gives the format. Without it, Transformers warns of a fault in any tokenizer
 * of over 100,000 tokens. */
static json_t *describe_model(const struct bert_config *config, const struct corpus *corpus)
{
    /* clang-format off */
    return json_pack("{s[s] ss si si si si si ss si si sf sf sf sf si sb ss ss}",
        "architectures", "BertForPreTraining",
        "model_type", "bert",
        "vocab_size", config->vocab_size,
        "hidden_size", config->hidden_size,
        "num_hidden_layers", config->num_hidden_layers,
        "num_attention_heads", config->num_attention_heads,
        "intermediate_size", config->intermediate_size,
        "hidden_act", config->hidden_act == BERT_GELU_TANH ? "gelu_new" : "gelu",
        "max_position_embeddings", config->max_position_embeddings,
        "type_vocab_size", config->type_vocab_size,
        "hidden_dropout_prob", config->hidden_dropout_prob,
        "attention_probs_dropout_prob", config->attention_probs_dropout_prob,
        "layer_norm_eps", config->layer_norm_eps,
        "initializer_range", config->initializer_range,
        "pad_token_id", (int)corpus->vocabulary.special[SPECIAL_PAD],
        "tie_word_embeddings", true,
        "transformers_version", "5.0.0",
        "gradsum_version", GRADSUM_VERSION_STRING);
    /* clang-format on */
}

enum status export_model(const char *folder, struct bert_model *model,
                         const struct bert_config *config, const struct corpus *corpus,
                         struct error *error)
{
    const struct vocabulary *own = &corpus->vocabulary, *inherited = &corpus->inherited;
    TRY(export_plane(folder, WEIGHTS_FILE, model, BERT_WEIGHTS, error));
    TRY(visit_model_files(folder, ALWAYS_WRITTEN, path_remove, error));
    TRY(file_save_json(folder, CONFIG_FILE, describe_model(config, corpus), error));
    TRY(tokenizer_save(folder, inherited->size ? inherited : own, config->max_position_embeddings,
                       error));
    TRY(file_save(folder, VOCABULARY_FILE, own->text, own->text_length, error));
    return folder_sync(folder, error);
}
