/* Signals for all the processes below this one, whatever their process group. The caller is a
 * child subreaper, so that orphans stay below it. */
#pragma once

#include <stdbool.h>

/* Returns false if /proc does not show this process, and so nothing was sent. */
bool descendants_signal(int signal);

/* Kills and reaps them all. SIGCHLD must be blocked. */
void descendants_kill(void);
