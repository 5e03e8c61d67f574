#include "worker/apps/bert/data/prepare/input/chunk.h"

#include <stdlib.h>
#include <string.h>

#include "worker/apps/bert/data/prepare/input/formats/articles.h"
#include "worker/apps/bert/data/prepare/input/formats/records.h"
#include "worker/apps/bert/text/array.h"

enum status chunk_add(struct chunk *chunk, const struct line *line, struct error *error)
{
    uint32_t length = (uint32_t)line->length;
    size_t end = chunk->size + sizeof length + length + 1;
    if (!ARRAY_RESERVE(chunk->bytes, chunk->capacity, end))
        return FAIL_MEMORY(error, "a line");
    if (chunk->size == 0)
        chunk->first_line = line->number;
    memcpy(chunk->bytes + chunk->size, &length, sizeof length);
    memcpy(chunk->bytes + chunk->size + sizeof length, line->text, length);
    chunk->bytes[end - 1] = '\0';
    chunk->size = end;
    return STATUS_OK;
}

enum status chunk_visit(const struct chunk *chunk, line_visitor visit, void *user,
                        struct error *error)
{
    struct line line = {.number = chunk->first_line};
    for (size_t at = 0; at < chunk->size; line.number++) {
        uint32_t length;
        memcpy(&length, chunk->bytes + at, sizeof length);
        line.text = chunk->bytes + at + sizeof length;
        line.length = length;
        at += sizeof length + length + 1;
        if (chunk->format == FORMAT_JSON)
            TRY(record_visit(chunk->name, &line, chunk->field, visit, user, error));
        else if (chunk->format == FORMAT_ARTICLES)
            TRY(articles_visit(&line, visit, user, error));
        else
            TRY(visit(user, &line, error));
    }
    return STATUS_OK;
}

void chunk_free(struct chunk *chunk)
{
    free(chunk->bytes);
    *chunk = (struct chunk){0};
}
