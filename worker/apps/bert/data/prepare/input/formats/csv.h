/* CSV and TSV: the first row names the columns, and in each other row one column is a document. */
#pragma once

#include <csv.h>

#include "worker/apps/bert/text/read/lines.h"

/* Set the first four members, and zero the rest. It belongs to one thread. */
struct csv {
    const char *name; /* the file's, for messages */
    const char *field;
    line_visitor visit; /* is given each document, as by document_visit() */
    void *user;

    struct csv_parser parser;
    size_t width, wanted; /* the header's columns, and which of them from 1; 0 until known */
    char names[200];      /* the header's, for messages */

    /* The row that is being read. */
    size_t columns, filled; /* so far, and up to the last that is not empty */
    uint64_t first_line;
    char *held, *text; /* its lines, and its document */
    size_t held_length, held_capacity, text_length, text_capacity;
    bool row_ended;

    enum status status; /* libcsv's callbacks cannot fail */
    struct error *error;
};

/* The first line must not be blank. */
enum status csv_add(struct csv *csv, const struct line *line, struct error *error);

/* Says that the last line has been added. */
enum status csv_end(struct csv *csv, struct error *error);
void csv_close(struct csv *csv);
