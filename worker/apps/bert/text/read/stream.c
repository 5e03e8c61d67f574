/* libarchive unpacks what it recognises, and passes on the rest as it is. gzip goes through
 * inflate() first, because libarchive does not verify its checksums, and gzread() takes a damaged
 * header between two members for the end. */
#include "worker/apps/bert/text/read/stream.h"

#include <archive.h>
#include <errno.h>
#include <fcntl.h>
#include <unistd.h>

#define GZIP_WINDOW_BITS (16 + MAX_WBITS)

static size_t read_input(struct stream *stream)
{
    ssize_t size = read(stream->fd, stream->input, sizeof stream->input);
    if (size < 0)
        stream->cause = strerror(errno);
    if (stream->offset == 0 && size > 0)
        stream->is_gzip = stream->input[0] == 0x1f && (size == 1 || stream->input[1] == 0x8b);
    stream->zlib.next_in = stream->input;
    stream->zlib.avail_in = size < 0 ? 0 : (uInt)size;
    stream->offset += stream->zlib.avail_in;
    return stream->zlib.avail_in;
}

/* A file may hold several members, as from cat or bgzip, and zeros may pad them. */
static size_t inflate_input(struct stream *stream)
{
    z_stream *zlib = &stream->zlib;
    zlib->next_out = stream->inflated;
    zlib->avail_out = sizeof stream->inflated;
    while (!stream->cause && zlib->next_out == stream->inflated &&
           (zlib->avail_in > 0 || read_input(stream) > 0 || stream->inside_member)) {
        if (!stream->inside_member && *zlib->next_in == 0) {
            zlib->next_in++;
            zlib->avail_in--;
            continue;
        }
        int result = inflate(zlib, Z_NO_FLUSH);
        stream->inside_member = result != Z_STREAM_END;
        if ((result == Z_STREAM_END ? inflateReset(zlib) : result) != Z_OK && !stream->cause)
            stream->cause = "the gzip data is damaged or cut short";
    }
    return (size_t)(zlib->next_out - stream->inflated);
}

static la_ssize_t feed(struct archive *archive, void *user, const void **block)
{
    (void)archive;
    struct stream *stream = user;
    size_t size = stream->is_gzip ? 0 : read_input(stream);
    if (stream->is_gzip)
        size = inflate_input(stream);
    *block = stream->is_gzip ? stream->inflated : stream->input;
    stream->fed += size;
    return stream->cause ? -1 : (la_ssize_t)size;
}

static enum status explain(const struct stream *stream, struct error *error)
{
    if (stream->cause)
        return FAIL(error, STATUS_ARGUMENT, "%s", stream->cause);
    const char *cause = archive_error_string(stream->archive);
    return FAIL(error, STATUS_ARGUMENT, "the compressed data cannot be unpacked (%s)",
                cause ? cause : archive_filter_name(stream->archive, 0));
}

enum status stream_open(struct stream *stream, const char *path, struct error *error)
{
    *stream = (struct stream){.archive = archive_read_new()};
    stream->fd = strcmp(path, "-") == 0 ? fcntl(STDIN_FILENO, F_DUPFD_CLOEXEC, 0)
                                        : open(path, O_RDONLY | O_CLOEXEC);
    if (stream->fd < 0)
        return FAIL(error, STATUS_SYSTEM, "%s", strerror(errno));
    if (!stream->archive || inflateInit2(&stream->zlib, GZIP_WINDOW_BITS) != Z_OK)
        return FAIL_MEMORY(error, "unpacking text");
    /* To look for their signatures, these would wait for more than a short line. */
    if (!isatty(stream->fd)) {
        archive_read_support_filter_bzip2(stream->archive);
        archive_read_support_filter_xz(stream->archive);
        archive_read_support_filter_zstd(stream->archive);
    }
    archive_read_support_format_empty(stream->archive);
    archive_read_support_format_raw(stream->archive);
    struct archive_entry *entry;
    if (archive_read_open(stream->archive, stream, NULL, feed, NULL) < ARCHIVE_OK ||
        archive_read_next_header(stream->archive, &entry) < ARCHIVE_OK)
        return explain(stream, error);
    return STATUS_OK;
}

void stream_close(struct stream *stream)
{
    inflateEnd(&stream->zlib);
    archive_read_free(stream->archive);
    if (stream->fd >= 0)
        close(stream->fd);
}

bool stream_is_compressed(const struct stream *stream)
{
    return stream->is_gzip || archive_filter_code(stream->archive, 0) != ARCHIVE_FILTER_NONE;
}

enum status stream_read(struct stream *stream, const void **block, size_t *size,
                        struct error *error)
{
    *size = 0;
    if (archive_format(stream->archive) != ARCHIVE_FORMAT_EMPTY &&
        archive_read_data_block(stream->archive, block, size, &(la_int64_t){0}) < ARCHIVE_OK)
        return explain(stream, error);
    /* libarchive takes damage between two bzip2 streams for the end. */
    if (*size == 0 && (uint64_t)archive_filter_bytes(stream->archive, -1) < stream->fed)
        return FAIL(error, STATUS_ARGUMENT, "other bytes follow the compressed data");
    return STATUS_OK;
}
