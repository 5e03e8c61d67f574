/* Tells a file that is not text by its head: its first bytes. Any thread may call. */
#pragma once

#include "common/base/status.h"

#define HEAD_STARTS_WITH(head, size, literal) \
    ((size) >= sizeof(literal) - 1 && memcmp((head), (literal), sizeof(literal) - 1) == 0)

/* Parquet, or Arrow's file or stream format. */
static inline bool head_is_table(const char *head, size_t size)
{
    return HEAD_STARTS_WITH(head, size, "PAR1\x15") || HEAD_STARTS_WITH(head, size, "ARROW1\0") ||
           HEAD_STARTS_WITH(head, size, "\xff\xff\xff\xff");
}

/* Fails, saying what the file is, unless it may be text in an encoding of single bytes. */
enum status refuse_if_binary(const char *name, const char *head, size_t size, struct error *error);
