/* The files from which Transformers loads a tokenizer. */
#pragma once

#include <sys/stat.h>

#include "common/base/files.h"

#define CONFIG_FILE "config.json"
#define SETTINGS_FILE "tokenizer_config.json"
#define PIPELINE_FILE "tokenizer.json"
#define VOCABULARY_FILE "vocab.txt"
#define ADDED_TOKENS_FILE "added_tokens.json"
#define SPECIAL_TOKENS_FILE "special_tokens_map.json"

/* A link that leads nowhere counts, so that reading it fails and names it. */
static inline bool folder_has(const char *folder, const char *name)
{
    char path[PATH_MAX];
    struct stat info;
    return !path_join(path, folder, name, &(struct error){0}) && lstat(path, &info) == 0;
}
