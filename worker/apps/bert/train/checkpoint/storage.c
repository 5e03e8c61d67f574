#include "worker/apps/bert/train/checkpoint/storage.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <unistd.h>

#include "common/base/clock.h"
#include "worker/apps/bert/hub/folder.h"
#include "worker/apps/bert/train/checkpoint/state.h"

#define PREFIX "checkpoint-"
#define DRAFT "checkpoint.partial"
#define LOCK "checkpoint.lock"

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

enum status storage_path(char path[PATH_MAX], const char *folder, int64_t step, struct error *error)
{
    char name[NAME_SIZE];
    return path_join(path, folder, name_for(name, step), error);
}

enum status storage_latest_before(const char *folder, int64_t limit, int64_t *step,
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

bool storage_is_checkpoint(const char *path)
{
    char moments[PATH_MAX];
    return !path_join(moments, path, FIRST_MOMENTS_FILE, &(struct error){0}) &&
           access(moments, F_OK) == 0;
}

bool storage_holds(const char *folder, const char *path)
{
    char real[PATH_MAX], ours[PATH_MAX];
    int64_t step = realpath(path, real) ? step_of(strrchr(real, '/') + 1) : 0;
    return step > 0 && !storage_path(ours, folder, step, &(struct error){0}) &&
           path_same(ours, real);
}

/* What cannot be removed does no harm, until a rank needs the name and reports it. */
static void discard_drafts(const char *folder)
{
    DIR *listing = opendir(folder);
    if (!listing)
        return;
    for (const struct dirent *entry; (entry = readdir(listing));) {
        char draft[PATH_MAX];
        struct error ignored;
        if (starts_with(entry->d_name, DRAFT) && !path_join(draft, folder, entry->d_name, &ignored))
            path_remove(draft, &ignored);
    }
    closedir(listing);
}

/* A holder removes the file as it lets go, so a lock on a file without a name is worth nothing. */
static int try_lock(const char *path, bool *busy)
{
    int lock = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0666);
    *busy = false;
    if (lock < 0)
        return -1;
    struct stat facts;
    bool held = flock(lock, LOCK_EX | LOCK_NB) == 0;
    if (held && fstat(lock, &facts) == 0 && facts.st_nlink > 0)
        return lock;
    *busy = held || errno == EWOULDBLOCK;
    if (!*busy)
        unlink(path);
    close(lock);
    return -1;
}

int storage_lock(const char *folder, double seconds)
{
    const int pause_ms = 20;
    char path[PATH_MAX];
    bool busy = path_join(path, folder, LOCK, &(struct error){0}) == STATUS_OK;
    for (double deadline = clock_now() + seconds; busy && clock_now() < deadline;) {
        int lock = try_lock(path, &busy);
        if (lock >= 0) {
            discard_drafts(folder);
            return lock;
        }
        poll(NULL, 0, pause_ms);
    }
    return -1;
}

void storage_unlock(const char *folder, int lock)
{
    char path[PATH_MAX];
    if (lock < 0)
        return;
    if (path_join(path, folder, LOCK, &(struct error){0}) == STATUS_OK)
        unlink(path);
    close(lock);
}

static enum status move(const char *from, const char *to, struct error *error)
{
    return rename(from, to) == 0 ? STATUS_OK
                                 : FAIL_ERRNO(error, "cannot rename %s to %s", from, to);
}

void storage_evict(const char *folder)
{
    folder_visit(folder, LOCK, path_remove, &(struct error){0});
    discard_drafts(folder);
}

enum status storage_begin(char draft[PATH_MAX], const char *folder, uint32_t number,
                          struct error *error)
{
    char name[NAME_SIZE] = DRAFT;
    if (number > 0)
        snprintf(name, sizeof name, DRAFT "-%" PRIu32, number);
    TRY(path_join(draft, folder, name, error));
    TRY(path_remove(draft, error));
    return folder_make(draft, error);
}

static enum status publish_draft(const char *folder, const char *draft, int64_t step,
                                 struct error *error)
{
    char path[PATH_MAX];
    TRY(storage_path(path, folder, step, error));
    TRY(folder_sync(draft, error));
    if (move(draft, path, error) != STATUS_OK && !storage_is_checkpoint(path))
        return error->status;
    return folder_sync(folder, error);
}

enum status storage_finish(const char *folder, const char *draft, int64_t step, enum status status,
                           struct error *error)
{
    if (!status)
        status = publish_draft(folder, draft, step, error);
    path_remove(draft, &(struct error){0});
    return status;
}

enum status storage_prune(const char *folder, int64_t kept, struct error *error)
{
    char draft[PATH_MAX], path[PATH_MAX];
    TRY(path_join(draft, folder, DRAFT, error));
    discard_drafts(folder);
    for (int64_t step = INT64_MAX;; kept--) {
        TRY(storage_latest_before(folder, step, &step, error));
        if (step == 0)
            return STATUS_OK;
        if (kept > 0)
            continue;
        TRY(storage_path(path, folder, step, error));
        TRY(move(path, draft, error));
        TRY(path_remove(draft, error));
    }
}

enum status storage_set_aside(const char *folder, int64_t step, struct error *error)
{
    char path[PATH_MAX], aside[PATH_MAX + 32];
    TRY(storage_path(path, folder, step, error));
    snprintf(aside, sizeof aside, "%s.damaged", path);
    for (int again = 2; access(aside, F_OK) == 0; again++)
        snprintf(aside, sizeof aside, "%s.damaged-%d", path, again);
    return move(path, aside, error);
}
