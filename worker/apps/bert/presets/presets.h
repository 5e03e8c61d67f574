/* A file of presets: a mapping from each preset's name to its sections, such as "train". */
#pragma once

#include "common/base/cli.h"
#include "worker/apps/bert/presets/yaml/tree.h"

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

/* Reads a file, or the shipped presets if it is NULL. Whatever the result, the tree must be freed.
 */
enum status presets_read(struct tree *tree, const char *file, struct error *error);

/* The preset is a mapping. */
enum status presets_find(const struct tree *tree, const char *name, const struct node **preset,
                         struct error *error);
