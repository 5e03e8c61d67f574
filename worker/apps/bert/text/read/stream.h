/* The bytes of a file or of stdin, unpacked if they are gzip, zstd, xz or bzip2. A stream belongs
 * to one thread. */
#pragma once

#include <stdbool.h>
#include <zlib.h>

#include "common/base/status.h"

struct stream {
    const char *name; /* the caller's, for messages */
    int fd;
    uint64_t offset; /* bytes read from the file */

    uint8_t *buffer;
    z_stream zlib; /* its input is what is left of `buffer`, whatever the packing */
    bool file_ended, is_gzip, inside_member;
    struct archive *archive;
};

/* What messages call a path: "-" is stdin. */
const char *stream_name(const char *path);

/* Whatever the result, the stream must be closed. */
enum status stream_open(struct stream *stream, const char *path, const char *name,
                        struct error *error);
void stream_close(struct stream *stream);

/* Gives no bytes only at the end, and of plain text what is at hand. Damage fails with
 * STATUS_ARGUMENT and a message that leaves the place to the caller. */
enum status stream_read(struct stream *stream, char *bytes, size_t room, size_t *count,
                        struct error *error);
