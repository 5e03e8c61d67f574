/* The one reader for text that users supply. It yields checked UTF-8 lines from UTF-8, or from
 * UTF-16 with a byte order mark, whatever the line ends, compressed or not. A reader belongs to
 * one thread. */
#pragma once

#include <stdbool.h>

#include "common/base/status.h"

#define LINE_MAX_BYTES (64 * MIB)

/* The text has no line end, is followed by a zero byte or LF, and is valid only during the visit.
 */
struct line {
    const char *text;
    size_t length;
    uint64_t number; /* from 1 */
    uint64_t offset; /* about how many bytes of the file have been read */
};

typedef enum status (*line_visitor)(void *user, const struct line *line, struct error *error);

/* What messages call a path. */
static inline const char *lines_name(const char *path)
{
    return strcmp(path, "-") == 0 ? "stdin" : path;
}

/* Calls `visit` for each line, until the file ends or a visit fails. The path "-" is stdin. */
enum status lines_read(const char *path, line_visitor visit, void *user, struct error *error);

/* The same, for a file that messages are to call `name`. It also stops once `*has_enough`. */
enum status lines_read_until(const char *path, const char *name, line_visitor visit, void *user,
                             const bool *has_enough, struct error *error);

/* Reads a small file, such as a config.json, at once. Each line ends with LF, and the text with a
 * zero byte. Whatever the result, the caller frees `*text`. */
enum status lines_read_all(const char *path, uint64_t max_bytes, char **text, size_t *length,
                           struct error *error);

/* Whether it holds only spaces and tabs. */
bool line_is_blank(const struct line *line);
