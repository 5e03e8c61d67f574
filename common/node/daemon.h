/* The frame of gradsum-scheduler and gradsum-server. */
#pragma once

#include "common/base/cli.h"
#include "common/base/thread.h"
#include "common/settings/settings.h"

/* Once `stop` has reported a signal, it goes on reporting it. */
typedef enum status daemon_run(const struct settings *settings, struct interrupt stop,
                               struct error *error);

struct daemon {
    enum role role;
    struct cli_command command; /* without options */
    daemon_run *serve_once;
    daemon_run *persist; /* its settings have no restart count */
};

/* Reads the command line and the environment, runs the role, and returns the exit status. */
int daemon_main(const struct daemon *daemon, int argc, char **argv);
