/* Saves a model and its tokenizer as a folder that Hugging Face's from_pretrained() loads. */
#pragma once

#include "worker/apps/bert/data/corpus.h"
#include "worker/apps/bert/model/model.h"

/* Fails if the folder has any file of a model's, ours or not. */
enum status export_check_free(const char *folder, const struct corpus *corpus, struct error *error);

/* Removes those files. */
enum status export_clear(const char *folder, const struct corpus *corpus, struct error *error);

/* Each file appears whole. The weights come first, so a full disk changes nothing. Files that
 * Transformers would take in place of ours are removed. */
enum status export_model(const char *folder, struct bert_model *model,
                         const struct bert_config *config, const struct corpus *corpus,
                         struct error *error);

/* One safetensors file, with a tensor for each parameter. */
enum status export_plane(const char *folder, const char *name, struct bert_model *model,
                         enum bert_plane plane, struct error *error);

struct named_vector {
    const char *name;
    const float *values;
    uint64_t count;
};

/* One safetensors file, of vectors in host memory. */
enum status export_vectors(const char *folder, const char *name, const struct named_vector *vectors,
                           int count, struct error *error);
