#include "worker/apps/bert/hub/folder.h"

#include <dirent.h>
#include <errno.h>
#include <fnmatch.h>
#include <ftw.h>

enum status folder_visit(const char *folder, const char *pattern, path_visitor visit,
                         struct error *error)
{
    DIR *listing = opendir(folder);
    if (!listing)
        return errno == ENOENT || errno == ENOTDIR
                   ? STATUS_OK
                   : FAIL_ERRNO(error, "cannot list the folder %s", folder);
    enum status status = STATUS_OK;
    for (const struct dirent *entry; !status && (entry = readdir(listing));) {
        char path[PATH_MAX];
        if (fnmatch(pattern, entry->d_name, 0) != 0)
            continue;
        status = path_join(path, folder, entry->d_name, error);
        if (!status)
            status = visit(path, error);
    }
    closedir(listing);
    return status;
}

static int remove_found(const char *path, const struct stat *info, int kind, struct FTW *walk)
{
    (void)info, (void)kind, (void)walk;
    return remove(path);
}

enum status path_remove(const char *path, struct error *error)
{
    if (nftw(path, remove_found, 8, FTW_DEPTH | FTW_PHYS) != 0 && errno != ENOENT)
        return FAIL_ERRNO(error, "cannot remove %s", path);
    return STATUS_OK;
}
