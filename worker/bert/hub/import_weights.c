/* Matches a model's parameters with the tensors of any of Hugging Face's BERT classes. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/files.h"
#include "common/base/log.h"
#include "worker/bert/hub/folder.h"
#include "worker/bert/hub/import.h"
#include "worker/bert/hub/safetensors.h"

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

/* Finds the name that the file has for ours. A bare BertModel's names lack the prefix. */
static bool find_name(const struct safetensors *file, const char *ours, char theirs[NAME_SIZE])
{
    for (size_t i = 0; i < COUNT_OF(endings); i++) {
        if (!ends_with(ours, endings[i].ours))
            continue;
        int stem = (int)(strlen(ours) - strlen(endings[i].ours));
        snprintf(theirs, NAME_SIZE, "%.*s%s", stem, ours, endings[i].theirs);
        if (starts_with(theirs, "bert.") && !json_object_get(file->header, theirs))
            memmove(theirs, theirs + strlen("bert."), strlen(theirs) - strlen("bert.") + 1);
        if (json_object_get(file->header, theirs))
            return true;
    }
    return false;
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
static enum status load_all(struct safetensors *file, struct bert_model *model,
                            enum bert_plane plane, struct error *error)
{
    struct names fresh = {0};
    for (int i = 0; i < bert_model_parameter_count(model); i++) {
        const struct bert_parameter *parameter = bert_model_parameter(model, i);
        const char *ours = parameter->name;
        char theirs[NAME_SIZE];
        if (find_name(file, ours, theirs)) {
            TRY(load_parameter(file, theirs, model, plane, parameter, error));
            json_object_del(file->header, theirs);
            if (find_name(file, ours, theirs))
                TRY(check_twin(file, model, plane, parameter, theirs, error));
        } else if (starts_with(ours, "cls.") || starts_with(ours, "bert.pooler.")) {
            names_add(&fresh, ours);
        } else {
            return FAIL(error, STATUS_MISMATCH, "%s lacks %s; does it go with its " CONFIG_FILE "?",
                        file->path, ours);
        }
    }
    names_tell(&fresh, file->path, "lacks parts of the heads, which start afresh");
    return check_leftovers(file, error);
}

/* A pickle can run any code when it is read, so converting one is left to PyTorch. */
static enum status refuse_other_forms(const char *folder, struct error *error)
{
    static const char *const others[] = {"pytorch_model.bin", "pytorch_model.bin.index.json",
                                         WEIGHTS_FILE ".index.json"};
    for (size_t i = 0; i < COUNT_OF(others); i++) {
        if (folder_has(folder, others[i]))
            return FAIL(error, STATUS_UNSUPPORTED,
                        "%s has %s, but no " WEIGHTS_FILE "; make one with:\n"
                        "  python -c 'import sys, transformers as t; d = sys.argv[1]; "
                        "t.BertForPreTraining.from_pretrained(d)"
                        ".save_pretrained(d, max_shard_size=\"1000GB\")' '%s'",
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
        status = load_all(&file, model, plane, error);
    safetensors_close(&file);
    return status;
}

enum status import_weights(const char *folder, struct bert_model *model, struct error *error)
{
    if (folder_has(folder, ADAPTER_FILE))
        return FAIL(error, STATUS_UNSUPPORTED,
                    "%s/" ADAPTER_FILE " describes an adapter, which Transformers would apply; "
                    "merge it into the model first",
                    folder);
    if (!folder_has(folder, WEIGHTS_FILE))
        TRY(refuse_other_forms(folder, error));
    return import_plane(folder, WEIGHTS_FILE, model, BERT_WEIGHTS, error);
}
