/* The bytes of a file or of stdin, unpacked if they are gzip. A stream belongs to one thread. */
#pragma once

#include <stdbool.h>
#include <zlib.h>

#include "common/base/status.h"

struct stream {
    const char *name; /* the caller's, for messages */
    int fd;
    uint64_t offset; /* bytes read from the file */

    uint8_t *buffer;
    z_stream zlib; /* its input is what is left of `buffer`, packed or not */
    bool file_ended, packed, inside_member;
};

/* What messages call a path: "-" is stdin. */
const char *stream_name(const char *path);

/* Whatever the result, the stream must be closed. */
enum status stream_open(struct stream *stream, const char *path, const char *name,
                        struct error *error);
void stream_close(struct stream *stream);

/* Gives what is at hand, and no bytes only at the end. Damaged gzip fails with STATUS_ARGUMENT and
 * a message that leaves the place to the caller. */
enum status stream_read(struct stream *stream, uint8_t *bytes, size_t room, size_t *count,
                        struct error *error);
