/* The launchers that start a job's processes, and the variables in which each tells a process its
 * place. The library, the trainer, Python and gradsum-worker all know them from here. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

/* All but the name are names of variables, and those after `rank` may be NULL. */
struct launcher {
    const char *name;
    const char *mark; /* tells it from the launchers below it in the table */
    const char *rank, *size, *local_rank, *local_size;
    const char *machine;     /* without it, ranks must fill one host after another */
    const char *hosts;       /* rank 0 is on the first */
    const char *identity[2]; /* alike in one job's processes, and different in the next */
    const char *secret;      /* random, and alike in one job's processes */
    const char *socket;      /* a descriptor that leads to the launcher's process on this host */
    bool ranks_hosts_freely; /* the user cannot tell which host will have rank 0 */
    bool kills_at_once;      /* it leaves a process no time to save its work */
};

/* The launcher that started this process, or NULL. It skips those that GRADSUM_IGNORE_LAUNCHER
 * names. */
const struct launcher *launcher_find(char *const *environment);

/* The next that may be around `launcher`, or the innermost for NULL. NULL if there is none. */
const struct launcher *launcher_after(char *const *environment, const struct launcher *launcher);

/* A value for GRADSUM_IGNORE_LAUNCHER that names every launcher around this process. */
void launchers_list(char *const *environment, char *list, size_t size);

/* The number that starts a variable's value, as in Slurm's "8(x4)", or -1. */
long launcher_number(char *const *environment, const char *name);

/* Whether any launcher around this process does so, even one whose ranks are ignored. */
bool launchers_kill_at_once(char *const *environment);

/* The variable by which a launcher says that this may not be the job's first attempt, or NULL. */
const char *launchers_sign_of_restart(char *const *environment);
