/* gzip is left to zlib, because libarchive does not verify its checksums. */
#include "worker/apps/bert/text/read/stream.h"

#include <archive.h>
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <unistd.h>

#include "worker/apps/bert/text/characters.h"
#include "worker/apps/bert/text/read/binary.h"

enum {
    BUFFER_BYTES = 64 * 1024,
    GZIP_WINDOW_BITS = 16 + MAX_WBITS,
};

const char *stream_name(const char *path)
{
    return strcmp(path, "-") == 0 ? "stdin" : path;
}

static enum status read_file(struct stream *stream, void *bytes, size_t room, size_t *count,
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

static la_ssize_t feed_archive(struct archive *archive, void *user, const void **bytes)
{
    struct stream *stream = user;
    struct error error;
    if (stream->zlib.avail_in == 0 && fill_buffer(stream, &error)) {
        archive_set_error(archive, errno, "%s", error.message);
        return -1;
    }
    la_ssize_t count = stream->zlib.avail_in;
    stream->zlib.avail_in = 0;
    *bytes = stream->buffer;
    return count;
}

static enum status refuse_archive(struct archive *archive, struct error *error)
{
    const char *cause = archive_error_string(archive);
    return FAIL(error, STATUS_ARGUMENT, "the compressed data cannot be unpacked (%s)",
                cause ? cause : archive_filter_name(archive, 0));
}

/* What libarchive does not recognise passes through it unchanged. */
static enum status open_archive(struct stream *stream, struct error *error)
{
    struct archive *archive = stream->archive = archive_read_new();
    struct archive_entry *entry;
    if (!archive)
        return FAIL_MEMORY(error, "unpacking text");
    archive_read_support_filter_bzip2(archive);
    archive_read_support_filter_xz(archive);
    archive_read_support_filter_zstd(archive);
    archive_read_support_format_empty(archive);
    archive_read_support_format_raw(archive);
    if (archive_read_open(archive, stream, NULL, feed_archive, NULL) == ARCHIVE_OK &&
        archive_read_next_header(archive, &entry) >= ARCHIVE_OK)
        return STATUS_OK;
    refuse_archive(archive, error);
    error_prefix(error, "%s: ", stream->name);
    return STATUS_ARGUMENT;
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
    const char *head = (const char *)stream->buffer;
    do
        TRY(fill_buffer(stream, error));
    while (!stream->file_ended && !head_is_enough(head, stream->zlib.avail_in));

    size_t size = min_u64(stream->zlib.avail_in, HEAD_BYTES);
    if (utf8_valid_length(head, size) == size)
        return STATUS_OK;
    stream->is_gzip = HEAD_STARTS_WITH(head, size, "\x1f\x8b");
    if (!stream->is_gzip)
        return open_archive(stream, error);
    if (inflateInit2(&stream->zlib, GZIP_WINDOW_BITS) != Z_OK)
        return FAIL_MEMORY(error, "unpacking text");
    return STATUS_OK;
}

void stream_close(struct stream *stream)
{
    inflateEnd(&stream->zlib);
    archive_read_free(stream->archive);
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
    if ((result == Z_STREAM_END ? inflateReset(zlib) : result) == Z_OK)
        return STATUS_OK;
    if (result == Z_BUF_ERROR)
        return FAIL(error, STATUS_ARGUMENT, "the gzip data is cut short");
    return FAIL(error, STATUS_ARGUMENT, "the gzip data is damaged (%s)",
                zlib->msg ? zlib->msg : zError(result));
}

static enum status read_gzip(struct stream *stream, char *bytes, size_t room, size_t *count,
                             struct error *error)
{
    z_stream *zlib = &stream->zlib;
    zlib->next_out = (Bytef *)bytes;
    zlib->avail_out = (uInt)room;
    while (zlib->avail_out == room) {
        if (zlib->avail_in == 0)
            TRY(fill_buffer(stream, error));
        if (zlib->avail_in == 0 && !stream->inside_member)
            break;
        TRY(inflate_some(stream, error));
    }
    *count = room - zlib->avail_out;
    return STATUS_OK;
}

static enum status read_archive(struct stream *stream, char *bytes, size_t room, size_t *count,
                                struct error *error)
{
    bool is_empty = archive_format(stream->archive) == ARCHIVE_FORMAT_EMPTY;
    la_ssize_t got = is_empty ? 0 : archive_read_data(stream->archive, bytes, room);
    if (got < 0)
        return refuse_archive(stream->archive, error);
    /* libarchive takes damage between two bzip2 streams for the end. */
    if (got == 0 && (uint64_t)archive_filter_bytes(stream->archive, -1) < stream->offset)
        return FAIL(error, STATUS_ARGUMENT, "other bytes follow the compressed data");
    *count = (size_t)got;
    return STATUS_OK;
}

enum status stream_read(struct stream *stream, char *bytes, size_t room, size_t *count,
                        struct error *error)
{
    z_stream *zlib = &stream->zlib;
    if (stream->is_gzip)
        return read_gzip(stream, bytes, room, count, error);
    if (stream->archive)
        return read_archive(stream, bytes, room, count, error);
    if (zlib->avail_in == 0)
        return read_file(stream, bytes, room, count, error);
    *count = min_u64(room, zlib->avail_in);
    memcpy(bytes, zlib->next_in, *count);
    zlib->next_in += *count;
    zlib->avail_in -= (uInt)*count;
    return STATUS_OK;
}
