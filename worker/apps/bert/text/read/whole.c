#include "worker/apps/bert/text/read/whole.h"

#include <inttypes.h>
#include <stdio.h>

#include "worker/apps/bert/text/read/lines.h"

struct reading {
    const char *path;
    uint64_t length, max_bytes;
    FILE *text;
};

static enum status copy_line(void *user, const struct line *line, struct error *error)
{
    struct reading *reading = user;
    reading->length += line->length + 1;
    if (reading->length > reading->max_bytes)
        return FAIL(error, STATUS_ARGUMENT,
                    "%s, line %" PRIu64 ": the file is longer than %" PRIu64 " MiB", reading->path,
                    line->number, reading->max_bytes / MIB);
    fwrite(line->text, 1, line->length, reading->text);
    fputc('\n', reading->text);
    return ferror(reading->text) ? FAIL_MEMORY(error, reading->path) : STATUS_OK;
}

enum status whole_text_read(const char *path, uint64_t max_bytes, char **text, size_t *length,
                            struct error *error)
{
    struct reading reading = {path, 0, max_bytes, open_memstream(text, length)};
    if (!reading.text)
        return FAIL_MEMORY(error, path);
    enum status status = lines_read(path, copy_line, &reading, error);
    return fclose(reading.text) != 0 && !status ? FAIL_MEMORY(error, path) : status;
}
