/* The frame of gradsum-scheduler and gradsum-server. */
#pragma once

#include "common/base/cli.h"
#include "common/base/thread.h"
#include "common/settings/settings.h"

typedef enum status daemon_run(const struct settings *settings, struct interrupt stop,
                               struct error *error);

/* Reads the command line and the environment, runs the role, and returns the exit status. */
int daemon_main(const struct cli_command *command, enum role role, daemon_run *run, int argc,
                char **argv);
