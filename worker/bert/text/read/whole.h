/* Reads a small file that a user wrote, such as a preset or a config.json, all at once. */
#pragma once

#include "common/base/status.h"

#define WHOLE_TEXT_MAX_BYTES (4 * MIB)

/* Checked UTF-8 with no byte order mark. Every line ends with LF and keeps its number, and a zero
 * byte follows the last. */
struct whole_text {
    char *text;
    size_t length;
};

/* Takes whatever lines_read() does. After success the caller frees `whole->text`. */
enum status whole_text_read(const char *path, struct whole_text *whole, struct error *error);
