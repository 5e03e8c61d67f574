/* Which job to show: the one that a flag names, or else the job's variables, or else the only one
 * that this user's launchers run here. */
#pragma once

#include "common/launch/registry.h"

/* `scheduler` is HOST:PORT or NULL, and `launcher` a process id or 0. Of a job that was not found
 * by its record, only the endpoint and the secret are filled in. */
enum status target_find(const char *scheduler, int launcher, struct job_record *target,
                        struct error *error);
