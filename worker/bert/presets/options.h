/* Options from a preset, for any command's table. */
#pragma once

#include "common/base/cli.h"

/* As cli_parse(), with --config-file and --config added to the table. Each option that the command
 * line leaves out is taken from that preset's "train" section. Texts last until the program ends.
 */
void preset_parse(const struct cli_command *command, int argc, char **argv);
