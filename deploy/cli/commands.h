/* The subcommands of gradsum. Each takes the words from its own name on, and returns the status to
 * exit with. */
#pragma once

#include "common/settings/settings.h"

/* `name` is what the user typed to get here. */
int launch_main(const char *name, int argc, char **argv);

int run_main(int argc, char **argv);
int compare_main(int argc, char **argv);
int doctor_main(int argc, char **argv);
int hosts_main(int argc, char **argv);
int plan_main(int argc, char **argv);
int status_main(int argc, char **argv);
int trace_main(int argc, char **argv);

/* Becomes the daemon of a role. Only a worker takes `words`, its command. */
_Noreturn void become_daemon(enum role role, char *const *words);
