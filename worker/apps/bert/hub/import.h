/* Reads what Hugging Face's save_pretrained() wrote. Notices go to stderr. */
#pragma once

#include "worker/apps/bert/data/corpus.h"
#include "worker/apps/bert/model/model.h"

/* `path` is a config.json, or a folder that holds one. What it leaves out is as in BERT-base, with
 * the corpus's vocabulary size. */
enum status import_config(const char *path, const struct corpus *corpus, struct bert_config *config,
                          struct error *error);

/* Overwrites the weights of an initialized model. Heads that the folder lacks, and positions past
 * its last, stay as they were. */
enum status import_weights(const char *folder, struct bert_model *model, struct error *error);

/* Fails unless the folder's tokenizer gives the corpus's text the ids that it holds. The corpus
 * then inherits that tokenizer. */
enum status import_tokenizer(const char *folder, struct corpus *corpus, struct error *error);

/* For a checkpoint of this corpus: takes back the tokenizer that the run had inherited. */
void import_inherited_tokenizer(const char *folder, struct corpus *corpus);

/* The same as import_weights(), for any file that export_plane() wrote. */
enum status import_plane(const char *folder, const char *name, struct bert_model *model,
                         enum bert_plane plane, struct error *error);
