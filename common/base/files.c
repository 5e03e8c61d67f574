#include "common/base/files.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

enum status path_join(char path[PATH_MAX], const char *folder, const char *name,
                      struct error *error)
{
    if (snprintf(path, PATH_MAX, "%s/%s", folder, name) >= PATH_MAX)
        return FAIL(error, STATUS_ARGUMENT, "the path %.200s... is too long", folder);
    return STATUS_OK;
}

bool path_same(const char *a, const char *b)
{
    struct stat first, second;
    return stat(a, &first) == 0 && stat(b, &second) == 0 && first.st_dev == second.st_dev &&
           first.st_ino == second.st_ino;
}

enum status folder_make(const char *path, struct error *error)
{
    if (!*path)
        return FAIL(error, STATUS_ARGUMENT, "the output folder's name is empty");
    char prefix[PATH_MAX];
    TRY(path_join(prefix, path, "", error));
    for (char *slash = strchr(prefix + 1, '/'); slash; slash = strchr(slash + 1, '/')) {
        *slash = '\0';
        if (mkdir(prefix, 0777) != 0 && errno != EEXIST)
            return FAIL_ERRNO(error, "cannot make the folder %s", prefix);
        *slash = '/';
    }
    return STATUS_OK;
}

static enum status open_folder(const char *path, int *fd, struct error *error)
{
    *fd = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    return *fd < 0 ? FAIL_ERRNO(error, "cannot open the folder %s", path) : STATUS_OK;
}

enum status folder_sync(const char *path, struct error *error)
{
    int fd;
    TRY(open_folder(path, &fd, error));
    enum status status = STATUS_OK;
    if (fsync(fd) != 0 && errno != EINVAL)
        status = FAIL_ERRNO(error, "cannot sync the folder %s", path);
    close(fd);
    return status;
}

/* Some network file systems have no locks, which is no reason to refuse them. */
enum status folder_lock(const char *path, int *fd, struct error *error)
{
    TRY(open_folder(path, fd, error));
    if (flock(*fd, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK)
        return FAIL(error, STATUS_ARGUMENT, "another %s is writing to %s",
                    program_invocation_short_name, path);
    return STATUS_OK;
}

enum status new_file_open(struct new_file *file, const char *folder, const char *name,
                          struct error *error)
{
    file->stream = NULL;
    TRY(path_join(file->path, folder, name, error));
    snprintf(file->temporary, sizeof file->temporary, "%s.partial", file->path);
    file->stream = fopen(file->temporary, "wbe");
    return file->stream ? STATUS_OK : FAIL_ERRNO(error, "cannot write %s", file->path);
}

enum status new_file_write(struct new_file *file, const void *bytes, size_t size,
                           struct error *error)
{
    if (fwrite(bytes, 1, size, file->stream) != size)
        return FAIL_ERRNO(error, "cannot write %s", file->path);
    return STATUS_OK;
}

enum status new_file_close(struct new_file *file, enum status status, struct error *error)
{
    if (!file->stream)
        return status;
    if (!status && (fflush(file->stream) != 0 || fsync(fileno(file->stream)) != 0))
        status = FAIL_ERRNO(error, "cannot write %s", file->path);
    if (fclose(file->stream) != 0 && !status)
        status = FAIL_ERRNO(error, "cannot write %s", file->path);
    file->stream = NULL;
    if (!status && rename(file->temporary, file->path) != 0)
        status = FAIL_ERRNO(error, "cannot write %s", file->path);
    if (status)
        unlink(file->temporary);
    return status;
}

enum status file_save(const char *folder, const char *name, const void *bytes, size_t size,
                      struct error *error)
{
    struct new_file file;
    TRY(new_file_open(&file, folder, name, error));
    return new_file_close(&file, new_file_write(&file, bytes, size, error), error);
}
