#include "worker/bert/text/read/stream.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
    BUFFER_BYTES = 64 * 1024,
    GZIP_WINDOW_BITS = 16 + MAX_WBITS,
};

static const uint8_t gzip_magic[] = {0x1f, 0x8b};

const char *stream_name(const char *path)
{
    return strcmp(path, "-") == 0 ? "stdin" : path;
}

static enum status read_file(struct stream *stream, uint8_t *bytes, size_t room, size_t *count,
                             struct error *error)
{
    ssize_t got = stream->file_ended ? 0 : read(stream->fd, bytes, room);
    if (got < 0)
        return FAIL_ERRNO(error, "cannot read %s", stream->name);
    *count = (size_t)got;
    stream->offset += *count;
    stream->file_ended = got == 0;
    return STATUS_OK;
}

/* What the buffer still holds must be at its start. */
static enum status fill_buffer(struct stream *stream, struct error *error)
{
    size_t held = stream->zlib.avail_in, count;
    TRY(read_file(stream, stream->buffer + held, BUFFER_BYTES - held, &count, error));
    stream->zlib.next_in = stream->buffer;
    stream->zlib.avail_in += (uInt)count;
    return STATUS_OK;
}

enum status stream_open(struct stream *stream, const char *path, const char *name,
                        struct error *error)
{
    *stream = (struct stream){
        .name = name,
        .fd = strcmp(path, "-") == 0 ? fcntl(STDIN_FILENO, F_DUPFD_CLOEXEC, 0)
                                     : open(path, O_RDONLY | O_CLOEXEC),
    };
    if (stream->fd < 0)
        return FAIL_ERRNO(error, "cannot open %s", name);
    stream->buffer = malloc(BUFFER_BYTES);
    if (!stream->buffer)
        return FAIL_MEMORY(error, "reading text");
    memset(stream->buffer, 0, sizeof gzip_magic);
    do
        TRY(fill_buffer(stream, error));
    while (stream->zlib.avail_in == 1 && stream->buffer[0] == gzip_magic[0] && !stream->file_ended);

    stream->packed = memcmp(stream->buffer, gzip_magic, sizeof gzip_magic) == 0;
    if (stream->packed && inflateInit2(&stream->zlib, GZIP_WINDOW_BITS) != Z_OK)
        return FAIL_MEMORY(error, "unpacking gzip");
    return STATUS_OK;
}

void stream_close(struct stream *stream)
{
    if (stream->packed)
        inflateEnd(&stream->zlib);
    free(stream->buffer);
    if (stream->fd >= 0)
        close(stream->fd);
}

/* A file may hold several members, as from cat or bgzip, and zeros may pad them. */
static enum status inflate_some(struct stream *stream, struct error *error)
{
    z_stream *zlib = &stream->zlib;
    if (!stream->inside_member && *zlib->next_in == 0) {
        zlib->next_in++;
        zlib->avail_in--;
        return STATUS_OK;
    }
    int result = inflate(zlib, Z_NO_FLUSH);
    stream->inside_member = result != Z_STREAM_END;
    if (result == Z_STREAM_END)
        result = inflateReset(zlib);
    if (result == Z_OK)
        return STATUS_OK;
    if (result == Z_MEM_ERROR)
        return FAIL_MEMORY(error, "unpacking gzip");
    if (result == Z_BUF_ERROR)
        return FAIL(error, STATUS_ARGUMENT, "the gzip data is cut short");
    return FAIL(error, STATUS_ARGUMENT, "the gzip data is damaged (%s)", zlib->msg);
}

static enum status unpack(struct stream *stream, uint8_t *bytes, size_t room, size_t *count,
                          struct error *error)
{
    z_stream *zlib = &stream->zlib;
    zlib->next_out = bytes;
    zlib->avail_out = (uInt)room;
    while (zlib->next_out == bytes) {
        if (zlib->avail_in == 0)
            TRY(fill_buffer(stream, error));
        if (zlib->avail_in == 0 && !stream->inside_member)
            break;
        TRY(inflate_some(stream, error));
    }
    *count = (size_t)(zlib->next_out - bytes);
    return STATUS_OK;
}

enum status stream_read(struct stream *stream, uint8_t *bytes, size_t room, size_t *count,
                        struct error *error)
{
    z_stream *zlib = &stream->zlib;
    if (stream->packed)
        return unpack(stream, bytes, room, count, error);
    if (zlib->avail_in == 0)
        return read_file(stream, bytes, room, count, error);
    *count = min_u64(room, zlib->avail_in);
    memcpy(bytes, zlib->next_in, *count);
    zlib->next_in += *count;
    zlib->avail_in -= (uInt)*count;
    return STATUS_OK;
}
