/* Options from a preset, for any command's table. */
#pragma once

#include "common/base/cli.h"
#include "worker/apps/bert/presets/load.h"

/* Looks for keys that have lost their indentation, in the chosen preset or, if that is NULL, in
 * all. It does not know which keys are options, so those at the top level get only a warning. */
enum status presets_check_layout(const json_t *root, const json_t *chosen, struct error *error);

/* As cli_parse(), with --config-file and --config added to the table. Each option that the command
 * line leaves out is taken from that preset's "train" section. Texts last until the program ends.
 */
void preset_parse(const struct cli_command *command, int argc, char **argv);
