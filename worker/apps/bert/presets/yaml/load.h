/* libyaml's document loader, with limits and with errors that give their line. */
#pragma once

#include "worker/apps/bert/presets/yaml/tree.h"

/* Loads the tree's document, and makes its nodes, with their lines but not yet their meanings. */
enum status tree_load(struct tree *tree, const char *text, size_t length, struct error *error);

enum status tree_check_size(const struct tree *tree, size_t values, size_t bytes, int line,
                            struct error *error);
