/* Reads a small file that a user wrote, such as a preset or a config.json, all at once. */
#pragma once

#include "common/base/status.h"

/* Takes whatever lines_read() does, and ends each line with LF and the text with a zero byte.
 * Whatever the result, the caller frees `*text`. */
enum status whole_text_read(const char *path, uint64_t max_bytes, char **text, size_t *length,
                            struct error *error);
