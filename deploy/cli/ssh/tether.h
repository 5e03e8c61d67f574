/* How `gradsum run` starts a node on another host. ssh runs `gradsum tether` there, which reads its
 * orders from stdin, so that no secret shows in a command line and no word needs quoting. It then
 * becomes the node's daemon, which gets SIGTERM when stdin closes. */
#pragma once

#include <stdio.h>

#include "common/base/cli.h"
#include "common/settings/settings.h"

/* The orders' first word, and the line that the far end prints once it has accepted them. */
#define TETHER_GREETING "gradsum tether " GRADSUM_VERSION_STRING

/* Orders a node to run `words` in the current folder, with this process's variables for the job
 * and those named in `variables`. */
void tether_write_orders(FILE *stream, enum role role, const struct cli_list *variables,
                         char *const *words);

int tether_main(int argc, char **argv);
