/* Tells the first row of CSV or TSV from prose, by its looks alone. Any thread may call. */
#pragma once

#include <stdbool.h>

/* Whichever of tab, comma, semicolon and bar it has most of, or else a byte that UTF-8 lacks. */
unsigned char header_delimiter(const char *line);

/* Whether it is a row of names, of which one is `field`. */
bool header_has_column(const char *line, const char *field);

/* The delimiter if it is a row of two or more words such as id or page_title, or else 0. */
int header_of_words(const char *line);

/* Whether the line after such a row is another. */
bool header_is_followed_by(int delimiter, const char *line);
