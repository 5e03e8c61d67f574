/* MPI's launchers leave no time to save. Open MPI sends SIGKILL a second after SIGTERM, and MPICH
 * sends it at once when a rank or its terminal is lost. Both send it to the process group of the
 * process that they started, so under them the trainer runs in a child with a group of its own. */
#pragma once

#include <stdbool.h>

#include "common/base/status.h"

bool detach_is_needed(void);

/* Returns only in the child, which gets SIGTERM if the parent is killed. The parent passes signals
 * on, and ends as the child does. Call it before starting a thread or using a GPU. */
enum status detach_from_launcher(struct error *error);
