#include "common/settings/secret.h"

#include <fcntl.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

static bool is_blank(char byte)
{
    return byte == ' ' || (byte >= '\t' && byte <= '\r');
}

bool secret_parse(const char *text, size_t size, struct secret *secret)
{
    static const char mark[] = "\xef\xbb\xbf";
    const char *end = text + size;
    if (size >= strlen(mark) && memcmp(text, mark, strlen(mark)) == 0)
        text += strlen(mark);
    while (text < end && is_blank(*text))
        text++;
    while (text < end && is_blank(end[-1]))
        end--;
    if (text == end || end - text > MAX_SECRET_BYTES)
        return false;
    secret->size = (size_t)(end - text);
    memcpy(secret->bytes, text, secret->size);
    return true;
}

/* Launchers and every rank read it, so a pipe will not do. */
static enum status read_open_file(int fd, struct secret *secret, struct error *error)
{
    struct stat file;
    if (fstat(fd, &file) != 0 || !S_ISREG(file.st_mode))
        return FAIL(error, STATUS_SETTING, "is not a regular file");
    char text[2 * MAX_SECRET_BYTES];
    ssize_t size = read(fd, text, sizeof text);
    if (size < 0)
        return FAIL_ERRNO(error, "cannot be read");
    if (size == sizeof text || !secret_parse(text, (size_t)size, secret))
        return FAIL(error, STATUS_SETTING, "must hold a secret of 1 to %d bytes", MAX_SECRET_BYTES);
    return STATUS_OK;
}

enum status secret_read(const char *path, struct secret *secret, struct error *error)
{
    int fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (fd < 0)
        return FAIL_ERRNO(error, "cannot be opened");
    enum status status = read_open_file(fd, secret, error);
    close(fd);
    return status;
}
