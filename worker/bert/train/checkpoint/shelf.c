#include "worker/bert/train/checkpoint/shelf.h"

#include <dirent.h>
#include <errno.h>
#include <ftw.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "worker/bert/train/checkpoint/state.h"

#define PREFIX "checkpoint-"
#define DRAFT "checkpoint.partial"

enum {
    NAME_SIZE = 64
};

static const char *name_for(char name[NAME_SIZE], int64_t step)
{
    snprintf(name, NAME_SIZE, PREFIX "%" PRId64, step);
    return name;
}

/* 0 for any name that we would not have given. */
static int64_t step_of(const char *name)
{
    if (!starts_with(name, PREFIX))
        return 0;
    char ours[NAME_SIZE];
    int64_t step = strtoll(name + strlen(PREFIX), NULL, 10);
    return strcmp(name, name_for(ours, step)) == 0 ? step : 0;
}

enum status shelf_path(char path[PATH_MAX], const char *folder, int64_t step, struct error *error)
{
    char name[NAME_SIZE];
    return path_join(path, folder, name_for(name, step), error);
}

enum status shelf_latest_before(const char *folder, int64_t limit, int64_t *step,
                                struct error *error)
{
    *step = 0;
    DIR *listing = opendir(folder);
    if (!listing && (errno == ENOENT || errno == ENOTDIR))
        return STATUS_OK;
    if (!listing)
        return FAIL_ERRNO(error, "cannot list the folder %s", folder);
    for (const struct dirent *entry; (entry = readdir(listing));) {
        int64_t found = step_of(entry->d_name);
        if (found > *step && found < limit)
            *step = found;
    }
    closedir(listing);
    return STATUS_OK;
}

bool shelf_is_checkpoint(const char *path)
{
    char moments[PATH_MAX];
    return !path_join(moments, path, FIRST_MOMENTS_FILE, &(struct error){0}) &&
           access(moments, F_OK) == 0;
}

bool shelf_holds(const char *folder, const char *path)
{
    char real[PATH_MAX], ours[PATH_MAX];
    int64_t step = realpath(path, real) ? step_of(strrchr(real, '/') + 1) : 0;
    return step > 0 && !shelf_path(ours, folder, step, &(struct error){0}) && path_same(ours, real);
}

static int remove_entry(const char *path, const struct stat *info, int kind, struct FTW *walk)
{
    (void)info, (void)kind, (void)walk;
    return remove(path);
}

static enum status discard_draft(char draft[PATH_MAX], const char *folder, struct error *error)
{
    TRY(path_join(draft, folder, DRAFT, error));
    if (nftw(draft, remove_entry, 8, FTW_DEPTH | FTW_PHYS) != 0 && errno != ENOENT)
        return FAIL_ERRNO(error, "cannot remove %s", draft);
    return STATUS_OK;
}

static enum status move(const char *from, const char *to, struct error *error)
{
    return rename(from, to) == 0 ? STATUS_OK
                                 : FAIL_ERRNO(error, "cannot rename %s to %s", from, to);
}

enum status shelf_begin(char draft[PATH_MAX], const char *folder, struct error *error)
{
    TRY(discard_draft(draft, folder, error));
    return folder_make(draft, error);
}

static enum status publish_draft(const char *folder, int64_t step, struct error *error)
{
    char draft[PATH_MAX], path[PATH_MAX];
    TRY(path_join(draft, folder, DRAFT, error));
    TRY(shelf_path(path, folder, step, error));
    TRY(folder_sync(draft, error));
    TRY(move(draft, path, error));
    return folder_sync(folder, error);
}

enum status shelf_finish(const char *folder, int64_t step, enum status status, struct error *error)
{
    if (!status)
        status = publish_draft(folder, step, error);
    if (status) {
        char draft[PATH_MAX];
        struct error lesser;
        discard_draft(draft, folder, &lesser);
    }
    return status;
}

enum status shelf_prune(const char *folder, int64_t kept, struct error *error)
{
    char draft[PATH_MAX], path[PATH_MAX];
    for (int64_t step = INT64_MAX;; kept--) {
        TRY(discard_draft(draft, folder, error));
        TRY(shelf_latest_before(folder, step, &step, error));
        if (step == 0)
            return STATUS_OK;
        TRY(shelf_path(path, folder, step, error));
        if (kept <= 0)
            TRY(move(path, draft, error));
    }
}

enum status shelf_set_aside(const char *folder, int64_t step, struct error *error)
{
    char path[PATH_MAX], aside[PATH_MAX + 32];
    TRY(shelf_path(path, folder, step, error));
    snprintf(aside, sizeof aside, "%s.damaged", path);
    for (int again = 2; access(aside, F_OK) == 0; again++)
        snprintf(aside, sizeof aside, "%s.damaged-%d", path, again);
    return move(path, aside, error);
}
