/* Added tokens as tokenizer.json lists them. */
#pragma once

#include <jansson.h>

#include "worker/apps/bert/text/vocabulary.h"

/* NULL if memory runs out. */
json_t *added_to_json(const struct added_tokens *added);

/* As vocabulary_set_added(). Flags that are left out have Hugging Face's defaults. */
enum status added_from_json(struct vocabulary *vocabulary, const json_t *list, struct error *error);

/* False unless it is a whole number below VOCABULARY_MAX_SIZE, as an integer or a real. */
bool id_from_json(const json_t *value, uint32_t *id);
