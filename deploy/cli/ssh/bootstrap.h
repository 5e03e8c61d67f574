/* How `gradsum run` starts a node on another host. ssh runs a hidden subcommand there, which reads
 * a request from stdin, so that no secret shows in a command line and no word needs quoting. It
 * then becomes the node's daemon, which is ended when stdin closes. */
#pragma once

#include <stdio.h>

#include "common/base/cli.h"
#include "common/settings/settings.h"

/* The same in every version, so that a host with another one can say so. */
#define BOOTSTRAP_COMMAND "tether"

/* The request's first word, and the line that the far end prints once it has accepted it. */
#define BOOTSTRAP_GREETING "gradsum " BOOTSTRAP_COMMAND " " GRADSUM_VERSION_STRING

/* Asks a node to run `words` in the current folder, with this process's variables for the job
 * and those named in `variables`. */
void bootstrap_write_request(FILE *stream, enum role role, const struct cli_list *variables,
                             char *const *words);

int bootstrap_main(int argc, char **argv);
