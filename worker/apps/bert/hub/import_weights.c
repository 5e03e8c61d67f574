/* Matches a model's parameters with the tensors of any of Hugging Face's BERT classes. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/files.h"
#include "common/base/log.h"
#include "worker/apps/bert/data/document.h"
#include "worker/apps/bert/hub/folder.h"
#include "worker/apps/bert/hub/import.h"
#include "worker/apps/bert/hub/safetensors.h"

#define INDEX_FILE WEIGHTS_FILE ".index.json"
#define POSITIONS "bert.embeddings.position_embeddings.weight"

enum {
    NAME_SIZE = 128,
    NAMES_SHOWN = 8,
};

/* Other spellings of the ends of names: TensorFlow's, and the twins of tied tensors. */
static const struct {
    const char *ours, *theirs;
} endings[] = {
    {"", ""},
    {"LayerNorm.weight", "LayerNorm.gamma"},
    {"LayerNorm.bias", "LayerNorm.beta"},
    {"bert.embeddings.word_embeddings.weight", "cls.predictions.decoder.weight"},
    {"cls.predictions.bias", "cls.predictions.decoder.bias"},
};

/* One file, or the shards that an index lists. */
struct weights {
    const char *path; /* of the file or the index */
    struct safetensors *files;
    size_t count;
};

/* For a notice. */
struct names {
    char text[NAMES_SHOWN * (NAME_SIZE + 2)];
    int count;
};

static void names_add(struct names *names, const char *name)
{
    size_t used = strlen(names->text);
    if (names->count < NAMES_SHOWN)
        snprintf(names->text + used, sizeof names->text - used, "%s%.*s", used ? ", " : "",
                 NAME_SIZE - 1, name);
    names->count++;
}

static void names_tell(const struct names *names, const char *path, const char *what)
{
    if (names->count > NAMES_SHOWN)
        log_warning("note: %s %s: %s and %d more", path, what, names->text,
                    names->count - NAMES_SHOWN);
    else if (names->count > 0)
        log_warning("note: %s %s: %s", path, what, names->text);
}

static bool ends_with(const char *text, const char *end)
{
    return strlen(text) >= strlen(end) && strcmp(text + strlen(text) - strlen(end), end) == 0;
}

static struct safetensors *file_with(const struct weights *weights, const char *name)
{
    for (size_t i = 0; i < weights->count; i++)
        if (json_object_get(weights->files[i].header, name))
            return &weights->files[i];
    return NULL;
}

/* Finds the file that has our tensor, and its name there. A bare BertModel's lack the prefix. */
static struct safetensors *find_name(const struct weights *weights, const char *ours,
                                     char theirs[NAME_SIZE])
{
    struct safetensors *file = NULL;
    for (size_t i = 0; i < COUNT_OF(endings) && !file; i++) {
        if (!ends_with(ours, endings[i].ours))
            continue;
        int stem = (int)(strlen(ours) - strlen(endings[i].ours));
        snprintf(theirs, NAME_SIZE, "%.*s%s", stem, ours, endings[i].theirs);
        if (starts_with(theirs, "bert.") && !file_with(weights, theirs))
            memmove(theirs, theirs + strlen("bert."), strlen(theirs) - strlen("bert.") + 1);
        file = file_with(weights, theirs);
    }
    return file;
}

static const char *shape_text(char text[64], int dimensions, const int64_t shape[2])
{
    snprintf(text, 64, dimensions == 1 ? "[%" PRId64 "]" : "[%" PRId64 ", %" PRId64 "]", shape[0],
             shape[1]);
    return text;
}

static enum status check_shape(const struct safetensors *file, const struct stored_tensor *tensor,
                               const struct bert_parameter *parameter, struct error *error)
{
    bool same_rows = tensor->dimensions == parameter->dimensions &&
                     (tensor->dimensions == 1 || tensor->shape[1] == parameter->shape[1]);
    if (same_rows && tensor->shape[0] == parameter->shape[0])
        return STATUS_OK;
    if (same_rows && tensor->shape[0] < parameter->shape[0] &&
        strcmp(parameter->name, POSITIONS) == 0) {
        log_warning("note: %s has %" PRId64 " positions; the other %" PRId64 " start afresh",
                    file->path, tensor->shape[0], parameter->shape[0] - tensor->shape[0]);
        return STATUS_OK;
    }
    char theirs[64], ours[64];
    return FAIL(error, STATUS_MISMATCH, "%s: %s is %s, but the model's " CONFIG_FILE " makes it %s",
                file->path, tensor->name, shape_text(theirs, tensor->dimensions, tensor->shape),
                shape_text(ours, parameter->dimensions, parameter->shape));
}

static enum status load_parameter(const struct safetensors *file, const char *name,
                                  struct bert_model *model, enum bert_plane plane,
                                  const struct bert_parameter *parameter, struct error *error)
{
    struct stored_tensor tensor;
    TRY(safetensors_find(file, name, &tensor, error));
    TRY(check_shape(file, &tensor, parameter, error));
    uint64_t count = parameter->count;
    float *values = calloc(count, sizeof *values);
    if (!values)
        return FAIL_MEMORY(error, name);
    enum status status = STATUS_OK;
    if (tensor.count < count)
        status = bert_model_read(model, parameter->name, plane, values, count, error);
    if (!status)
        status = safetensors_read(file, &tensor, values, error);
    if (!status)
        status = bert_model_write(model, parameter->name, plane, values, count, error);
    free(values);
    return status;
}

/* Transformers unties a twin that differs. Each twin that is checked leaves the header. */
static enum status check_twin(struct safetensors *file, struct bert_model *model,
                              enum bert_plane plane, const struct bert_parameter *parameter,
                              const char *twin, struct error *error)
{
    struct stored_tensor tensor;
    TRY(safetensors_find(file, twin, &tensor, error));
    TRY(check_shape(file, &tensor, parameter, error));
    uint64_t count = parameter->count;
    float *values = calloc(2 * count, sizeof *values);
    if (!values)
        return FAIL_MEMORY(error, twin);
    enum status status = bert_model_read(model, parameter->name, plane, values, count, error);
    if (!status)
        status = safetensors_read(file, &tensor, values + count, error);
    for (uint64_t i = 0; !status && i < count; i++)
        if (values[i] != values[count + i])
            status =
                FAIL(error, STATUS_UNSUPPORTED, "%s: %s differs from %s, but they are tied here",
                     file->path, twin, parameter->name);
    free(values);
    json_object_del(file->header, twin);
    return status;
}

/* Another task's head lies outside these, and cannot change what pretraining computes. */
static bool is_within_bert(const char *name)
{
    static const char *const parts[] = {"bert.", "cls.", "embeddings.", "encoder.", "pooler."};
    for (size_t i = 0; i < COUNT_OF(parts); i++)
        if (starts_with(name, parts[i]))
            return true;
    return false;
}

static enum status check_leftovers(const struct safetensors *file, struct error *error)
{
    struct names unused = {0};
    const char *name;
    json_t *entry;
    json_object_foreach (file->header, name, entry) {
        /* Older versions of Transformers saved these constants. */
        if (ends_with(name, "embeddings.position_ids") ||
            ends_with(name, "embeddings.token_type_ids"))
            continue;
        if (is_within_bert(name))
            return FAIL(error, STATUS_UNSUPPORTED,
                        "%s has %.200s, which the BERT of its " CONFIG_FILE
                        " lacks; to go on without it, load and save the model with Transformers",
                        file->path, name);
        names_add(&unused, name);
    }
    names_tell(&unused, file->path, "has tensors that pretraining does not use");
    return STATUS_OK;
}

/* Each tensor that is taken leaves the header. */
static enum status load_all(const struct weights *weights, struct bert_model *model,
                            enum bert_plane plane, struct error *error)
{
    struct names fresh = {0};
    for (int i = 0; i < bert_model_parameter_count(model); i++) {
        const struct bert_parameter *parameter = bert_model_parameter(model, i);
        const char *ours = parameter->name;
        char theirs[NAME_SIZE];
        struct safetensors *file = find_name(weights, ours, theirs);
        if (file) {
            TRY(load_parameter(file, theirs, model, plane, parameter, error));
            json_object_del(file->header, theirs);
            if ((file = find_name(weights, ours, theirs)))
                TRY(check_twin(file, model, plane, parameter, theirs, error));
        } else if (starts_with(ours, "cls.") || starts_with(ours, "bert.pooler.")) {
            names_add(&fresh, ours);
        } else {
            return FAIL(error, STATUS_MISMATCH, "%s lacks %s; does it go with its " CONFIG_FILE "?",
                        weights->path, ours);
        }
    }
    names_tell(&fresh, weights->path, "lacks parts of the heads, which start afresh");
    for (size_t i = 0; i < weights->count; i++)
        TRY(check_leftovers(&weights->files[i], error));
    return STATUS_OK;
}

/* A pickle can run any code when it is read, so converting one is left to PyTorch. */
static enum status refuse_other_forms(const char *folder, struct error *error)
{
    static const char *const others[] = {"pytorch_model.bin", "pytorch_model.bin.index.json"};
    for (size_t i = 0; i < COUNT_OF(others); i++) {
        if (folder_has(folder, others[i]))
            return FAIL(error, STATUS_UNSUPPORTED,
                        "%s has %s, but no " WEIGHTS_FILE "; make one with:\n"
                        "  python -c 'import sys, transformers as t; d = sys.argv[1]; "
                        "t.BertForPreTraining.from_pretrained(d)"
                        ".save_pretrained(d)' '%s'",
                        folder, others[i], strchr(folder, '\'') ? "FOLDER" : folder);
    }
    return STATUS_OK;
}

enum status import_plane(const char *folder, const char *name, struct bert_model *model,
                         enum bert_plane plane, struct error *error)
{
    char path[PATH_MAX];
    TRY(path_join(path, folder, name, error));
    struct safetensors file;
    enum status status = safetensors_open(&file, path, error);
    if (!status)
        status = load_all(&(struct weights){path, &file, 1}, model, plane, error);
    safetensors_close(&file);
    return status;
}

/* `paths` has the shards' paths as its keys. */
static enum status list_shards(const char *folder, const struct document *index, json_t *paths,
                               struct error *error)
{
    const char *tensor;
    json_t *shard;
    json_object_foreach (document_get(index, "weight_map"), tensor, shard) {
        char path[PATH_MAX];
        if (!json_is_string(shard))
            return document_refuse(index, "weight_map", "it must name each tensor's file", error);
        TRY(path_join(path, folder, json_string_value(shard), error));
        if (json_object_set_new_nocheck(paths, path, json_null()) != 0)
            return FAIL_MEMORY(error, index->path);
    }
    return STATUS_OK;
}

static enum status load_shards(const char *index, json_t *paths, struct bert_model *model,
                               struct error *error)
{
    struct weights weights = {index, calloc(json_object_size(paths) + 1, sizeof *weights.files), 0};
    enum status status = weights.files ? STATUS_OK : FAIL_MEMORY(error, index);
    for (void *at = json_object_iter(paths); at && !status; at = json_object_iter_next(paths, at))
        status = safetensors_open(&weights.files[weights.count++], json_object_iter_key(at), error);
    if (!status)
        status = load_all(&weights, model, BERT_WEIGHTS, error);
    for (size_t i = 0; i < weights.count; i++)
        safetensors_close(&weights.files[i]);
    free(weights.files);
    return status;
}

static enum status import_shards(const char *folder, struct bert_model *model, struct error *error)
{
    char path[PATH_MAX];
    TRY(path_join(path, folder, INDEX_FILE, error));
    struct document index;
    json_t *paths = json_object();
    enum status status = document_read(&index, path, CONFIG_MAX_BYTES, error);
    if (!status)
        status = list_shards(folder, &index, paths, error);
    if (!status)
        status = load_shards(path, paths, model, error);
    json_decref(paths);
    document_free(&index);
    return status;
}

enum status import_weights(const char *folder, struct bert_model *model, struct error *error)
{
    if (folder_has(folder, ADAPTER_FILE))
        return FAIL(error, STATUS_UNSUPPORTED,
                    "%s/" ADAPTER_FILE " describes an adapter, which Transformers would apply; "
                    "merge it into the model first",
                    folder);
    if (!folder_has(folder, WEIGHTS_FILE) && folder_has(folder, INDEX_FILE))
        return import_shards(folder, model, error);
    if (!folder_has(folder, WEIGHTS_FILE))
        TRY(refuse_other_forms(folder, error));
    return import_plane(folder, WEIGHTS_FILE, model, BERT_WEIGHTS, error);
}
