#include "common/launch/registry.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/control/message.h"

/* The same in every version, or each would take the links of the others for dead. */
#define MEMORY_NAME "gradsum-card"

enum {
    RECORD_FORMAT = 2,
    LINK_SIZE = 64,
};

static int own_record = -1;

/* NULL unless it is this user's alone: another's could hold a record that leads anywhere. */
static DIR *open_folder(enum log_level level)
{
    const char *runtime = getenv("XDG_RUNTIME_DIR");
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/gradsum-%u",
             runtime && access(runtime, W_OK) == 0 ? runtime : "/tmp", geteuid());
    mkdir(path, 0700);
    int fd = open(path, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
    struct stat folder;
    if (fd >= 0 && fstat(fd, &folder) == 0 && folder.st_uid == geteuid() &&
        (folder.st_mode & 077) == 0)
        return fdopendir(fd);
    if (fd >= 0)
        close(fd);
    log_line(level,
             "`gradsum status` cannot find jobs by itself, since %s is not a folder that only "
             "this user can open",
             path);
    return NULL;
}

/* Process ids are used again, so a link may have come to lead to anything. */
static bool leads_to_record(DIR *folder, const char *name)
{
    static const char expected[] = "/memfd:" MEMORY_NAME " ";
    char descriptor[LINK_SIZE] = "", target[sizeof expected] = "";
    return readlinkat(dirfd(folder), name, descriptor, sizeof descriptor - 1) > 0 &&
           readlink(descriptor, target, sizeof target - 1) > 0 && strcmp(target, expected) == 0;
}

/* Gives the next live link, and removes the dead ones before it. */
static const char *next_link(DIR *folder)
{
    for (struct dirent *entry; (entry = readdir(folder));) {
        if (entry->d_name[0] == '.')
            continue;
        errno = 0;
        if (leads_to_record(folder, entry->d_name))
            return entry->d_name;
        if (errno == 0 || errno == ENOENT)
            unlinkat(dirfd(folder), entry->d_name, 0);
    }
    return NULL;
}

static void sweep(DIR *folder)
{
    while (next_link(folder))
        continue;
}

static struct job_record write_record(const struct settings *settings, char *const *words)
{
    struct job_record record = {RECORD_FORMAT, getpid(), .secret = settings->secret};
    if (settings_distributed(settings))
        endpoint_for_tcp(record.endpoint, settings->scheduler_host, settings->scheduler_port);
    else
        endpoint_for_machine(record.endpoint, settings);
    for (size_t used = 0; *words && used < sizeof record.command; words++)
        used += (size_t)snprintf(record.command + used, sizeof record.command - used, "%s%s",
                                 used ? " " : "", *words);
    return record;
}

static void publish(struct job_record record, enum log_level level)
{
    if (own_record >= 0 && pwrite(own_record, &record, sizeof record, 0) == sizeof record)
        return; /* in place, or the job would seem to have ended for a moment */
    registry_withdraw();
    DIR *folder = open_folder(level);
    if (!folder)
        return;
    sweep(folder);
    char name[LINK_SIZE], target[LINK_SIZE];
    own_record = memfd_create(MEMORY_NAME, MFD_CLOEXEC);
    snprintf(name, sizeof name, "%d", record.launcher);
    snprintf(target, sizeof target, "/proc/%d/fd/%d", record.launcher, own_record);
    if (own_record < 0 || fchmod(own_record, 0600) != 0 ||
        write(own_record, &record, sizeof record) != sizeof record ||
        symlinkat(target, dirfd(folder), name) != 0)
        log_line(level, "`gradsum status` will not find this job by itself: %s", strerror(errno));
    closedir(folder);
}

void registry_publish(const struct settings *settings, char *const *words, enum log_level level)
{
    publish(write_record(settings, words), level);
}

void registry_publish_deputy(const struct settings *settings, const char *address, int port)
{
    struct job_record record =
        write_record(settings, (char *[]){program_invocation_short_name, NULL});
    record.deputy_port = port;
    snprintf(record.deputy_address, sizeof record.deputy_address, "%s", address);
    publish(record, LOG_INFO);
}

void registry_withdraw(void)
{
    if (own_record < 0)
        return;
    close(own_record);
    own_record = -1;
    DIR *folder = open_folder(LOG_INFO);
    if (!folder)
        return;
    sweep(folder);
    closedir(folder);
}

static bool is_whole(const struct job_record *record)
{
    return record->format == RECORD_FORMAT &&
           memchr(record->endpoint, 0, sizeof record->endpoint) &&
           strstr(record->endpoint, "://") && memchr(record->command, 0, sizeof record->command) &&
           memchr(record->deputy_address, 0, sizeof record->deputy_address) &&
           record->secret.size <= sizeof record->secret.bytes;
}

static bool read_record(DIR *folder, const char *name, struct job_record *record)
{
    int fd = openat(dirfd(folder), name, O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return false;
    struct stat file;
    bool is_sound = fstat(fd, &file) == 0 && file.st_uid == geteuid() &&
                    read(fd, record, sizeof *record) == sizeof *record && is_whole(record);
    close(fd);
    return is_sound;
}

bool registry_find_deputy(const char *endpoint, struct job_record *found)
{
    DIR *folder = open_folder(LOG_DEBUG);
    if (!folder)
        return false;
    const char *name = NULL;
    while ((name = next_link(folder)) && !(read_record(folder, name, found) && found->deputy_port &&
                                           strcmp(found->endpoint, endpoint) == 0))
        continue;
    closedir(folder);
    return name;
}

/* A deputy's record adds nothing to its launcher's. */
static int drop_duplicates(struct job_record *records, int count)
{
    for (int i = count; i-- > 0;) {
        int other = 0;
        while (other < count &&
               (other == i || strcmp(records[other].endpoint, records[i].endpoint) != 0))
            other++;
        if (other < count && records[i].deputy_port)
            records[i] = records[--count];
    }
    return count;
}

int registry_list(struct job_record records[MAX_JOB_RECORDS])
{
    DIR *folder = open_folder(LOG_WARNING);
    if (!folder)
        return 0;
    int count = 0;
    for (const char *name; count < MAX_JOB_RECORDS && (name = next_link(folder));)
        count += read_record(folder, name, &records[count]);
    closedir(folder);
    return drop_duplicates(records, count);
}
