/* The formats in which text comes, and how a file's is told. */
#pragma once

#include "worker/apps/bert/data/prepare/options.h"
#include "worker/apps/bert/text/read/lines.h"

enum format {
    FORMAT_UNKNOWN, /* only blank lines have come */
    FORMAT_PLAIN,
    FORMAT_ARTICLES, /* WikiExtractor's <doc> */
    FORMAT_JSON,
    FORMAT_CSV,   /* or TSV */
    FORMAT_TABLE, /* Parquet or Arrow */
};

static inline bool format_has_records(enum format format)
{
    return format != FORMAT_UNKNOWN && format != FORMAT_PLAIN;
}

/* Judges a text file by its name and its first line that is not blank, and refuses one that is not
 * text to train on. */
enum status format_detect(const char *name, const struct line *first,
                          const struct prepare_options *options, enum format *format,
                          struct error *error);

/* Visits the lines of a document that are not empty, and then an empty one. A zero byte follows
 * `text`. */
enum status document_visit(const char *text, size_t size, line_visitor visit, void *user,
                           struct error *error);
