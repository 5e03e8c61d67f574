#include "common/launch/descendants.h"

#include <dirent.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "common/base/clock.h"
#include "common/base/log.h"
#include "common/base/parse.h"

/* Reads a process's own id and its parent's, or returns false if it has gone. */
static bool read_ids(const char *process, pid_t *pid, pid_t *parent)
{
    char text[300];
    snprintf(text, sizeof text, "/proc/%s/stat", process);
    FILE *file = fopen(text, "re");
    if (!file)
        return false;
    text[fread(text, 1, sizeof text - 1, file)] = '\0';
    fclose(file);

    /* The form is "pid (name) S parent ...", and a name may hold anything. */
    const char *name_end = strrchr(text, ')');
    if (!name_end || strlen(name_end) < sizeof ") S ")
        return false;
    *pid = (pid_t)strtol(text, NULL, 10);
    *parent = (pid_t)strtol(name_end + strlen(") S "), NULL, 10);
    return true;
}

static bool is_below(pid_t pid, pid_t ancestor)
{
    pid_t parent = pid;
    do {
        char process[16];
        snprintf(process, sizeof process, "%d", parent);
        if (!read_ids(process, &pid, &parent))
            return false;
    } while (parent > 1 && parent != ancestor);
    return parent == ancestor;
}

static int is_descendant(const struct dirent *entry)
{
    int64_t pid = 0;
    return parse_integer(entry->d_name, &pid) && is_below((pid_t)pid, getpid());
}

bool descendants_signal(int signal)
{
    /* The ids in another PID namespace's /proc would name the wrong processes. */
    pid_t pid = 0, parent = 0;
    if (!read_ids("self", &pid, &parent) || pid != getpid())
        return false;

    /* All are found first, since a death breaks the chain of parents for a moment. */
    struct dirent **entries = NULL;
    int count = scandir("/proc", &entries, is_descendant, NULL);
    for (int i = 0; i < count; i++) {
        kill((pid_t)strtol(entries[i]->d_name, NULL, 10), signal);
        free(entries[i]);
    }
    free(entries);
    return count >= 0;
}

static bool any_left_after_reaping(void)
{
    pid_t pid = 0;
    while ((pid = waitpid(-1, NULL, WNOHANG)) > 0)
        continue;
    return pid == 0;
}

void descendants_kill(void)
{
    const double patience = 30;
    double deadline = clock_now() + patience;
    sigset_t death;
    sigemptyset(&death);
    sigaddset(&death, SIGCHLD);

    /* Repeated, because one may fork while the others are being killed. */
    while (any_left_after_reaping() && descendants_signal(SIGKILL)) {
        if (clock_now() > deadline) {
            log_error("some processes are still there %.0f s after SIGKILL", patience);
            return;
        }
        struct timespec pause = clock_timespec(0.1);
        sigtimedwait(&death, NULL, &pause);
    }
}
