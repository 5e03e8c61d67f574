/* The files of a Hugging Face model's folder, besides the vocabulary, which is named as a corpus's.
 */
#pragma once

#define WEIGHTS_FILE "model.safetensors"
#define CONFIG_FILE "config.json"
#define TOKENIZER_FILE "tokenizer_config.json"
