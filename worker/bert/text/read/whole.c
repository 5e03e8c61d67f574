#include "worker/bert/text/read/whole.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "worker/bert/text/array.h"
#include "worker/bert/text/read/lines.h"

struct collector {
    const char *path;
    char *text;
    size_t length, capacity;
};

static enum status append_line(void *user, const struct line *line, struct error *error)
{
    struct collector *collector = user;
    size_t length = collector->length + line->length + 1;
    if (length > WHOLE_TEXT_MAX_BYTES)
        return FAIL(error, STATUS_ARGUMENT,
                    "%s, line %" PRIu64 ": the file is longer than %" PRIu64
                    " MiB; is it the right one?",
                    collector->path, line->number, WHOLE_TEXT_MAX_BYTES / MIB);
    if (!ARRAY_RESERVE(collector->text, collector->capacity, length + 1))
        return FAIL_MEMORY(error, collector->path);
    memcpy(collector->text + collector->length, line->text, line->length);
    memcpy(collector->text + length - 1, "\n", 2);
    collector->length = length;
    return STATUS_OK;
}

enum status whole_text_read(const char *path, struct whole_text *whole, struct error *error)
{
    struct collector collector = {.path = path, .text = calloc(1, 1), .capacity = 1};
    if (!collector.text)
        return FAIL_MEMORY(error, path);
    enum status status = lines_read(path, append_line, &collector, error);
    if (status) {
        free(collector.text);
        return status;
    }
    *whole = (struct whole_text){collector.text, collector.length};
    return STATUS_OK;
}
