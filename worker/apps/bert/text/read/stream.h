/* The bytes of a file or of stdin, unpacked if they are gzip, zstd, xz or bzip2. A stream belongs
 * to one thread. */
#pragma once

#include <stdbool.h>
#include <zlib.h>

#include "common/base/status.h"

struct stream {
    int fd;
    uint64_t offset, fed; /* bytes read from the file, and given to libarchive */
    const char *cause;    /* of a failure before libarchive */
    struct archive *archive;
    z_stream zlib;
    bool is_gzip, inside_member;
    uint8_t input[64 * KIB], inflated[64 * KIB];
};

/* Whatever the result, the stream must be closed. Messages leave its name to the caller. */
enum status stream_open(struct stream *stream, const char *path, struct error *error);
void stream_close(struct stream *stream);

bool stream_is_compressed(const struct stream *stream);

/* The block lasts until the next call, and is empty only at the end. */
enum status stream_read(struct stream *stream, const void **block, size_t *size,
                        struct error *error);
