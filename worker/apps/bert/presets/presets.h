/* A file of presets: a mapping from each preset's name to its sections, such as "train". */
#pragma once

#include "common/base/cli.h"
#include "worker/apps/bert/presets/load.h"

/* What the command line asked for. Either may be NULL. */
struct preset_choice {
    const char *file, *name;
};

enum {
    PRESET_OPTION_COUNT = 2
};

/* Writes the entries for --config-file and --config into a command's table. */
void preset_choice_options(struct preset_choice *choice,
                           struct cli_option options[PRESET_OPTION_COUNT]);

/* Reads a file, or the shipped presets if it is NULL. Whatever the result, the caller releases the
 * node `*root`. */
enum status presets_read(const char *file, json_t **root, struct error *error);

/* The preset is a mapping, and lasts as long as the root. */
enum status presets_find(const json_t *root, const char *name, const json_t **preset,
                         struct error *error);
