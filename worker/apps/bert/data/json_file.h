/* Saves JSON as a file that appears whole or not at all. */
#pragma once

#include <jansson.h>

#include "common/base/files.h"

/* Takes over `value`, which is NULL if memory ran out while it was built. */
enum status file_save_json(const char *folder, const char *name, json_t *value,
                           struct error *error);
