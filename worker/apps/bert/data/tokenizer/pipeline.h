/* tokenizer.json, in which Hugging Face's tokenizers library keeps a whole pipeline. */
#pragma once

#include "worker/apps/bert/data/document.h"
#include "worker/apps/bert/text/vocabulary.h"

#define PIPELINE_MAX_BYTES (64 * MIB)

/* Builds a zeroed vocabulary from the pieces and the normalizer. Fails unless the pipeline cuts
 * text as BERT's does. */
enum status pipeline_read(struct vocabulary *vocabulary, const struct document *pipeline,
                          struct error *error);

/* Fails if it puts other tokens around a pair of texts than BERT's does. */
enum status pipeline_check_template(const struct vocabulary *vocabulary,
                                    const struct document *pipeline, struct error *error);

/* Reads three settings that tokenizer.json and tokenizer_config.json both have, under these keys.
 * The defaults are BertTokenizer's. */
enum status normalizer_read(struct normalizer *normalizer, const struct document *document,
                            const char *lowercase, const char *strip_accents, const char *chinese,
                            struct error *error);

/* NULL if memory runs out. */
json_t *pipeline_describe(const struct vocabulary *vocabulary);
