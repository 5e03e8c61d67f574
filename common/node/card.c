#include "common/node/card.h"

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

#include "common/node/member.h"

#define MEMORY_NAME "gradsum-card"

enum {
    CARD_FORMAT = 1,
    LINK_SIZE = 64,
};

static int own_card = -1;

/* NULL unless it is this user's alone: another's could hold a card that leads anywhere. */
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
static bool leads_to_card(DIR *folder, const char *name)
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
        if (leads_to_card(folder, entry->d_name))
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

static struct card write_card(const struct settings *settings, char *const *words)
{
    struct card card = {CARD_FORMAT, getpid(), .secret = settings->secret};
    if (settings_distributed(settings))
        endpoint_for_tcp(card.endpoint, settings->scheduler_host, settings->scheduler_port);
    else
        endpoint_for_machine(card.endpoint, settings);
    for (size_t used = 0; *words && used < sizeof card.command; words++)
        used += (size_t)snprintf(card.command + used, sizeof card.command - used, "%s%s",
                                 used ? " " : "", *words);
    return card;
}

void card_publish(const struct settings *settings, char *const *words, enum log_level level)
{
    struct card card = write_card(settings, words);
    if (own_card >= 0 && pwrite(own_card, &card, sizeof card, 0) == sizeof card)
        return; /* in place, or the job would seem to have ended for a moment */
    card_withdraw();
    DIR *folder = open_folder(level);
    if (!folder)
        return;
    sweep(folder);
    char name[LINK_SIZE], target[LINK_SIZE];
    own_card = memfd_create(MEMORY_NAME, MFD_CLOEXEC);
    snprintf(name, sizeof name, "%d", card.launcher);
    snprintf(target, sizeof target, "/proc/%d/fd/%d", card.launcher, own_card);
    if (own_card < 0 || fchmod(own_card, 0600) != 0 ||
        write(own_card, &card, sizeof card) != sizeof card ||
        symlinkat(target, dirfd(folder), name) != 0)
        log_line(level, "`gradsum status` will not find this job by itself: %s", strerror(errno));
    closedir(folder);
}

void card_withdraw(void)
{
    if (own_card < 0)
        return;
    close(own_card);
    own_card = -1;
    DIR *folder = open_folder(LOG_INFO);
    if (!folder)
        return;
    sweep(folder);
    closedir(folder);
}

static bool is_whole(const struct card *card)
{
    return card->format == CARD_FORMAT && memchr(card->endpoint, 0, sizeof card->endpoint) &&
           strstr(card->endpoint, "://") && memchr(card->command, 0, sizeof card->command) &&
           card->secret.size <= sizeof card->secret.bytes;
}

static bool read_card(DIR *folder, const char *name, struct card *card)
{
    int fd = openat(dirfd(folder), name, O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return false;
    struct stat file;
    bool is_sound = fstat(fd, &file) == 0 && file.st_uid == geteuid() &&
                    read(fd, card, sizeof *card) == sizeof *card && is_whole(card);
    close(fd);
    return is_sound;
}

int cards_find(struct card cards[MAX_CARDS])
{
    DIR *folder = open_folder(LOG_WARNING);
    if (!folder)
        return 0;
    int count = 0;
    for (const char *name; count < MAX_CARDS && (name = next_link(folder));)
        count += read_card(folder, name, &cards[count]);
    closedir(folder);
    return count;
}
