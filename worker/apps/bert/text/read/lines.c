#include "worker/apps/bert/text/read/lines.h"

#include <assert.h>
#include <errno.h>
#include <iconv.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "worker/apps/bert/text/array.h"
#include "worker/apps/bert/text/characters.h"
#include "worker/apps/bert/text/read/binary.h"
#include "worker/apps/bert/text/read/stream.h"

struct buffer {
    char *bytes; /* those from `start` to `end` are yet to be taken */
    size_t start, end, capacity;
};

struct reader {
    const char *name;
    struct stream stream;
    bool ended, is_utf16;
    iconv_t decoder;
    struct buffer utf16, text;
    struct line line;
};

/* There is then room for one byte more, too. */
static enum status make_room(struct buffer *buffer, size_t size, struct error *error)
{
    size_t kept = buffer->end - buffer->start;
    if (!ARRAY_RESERVE(buffer->bytes, buffer->capacity, kept + size + 1))
        return FAIL_MEMORY(error, "a line");
    assert(buffer->bytes);
    if (buffer->start > 0)
        memmove(buffer->bytes, buffer->bytes + buffer->start, kept);
    buffer->start = 0;
    buffer->end = kept;
    return STATUS_OK;
}

/* Damage ends the text with a byte that is not UTF-8, so that it is reported with its line. */
static enum status decode_utf16(struct reader *reader, struct error *error)
{
    size_t left = reader->utf16.end, room = 2 * left;
    TRY(make_room(&reader->text, room + 1, error));
    char *from = reader->utf16.bytes, *to = reader->text.bytes + reader->text.end;
    if (iconv(reader->decoder, &from, &left, &to, &room) == (size_t)-1 &&
        (errno != EINVAL || reader->ended)) {
        *to++ = (char)0xff;
        reader->ended = true;
    }
    reader->utf16.start = reader->utf16.end - left;
    reader->text.end = (size_t)(to - reader->text.bytes);
    return STATUS_OK;
}

static enum status read_more(struct reader *reader, struct error *error)
{
    const void *block;
    size_t size;
    if (stream_read(&reader->stream, &block, &size, error)) {
        error_prefix(error, "%s, after line %" PRIu64 ": ", reader->name, reader->line.number);
        return error->status;
    }
    reader->ended = size == 0;
    reader->line.offset = reader->stream.offset;
    if (!reader->text.bytes &&
        (HEAD_STARTS_WITH(block, size, "\xff\xfe") || HEAD_STARTS_WITH(block, size, "\xfe\xff"))) {
        reader->decoder = iconv_open("UTF-8", "UTF-16");
        reader->is_utf16 = (intptr_t)reader->decoder != -1;
        if (!reader->is_utf16)
            return FAIL_ERRNO(error, "cannot read %s as UTF-16", reader->name);
    }
    struct buffer *buffer = reader->is_utf16 ? &reader->utf16 : &reader->text;
    TRY(make_room(buffer, size, error));
    if (size > 0)
        memcpy(buffer->bytes + buffer->end, block, size);
    buffer->end += size;
    return reader->is_utf16 ? decode_utf16(reader, error) : STATUS_OK;
}

/* A lone CR ends lines only in text that goes on for long without any LF. */
static enum status read_head(struct reader *reader, char *separator, struct error *error)
{
    struct buffer *text = &reader->text;
    bool has_lf = false;
    while (!has_lf && !reader->ended && text->end <= MIB) {
        size_t seen = text->end;
        TRY(read_more(reader, error));
        has_lf = memchr(text->bytes + seen, '\n', text->end - seen);
    }
    *separator = !has_lf && memchr(text->bytes, '\r', text->end - !reader->ended) ? '\r' : '\n';
    text->start = HEAD_STARTS_WITH(text->bytes, text->end, "\xef\xbb\xbf") ? 3 : 0;
    return refuse_if_binary(reader->name, text->bytes, text->end, error);
}

/* Makes the next `length` bytes the current line, and passes over its separator. */
static enum status take_line(struct reader *reader, size_t length, struct error *error)
{
    char *text = reader->text.bytes + reader->text.start;
    reader->text.start = min_u64(reader->text.start + length + 1, reader->text.end);
    while (length > 0 && text[length - 1] == '\r')
        length--;
    text[length] = '\0';
    reader->line = (struct line){text, length, reader->line.number + 1, reader->line.offset};

    size_t valid = utf8_valid_length(text, length);
    if (valid == length)
        return STATUS_OK;
    if (reader->is_utf16)
        return FAIL(error, STATUS_ARGUMENT, "%s, line %" PRIu64 ": damaged UTF-16", reader->name,
                    reader->line.number);
    /* A checksum comes only after the text that it would show to be damaged. */
    const char *proviso =
        stream_is_compressed(&reader->stream) ? "unless the compressed file is damaged, " : "";
    return FAIL(error, STATUS_ARGUMENT,
                "%s, line %" PRIu64 ": byte %zu (0x%02X) is not UTF-8; %sconvert the text, for "
                "example with 'iconv -f WINDOWS-1252 -t UTF-8'",
                reader->name, reader->line.number, valid + 1, (uint8_t)text[valid], proviso);
}

static enum status visit_lines(struct reader *reader, line_visitor visit, void *user,
                               const bool *has_enough, struct error *error)
{
    char separator;
    TRY(read_head(reader, &separator, error));
    /* A line may span many blocks, so `length` keeps how much of it has been searched. */
    for (size_t length = 0; !*has_enough;) {
        const char *text = reader->text.bytes + reader->text.start;
        size_t left = reader->text.end - reader->text.start;
        const char *stop = memchr(text + length, separator, left - length);
        length = stop ? (size_t)(stop - text) : left;
        if (length > LINE_MAX_BYTES)
            return FAIL(error, STATUS_ARGUMENT,
                        "%s, line %" PRIu64 ": longer than %" PRIu64
                        " MiB; break it into paragraphs",
                        reader->name, reader->line.number + 1, LINE_MAX_BYTES / MIB);
        if (!stop && !reader->ended) {
            TRY(read_more(reader, error));
            continue;
        }
        if (left == 0)
            break;
        TRY(take_line(reader, length, error));
        TRY(visit(user, &reader->line, error));
        length = 0;
    }
    return STATUS_OK;
}

enum status lines_read_until(const char *path, const char *name, line_visitor visit, void *user,
                             const bool *has_enough, struct error *error)
{
    struct reader reader = {.name = name};
    enum status status = stream_open(&reader.stream, path, error);
    if (status)
        error_prefix(error, "cannot open %s: ", name);
    else
        status = visit_lines(&reader, visit, user, has_enough, error);
    if (reader.is_utf16)
        iconv_close(reader.decoder);
    stream_close(&reader.stream);
    free(reader.utf16.bytes);
    free(reader.text.bytes);
    return status;
}

enum status lines_read(const char *path, line_visitor visit, void *user, struct error *error)
{
    return lines_read_until(path, lines_name(path), visit, user, &(bool){false}, error);
}

struct copy {
    const char *path;
    uint64_t max_bytes;
    FILE *text;
};

static enum status copy_line(void *user, const struct line *line, struct error *error)
{
    const struct copy *copy = user;
    if ((uint64_t)ftell(copy->text) + line->length >= copy->max_bytes)
        return FAIL(error, STATUS_ARGUMENT,
                    "%s, line %" PRIu64 ": the file is longer than %" PRIu64 " MiB", copy->path,
                    line->number, copy->max_bytes / MIB);
    fwrite(line->text, 1, line->length, copy->text);
    fputc('\n', copy->text);
    return ferror(copy->text) ? FAIL_MEMORY(error, copy->path) : STATUS_OK;
}

enum status lines_read_all(const char *path, uint64_t max_bytes, char **text, size_t *length,
                           struct error *error)
{
    struct copy copy = {path, max_bytes, open_memstream(text, length)};
    if (!copy.text)
        return FAIL_MEMORY(error, path);
    enum status status = lines_read(path, copy_line, &copy, error);
    return fclose(copy.text) != 0 && !status ? FAIL_MEMORY(error, path) : status;
}

bool line_is_blank(const struct line *line)
{
    return strspn(line->text, " \t") == line->length;
}
