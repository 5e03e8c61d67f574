/* Strict parsers for what people type. Each takes the whole text or returns false. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

bool parse_integer(const char *text, int64_t *value);

/* A finite decimal number, such as 0.5 or 1e-4. */
bool parse_number(const char *text, double *value);

/* Bytes, or a whole number of K, M or G in powers of 1024; "64M", "64MB" and "64MiB" are equal. */
bool parse_size(const char *text, uint64_t *bytes);

/* Finds `text`, in any letter case, in a list that ends with NULL. */
bool parse_choice(const char *text, const char *const *choices, int *index);

/* 0 or 1, false or true, no or yes, off or on. */
bool parse_flag(const char *text, bool *value);
