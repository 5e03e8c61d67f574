/* Consecutive lines of one input: the work that a thread takes at a time. It starts zeroed. */
#pragma once

#include "worker/apps/bert/data/prepare/input/formats/format.h"

#define CHUNK_BYTES (512 * KIB)

struct chunk {
    const char *name; /* the input's */
    enum format format;
    const char *field; /* that holds a record's text; NULL in plain text, which has no records */
    uint64_t first_line;
    uint64_t bytes_done; /* of all inputs, up to the chunk's end */
    bool ends_input;

    char *bytes; /* for each line its length, its text and a zero */
    size_t size, capacity;
};

enum status chunk_add(struct chunk *chunk, const struct line *line, struct error *error);

/* Visits the lines, decoded. Unless the text is plain, only an empty one ends a document. */
enum status chunk_visit(const struct chunk *chunk, line_visitor visit, void *user,
                        struct error *error);

/* Leaves it zeroed. */
void chunk_free(struct chunk *chunk);

/* Lines are never cut, so a very long one makes its chunk large. */
static inline bool chunk_is_large(const struct chunk *chunk)
{
    return chunk->size > 4 * CHUNK_BYTES;
}
