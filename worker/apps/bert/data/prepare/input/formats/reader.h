/* Reads the inputs, one after another, in whatever format each has. It does the part of the work
 * that must go in order, and leaves the lines of JSON and of <doc> for any thread to decode. A
 * reader belongs to one thread. */
#pragma once

#include "worker/apps/bert/data/prepare/input/formats/csv.h"
#include "worker/apps/bert/data/prepare/input/formats/format.h"
#include "worker/apps/bert/data/prepare/input/formats/tables.h"

struct input_reader {
    const struct prepare_options *options;
    line_visitor visit;
    void *user;
    struct tables tables;

    /* Of the input that is being read. */
    const char *name;
    enum format format;
    uint64_t offset; /* about how many of its bytes have been read */
    bool has_enough; /* the visitor may set it, to skip the rest of a text file */
    struct csv csv;
    int prose_lines; /* that have been checked */
    int delimiter;   /* of the first of them, if it may be a header and is also the last */
};

struct input_reader input_reader_make(const struct inputs *inputs,
                                      const struct prepare_options *options, line_visitor visit,
                                      void *user);
void input_reader_free(struct input_reader *reader);

/* Visits the input's lines, or those of its rows' documents. */
enum status input_read(struct input_reader *reader, const struct input_file *input,
                       struct error *error);

/* Reads the start of each file, so that a wrong one is refused before hours go into the others. */
enum status inputs_check(const struct inputs *inputs, const struct prepare_options *options,
                         struct error *error);
