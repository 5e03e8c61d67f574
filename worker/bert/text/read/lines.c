#include "worker/bert/text/read/lines.h"

#include <errno.h>
#include <iconv.h>
#include <inttypes.h>
#include <stdlib.h>

#include "worker/bert/text/array.h"
#include "worker/bert/text/characters.h"
#include "worker/bert/text/read/binary.h"
#include "worker/bert/text/read/stream.h"

enum {
    READ_BYTES = 256 * 1024,
    /* A unit of UTF-16 becomes at most three bytes, and a line needs its zero. */
    DECODED_BYTES = READ_BYTES / 2 * 3 + 2,
};

struct reader {
    const char *name;
    struct stream stream;
    bool ended, is_utf16;
    iconv_t from_utf16;
    char separator; /* 0 until the first line has ended */
    struct line line;

    char *raw; /* read, and not yet decoded */
    size_t raw_length;

    char *text; /* decoded; `start` to `end` is not yet visited */
    size_t start, end, capacity;
};

static enum status read_raw(struct reader *reader, struct error *error)
{
    size_t got;
    enum status status = stream_read(&reader->stream, reader->raw + reader->raw_length,
                                     READ_BYTES - reader->raw_length, &got, error);
    if (status == STATUS_ARGUMENT)
        error_prefix(error, "%s, after line %" PRIu64 ": ", reader->name, reader->line.number);
    TRY(status);
    reader->raw_length += got;
    reader->line.offset = reader->stream.offset;
    reader->ended = got == 0;
    return STATUS_OK;
}

static enum status start_utf16(struct reader *reader, struct error *error)
{
    reader->from_utf16 = iconv_open("UTF-8", "UTF-16");
    reader->is_utf16 = (intptr_t)reader->from_utf16 != -1;
    return reader->is_utf16 ? STATUS_OK
                            : FAIL_ERRNO(error, "cannot read %s as UTF-16", reader->name);
}

static enum status detect_encoding(struct reader *reader, struct error *error)
{
    const char *head = reader->raw;
    do
        TRY(read_raw(reader, error));
    while (!reader->ended && !head_is_enough(head, reader->raw_length));

    size_t size = reader->raw_length;
    if (HEAD_STARTS_WITH(head, size, "\xff\xfe\0\0") ||
        HEAD_STARTS_WITH(head, size, "\0\0\xfe\xff"))
        return FAIL(error, STATUS_ARGUMENT, "%s is UTF-32; save it as UTF-8", reader->name);
    if (HEAD_STARTS_WITH(head, size, "\xef\xbb\xbf"))
        memmove(reader->raw, head + 3, reader->raw_length -= 3);
    else if (HEAD_STARTS_WITH(head, size, "\xff\xfe") || HEAD_STARTS_WITH(head, size, "\xfe\xff"))
        return start_utf16(reader, error);
    return refuse_if_binary(reader->name, head, reader->raw_length, error);
}

/* Damage ends the text with a byte that is not UTF-8, so that it is reported with its line. */
static void decode_utf16(struct reader *reader)
{
    char *from = reader->raw, *to = reader->text + reader->end;
    size_t room = DECODED_BYTES;
    if (iconv(reader->from_utf16, &from, &reader->raw_length, &to, &room) == (size_t)-1 &&
        (errno != EINVAL || reader->ended)) {
        *to++ = (char)0xff;
        reader->ended = true;
    }
    memmove(reader->raw, from, reader->raw_length);
    reader->end = (size_t)(to - reader->text);
}

static enum status decode_raw(struct reader *reader, struct error *error)
{
    if (reader->start > 0)
        memmove(reader->text, reader->text + reader->start, reader->end -= reader->start);
    reader->start = 0;
    if (!ARRAY_RESERVE(reader->text, reader->capacity, reader->end + DECODED_BYTES))
        return FAIL_MEMORY(error, "a line");
    if (reader->is_utf16) {
        decode_utf16(reader);
        return STATUS_OK;
    }
    memcpy(reader->text + reader->end, reader->raw, reader->raw_length);
    reader->end += reader->raw_length;
    reader->raw_length = 0;
    return STATUS_OK;
}

static enum status refuse_long_line(const struct reader *reader, struct error *error)
{
    return FAIL(error, STATUS_ARGUMENT,
                "%s, line %" PRIu64 ": longer than %" PRIu64 " MiB; break it into paragraphs",
                reader->name, reader->line.number + 1, LINE_MAX_BYTES / MIB);
}

/* Makes the next `length` bytes the current line, and passes over its separator. */
static enum status take_line(struct reader *reader, size_t length, struct error *error)
{
    if (length > LINE_MAX_BYTES)
        return refuse_long_line(reader, error);
    char *text = reader->text + reader->start;
    reader->start = min_u64(reader->start + length + 1, reader->end);
    while (length > 0 && text[length - 1] == '\r')
        length--;
    text[length] = '\0';
    reader->line.text = text;
    reader->line.length = length;
    reader->line.number++;

    size_t valid = utf8_valid_length(text, length);
    if (valid == length)
        return STATUS_OK;
    if (reader->is_utf16)
        return FAIL(error, STATUS_ARGUMENT, "%s, line %" PRIu64 ": damaged UTF-16", reader->name,
                    reader->line.number);
    return FAIL(error, STATUS_ARGUMENT,
                "%s, line %" PRIu64 ": byte %zu (0x%02X) is not UTF-8; convert the text, for "
                "example with 'iconv -f WINDOWS-1252 -t UTF-8'",
                reader->name, reader->line.number, valid + 1, (uint8_t)text[valid]);
}

/* A lone CR ends lines only in text that goes on for long without any LF. */
static void choose_separator(struct reader *reader)
{
    if (memchr(reader->text, '\n', reader->end))
        reader->separator = '\n';
    else if (reader->ended || reader->end > MIB)
        reader->separator = memchr(reader->text, '\r', reader->end - !reader->ended) ? '\r' : '\n';
}

static enum status visit_whole_lines(struct reader *reader, line_visitor visit, void *user,
                                     struct error *error)
{
    if (!reader->separator)
        choose_separator(reader);
    while (reader->separator && reader->start < reader->end) {
        const char *text = reader->text + reader->start;
        size_t left = reader->end - reader->start;
        const char *stop = memchr(text, reader->separator, left);
        if (!stop && !reader->ended)
            return left > LINE_MAX_BYTES ? refuse_long_line(reader, error) : STATUS_OK;
        TRY(take_line(reader, stop ? (size_t)(stop - text) : left, error));
        TRY(visit(user, &reader->line, error));
    }
    return STATUS_OK;
}

static enum status visit_all(struct reader *reader, line_visitor visit, void *user,
                             struct error *error)
{
    TRY(detect_encoding(reader, error));
    for (;;) {
        TRY(decode_raw(reader, error));
        TRY(visit_whole_lines(reader, visit, user, error));
        if (reader->ended)
            return STATUS_OK;
        TRY(read_raw(reader, error));
    }
}

enum status lines_read_as(const char *path, const char *name, line_visitor visit, void *user,
                          struct error *error)
{
    struct reader reader = {.name = name, .raw = malloc(READ_BYTES)};
    enum status status = stream_open(&reader.stream, path, name, error);
    if (!status)
        status = reader.raw ? visit_all(&reader, visit, user, error)
                            : FAIL_MEMORY(error, "reading text");
    if (reader.is_utf16)
        iconv_close(reader.from_utf16);
    stream_close(&reader.stream);
    free(reader.raw);
    free(reader.text);
    return status;
}

enum status lines_read(const char *path, line_visitor visit, void *user, struct error *error)
{
    return lines_read_as(path, stream_name(path), visit, user, error);
}

bool line_is_blank(const struct line *line)
{
    return strspn(line->text, " \t") == line->length;
}
