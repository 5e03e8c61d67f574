#include "worker/apps/bert/text/read/binary.h"

#include <magic.h>

#include "worker/apps/bert/text/characters.h"

#define HEAD_BYTES 512

/* Real text has a stray control character now and then. libmagic is not asked, since it takes some
 * prose for other things by its first letters. */
static bool is_binary(const char *head, size_t size)
{
    size_t controls = 0;
    for (size_t i = 0; i < size; i++)
        controls += (uint8_t)head[i] < ' ' && (!head[i] || !strchr("\t\n\v\f\r\033", head[i]));
    bool is_utf8 = utf8_valid_length(head, size) + 4 > size; /* the last character may be cut */
    return controls > (is_utf8 ? 6 + size / 8 : 0);
}

enum status refuse_if_binary(const char *name, const char *head, size_t size, struct error *error)
{
    if (head_is_table(head, size))
        return FAIL(error, STATUS_ARGUMENT,
                    "%s is Parquet or Arrow, which only 'prepare --input' reads, from a file that "
                    "is neither compressed nor piped",
                    name);
    if (!is_binary(head, min_u64(size, HEAD_BYTES)))
        return STATUS_OK;
    magic_t magic = magic_open(MAGIC_NONE);
    const char *kind = magic && magic_load(magic, NULL) == 0 ? magic_buffer(magic, head, size) : "";
    error_set(error, STATUS_ARGUMENT,
              "%s is not text but binary (%.80s); unpack it or leave it out, or if it is UTF-32, "
              "or UTF-16 without a byte order mark, save it as UTF-8",
              name, kind && kind[0] ? kind : "data");
    magic_close(magic);
    return STATUS_ARGUMENT;
}
