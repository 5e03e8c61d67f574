/* The files of a Hugging Face model's folder, besides its tokenizer's. */
#pragma once

#include "worker/apps/bert/data/tokenizer/files.h"

#define WEIGHTS_FILE "model.safetensors"
#define ADAPTER_FILE "adapter_config.json"

typedef enum status (*path_visitor)(const char *path, struct error *error);

/* Visits what the folder has under names that match a shell's pattern. It need not exist. */
enum status folder_visit(const char *folder, const char *pattern, path_visitor visit,
                         struct error *error);

/* A folder goes with all that it holds. Links are not followed. */
enum status path_remove(const char *path, struct error *error);
