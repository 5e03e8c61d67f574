#include "worker/bert/text/read/lines.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <utf8proc.h>

#include "worker/bert/text/characters.h"
#include "worker/bert/text/read/stream.h"

enum {
    READ_BYTES = 256 * 1024,
    SNIFF_BYTES = 512, /* all that foreign_format() looks at */
    /* A unit of UTF-16 becomes at most three bytes, and a line needs its zero. */
    DECODED_BYTES = READ_BYTES / 2 * 3 + 1,
};

enum encoding {
    UTF8,
    UTF16_LITTLE,
    UTF16_BIG,
};

struct reader {
    const char *name;
    struct stream stream;
    enum encoding encoding;
    bool ended;
    char separator; /* 0 until the first line has ended */
    struct line line;

    uint8_t *raw; /* read, and not yet decoded */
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

static void drop_raw(struct reader *reader, size_t count)
{
    reader->raw_length -= count;
    memmove(reader->raw, reader->raw + count, reader->raw_length);
}

static bool raw_holds(const struct reader *reader, size_t at, const char *bytes, size_t count)
{
    return reader->raw_length >= at + count && memcmp(reader->raw + at, bytes, count) == 0;
}

static bool raw_starts_with(const struct reader *reader, const char *bytes, size_t count)
{
    return raw_holds(reader, 0, bytes, count);
}

/* Without its mark, UTF-16 can pass for UTF-8 that is full of zero bytes. */
static bool looks_like_unmarked_utf16(const struct reader *reader)
{
    const size_t probe = 16;
    size_t zeros[2] = {0, 0};
    for (size_t i = 0; i < probe && i < reader->raw_length; i++)
        zeros[i % 2] += reader->raw[i] == 0;
    return zeros[0] + zeros[1] >= probe / 2 - 1 && (zeros[0] == 0 || zeros[1] == 0);
}

static const char *foreign_format(const struct reader *reader)
{
    if (raw_starts_with(reader, "\x1f\x8b", 2) || raw_starts_with(reader, "PK\3\4", 4) ||
        raw_starts_with(reader, "\x28\xb5\x2f\xfd", 4) || raw_starts_with(reader, "\3757zX", 4) ||
        raw_holds(reader, 4, "1AY&SY", 6))
        return "compressed, and not just with gzip; unpack it first";
    if (raw_holds(reader, 257, "ustar\0", 6) || raw_holds(reader, 257, "ustar  \0", 8))
        return "a tar archive; unpack it first";
    if (raw_starts_with(reader, "PAR1\x15", 5))
        return "Parquet; export it as JSON Lines";
    if (raw_starts_with(reader, "\xff\xfe\0\0", 4) || raw_starts_with(reader, "\0\0\xfe\xff", 4))
        return "UTF-32; save it as UTF-8";
    if (looks_like_unmarked_utf16(reader))
        return "UTF-16 without a byte order mark; save it as UTF-8";
    return NULL;
}

/* A whole line is enough, since its writer may be waiting for an answer. */
static enum status detect_encoding(struct reader *reader, struct error *error)
{
    while (reader->raw_length < SNIFF_BYTES && !reader->ended &&
           !memchr(reader->raw, '\n', reader->raw_length))
        TRY(read_raw(reader, error));

    bool little = raw_starts_with(reader, "\xff\xfe", 2);
    bool utf32 = raw_starts_with(reader, "\xff\xfe\0\0", 4);
    if ((little && !utf32) || raw_starts_with(reader, "\xfe\xff", 2)) {
        reader->encoding = little ? UTF16_LITTLE : UTF16_BIG;
        drop_raw(reader, 2);
    } else if (raw_starts_with(reader, "\xef\xbb\xbf", 3)) {
        drop_raw(reader, 3);
    } else if (foreign_format(reader)) {
        return FAIL(error, STATUS_ARGUMENT, "%s is %s", reader->name, foreign_format(reader));
    }
    return STATUS_OK;
}

static int32_t unit_at(const struct reader *reader, size_t at)
{
    const uint8_t *bytes = reader->raw + at;
    return reader->encoding == UTF16_LITTLE ? bytes[1] << 8 | bytes[0] : bytes[0] << 8 | bytes[1];
}

/* Damage becomes bytes that are not UTF-8, so that it is reported with the line it is on. */
static void decode_utf16(struct reader *reader)
{
    size_t at = 0;
    for (; at + 2 <= reader->raw_length; at += 2) {
        int32_t code = unit_at(reader, at);
        bool opens_pair = code >> 10 == 0xd800 >> 10;
        bool has_next = at + 4 <= reader->raw_length;
        if (opens_pair && !has_next && !reader->ended)
            break;
        if (opens_pair && has_next && unit_at(reader, at + 2) >> 10 == 0xdc00 >> 10) {
            at += 2;
            code = 0x10000 + ((code & 0x3ff) << 10) + (unit_at(reader, at) & 0x3ff);
        }
        reader->end += (size_t)utf8proc_encode_char(code, (uint8_t *)reader->text + reader->end);
    }
    if (reader->ended && at < reader->raw_length)
        reader->text[reader->end++] = (char)0xff;
    drop_raw(reader, reader->ended ? reader->raw_length : at);
}

static enum status make_room(struct reader *reader, struct error *error)
{
    size_t kept = reader->end - reader->start;
    if (reader->start > 0)
        memmove(reader->text, reader->text + reader->start, kept);
    reader->start = 0;
    reader->end = kept;
    if (kept + DECODED_BYTES <= reader->capacity)
        return STATUS_OK;
    size_t capacity = 2 * (kept + DECODED_BYTES);
    char *grown = realloc(reader->text, capacity);
    if (!grown)
        return FAIL_MEMORY(error, "a line");
    reader->text = grown;
    reader->capacity = capacity;
    return STATUS_OK;
}

static enum status decode_raw(struct reader *reader, struct error *error)
{
    TRY(make_room(reader, error));
    if (reader->encoding != UTF8) {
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
    if (reader->encoding != UTF8)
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
