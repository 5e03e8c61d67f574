/* The subcommands of gradsum-bert. Each takes its own name as argv[0], and exits by itself after
 * --help or a mistake on the command line. */
#pragma once

#include "common/base/status.h"

enum status prepare_command(int argc, char **argv, struct error *error);
enum status presets_command(int argc, char **argv, struct error *error);
enum status tokenize_command(int argc, char **argv, struct error *error);
enum status train_command(int argc, char **argv, struct error *error);
