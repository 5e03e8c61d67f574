/* YAML's merge key, "<<". */
#pragma once

#include "worker/bert/presets/yaml/tree.h"

/* Replaces a mapping's entries as written by those that it ends up with. Warns of a repeated key.
 */
enum status merge_resolve(const struct tree *tree, struct node *mapping, struct error *error);
