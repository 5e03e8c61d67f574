#include "worker/apps/bert/text/read/lines.h"

#include <errno.h>
#include <iconv.h>
#include <inttypes.h>
#include <stdlib.h>

#include "worker/apps/bert/text/array.h"
#include "worker/apps/bert/text/characters.h"
#include "worker/apps/bert/text/read/binary.h"
#include "worker/apps/bert/text/read/stream.h"

enum {
    READ_BYTES = 256 * 1024,
    /* A unit of UTF-16 becomes at most three bytes, and a line needs its zero. */
    DECODED_BYTES = (HEAD_BYTES + READ_BYTES) / 2 * 3 + 2,
};

struct reader {
    const char *name;
    struct stream stream;
    bool ended;
    char separator; /* 0 until the first line has ended */
    struct line line;

    char *text; /* as UTF-8; `start` to `end` is not yet visited */
    size_t start, end, capacity;

    char *utf16; /* read, and not yet decoded; NULL unless the file is UTF-16 */
    size_t utf16_length;
    iconv_t decoder;
};

/* Adds to the `*length` bytes at `bytes`. */
static enum status read_bytes(struct reader *reader, char *bytes, size_t *length, size_t room,
                              struct error *error)
{
    size_t got;
    enum status status = stream_read(&reader->stream, bytes + *length, room, &got, error);
    if (status == STATUS_ARGUMENT)
        error_prefix(error, "%s, after line %" PRIu64 ": ", reader->name, reader->line.number);
    TRY(status);
    *length += got;
    reader->line.offset = reader->stream.offset;
    reader->ended = got == 0;
    return STATUS_OK;
}

/* Damage ends the text with a byte that is not UTF-8, so that it is reported with its line. */
static void decode_utf16(struct reader *reader)
{
    char *from = reader->utf16, *to = reader->text + reader->end;
    size_t room = DECODED_BYTES;
    if (iconv(reader->decoder, &from, &reader->utf16_length, &to, &room) == (size_t)-1 &&
        (errno != EINVAL || reader->ended)) {
        *to++ = (char)0xff;
        reader->ended = true;
    }
    memmove(reader->utf16, from, reader->utf16_length);
    reader->end = (size_t)(to - reader->text);
}

static enum status read_more(struct reader *reader, struct error *error)
{
    if (reader->start > 0)
        memmove(reader->text, reader->text + reader->start, reader->end -= reader->start);
    reader->start = 0;
    if (!ARRAY_RESERVE(reader->text, reader->capacity, reader->end + DECODED_BYTES))
        return FAIL_MEMORY(error, "a line");
    if (!reader->utf16)
        return read_bytes(reader, reader->text, &reader->end, READ_BYTES, error);
    TRY(read_bytes(reader, reader->utf16, &reader->utf16_length, READ_BYTES, error));
    decode_utf16(reader);
    return STATUS_OK;
}

/* What has been read so far was not UTF-8 after all. */
static enum status start_utf16(struct reader *reader, struct error *error)
{
    reader->decoder = iconv_open("UTF-8", "UTF-16");
    if ((intptr_t)reader->decoder == -1)
        return FAIL_ERRNO(error, "cannot read %s as UTF-16", reader->name);
    reader->utf16 = reader->text;
    reader->utf16_length = reader->end;
    reader->end = 0;
    reader->text = malloc(reader->capacity);
    if (!reader->text)
        return FAIL_MEMORY(error, "reading text");
    decode_utf16(reader);
    return STATUS_OK;
}

static enum status detect_encoding(struct reader *reader, struct error *error)
{
    do
        TRY(read_more(reader, error));
    while (!reader->ended && !head_is_enough(reader->text, reader->end));

    char *head = reader->text;
    size_t size = reader->end;
    if (HEAD_STARTS_WITH(head, size, "\xff\xfe\0\0") ||
        HEAD_STARTS_WITH(head, size, "\0\0\xfe\xff"))
        return FAIL(error, STATUS_ARGUMENT, "%s is UTF-32; save it as UTF-8", reader->name);
    if (HEAD_STARTS_WITH(head, size, "\xff\xfe") || HEAD_STARTS_WITH(head, size, "\xfe\xff"))
        return start_utf16(reader, error);
    if (HEAD_STARTS_WITH(head, size, "\xef\xbb\xbf"))
        memmove(head, head + 3, reader->end -= 3);
    return refuse_if_binary(reader->name, head, reader->end, error);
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
    if (reader->utf16)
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
        TRY(visit_whole_lines(reader, visit, user, error));
        if (reader->ended)
            return STATUS_OK;
        TRY(read_more(reader, error));
    }
}

enum status lines_read_as(const char *path, const char *name, line_visitor visit, void *user,
                          struct error *error)
{
    struct reader reader = {.name = name};
    enum status status = stream_open(&reader.stream, path, name, error);
    if (!status)
        status = visit_all(&reader, visit, user, error);
    if (reader.utf16)
        iconv_close(reader.decoder);
    stream_close(&reader.stream);
    free(reader.utf16);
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
