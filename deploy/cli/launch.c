/* gradsum launch: one command line for all three roles. */
#include <libgen.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/base/cli.h"
#include "common/base/parse.h"
#include "common/launch/process.h"
#include "deploy/cli/commands.h"

/* In the order of enum role. */
static const char *const roles[] = {"worker", "server", "scheduler", NULL};
static const char *const build_folders[] = {"../../worker/daemon", "../../server",
                                            "../../scheduler"};

/* The daemon that was installed or built with this program comes before any on PATH. */
static void find_daemon(enum role role, char *path, size_t size)
{
    char self[PATH_MAX] = "";
    if (readlink("/proc/self/exe", self, sizeof self - 1) > 0) {
        const char *home = dirname(self);
        const char *folders[] = {".", build_folders[role]};
        for (size_t i = 0; i < COUNT_OF(folders); i++) {
            snprintf(path, size, "%s/%s/gradsum-%s", home, folders[i], roles[role]);
            if (access(path, X_OK) == 0)
                return;
        }
    }
    snprintf(path, size, "gradsum-%s", roles[role]);
}

void become_daemon(enum role role, char *const *words)
{
    size_t count = 0;
    while (role == ROLE_WORKER && words[count])
        count++;
    char path[PATH_MAX + 64];
    find_daemon(role, path, sizeof path);

    char **line = calloc(count + 3, sizeof *line);
    if (!line) {
        log_error("out of memory");
        _exit(1);
    }
    line[0] = path;
    line[1] = count > 0 ? "--" : NULL;
    memcpy(line + 2, words, count * sizeof *line);
    process_export("DMLC_ROLE", "%s", roles[role]);
    process_exec(line);
}

int launch_main(const char *name, int argc, char **argv)
{
    const struct cli_command command = {
        .name = name,
        .usage = "[COMMAND [ARGUMENT...]]",
        .summary = "Becomes gradsum-worker, gradsum-server or gradsum-scheduler, as DMLC_ROLE "
                   "says.\nA worker runs COMMAND; the other roles ignore it.",
        .example = "DMLC_ROLE=worker DMLC_NUM_WORKER=2 DMLC_WORKER_ID=0 DMLC_PS_ROOT_URI=host0 \\\n"
                   "    DMLC_PS_ROOT_PORT=9000 gradsum launch python3 train.py",
        .takes_words = true,
    };
    char **words = argv + cli_parse(&command, argc, argv);
    process_trim_settings();
    const char *text = getenv("DMLC_ROLE");
    int role = 0;
    if (!text || !text[0])
        cli_refuse(&command, "DMLC_ROLE is not set; it takes worker, server or scheduler");
    if (!parse_choice(text, roles, &role))
        cli_refuse(&command, "DMLC_ROLE takes worker, server or scheduler, not '%s'", text);
    if (role == ROLE_WORKER && !words[0])
        cli_refuse(&command, "give the command that this worker is to run");
    become_daemon((enum role)role, words);
}
