/* Parquet and Arrow, which PyArrow reads for us. One Python process serves all of the inputs'
 * tables in their order, since it is slow to start. A reader belongs to one thread. */
#pragma once

#include "worker/apps/bert/data/prepare/input/input_file.h"
#include "worker/apps/bert/text/read/lines.h"
#include "worker/apps/bert/text/read/python.h"

/* Set the first three members, and zero the rest. */
struct tables {
    const struct inputs *inputs;
    const char *field;
    bool only_check; /* their columns, and give no documents */

    struct python python;
    char *text;
    size_t capacity;
};

/* Visits each document of the next table, as document_visit() does, and keeps `*offset` at about
 * how many of its bytes have been read. `name` is the table's, for messages. */
enum status tables_read(struct tables *tables, const char *name, uint64_t *offset,
                        line_visitor visit, void *user, struct error *error);
void tables_close(struct tables *tables);
